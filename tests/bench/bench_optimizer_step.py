"""opkiln.torch.AdamW.step on the CPU: the host's part of it, and a step that clips."""

import itertools
import statistics

import opkiln.torch
import torch
from harness import interleave, report, timed
from support.optim import gpt2_shapes


def tiny_step(module, groups=1, disturb=None, **options):
    """As many parameters as GPT-2 has, but tiny. Every step finds its gradients somewhere new."""
    params = [torch.nn.Parameter(torch.randn(32)) for _ in gpt2_shapes()]
    optimizer = module.AdamW([{"params": params[i::groups]} for i in range(groups)], **options)
    numbers = itertools.count()

    def one_step():
        for param in params:
            param.grad = torch.ones_like(param)
        if disturb:
            disturb(params, next(numbers))
        return timed(optimizer.step)()

    return lambda: statistics.mean(one_step() for _ in range(10))


def stride_one_gradient(params, _):
    params[70].grad = torch.ones(64)[::2]


def drop_another_gradient(params, number):
    params[number % len(params)].grad = None


def compare_host_time():
    for case, target, setting in [
        ("fresh gradients", 8, {}),
        ("two groups", None, dict(groups=2)),
        ("one gradient needs a copy", None, dict(disturb=stride_one_gradient)),
        ("another gradient is None at each step", None, dict(disturb=drop_another_gradient)),
    ]:
        # torch's fused step takes only gradients that are laid out like their parameters.
        plain = {} if setting.get("disturb") is stride_one_gradient else setting
        steps = {
            "ours": tiny_step(opkiln.torch, **setting),
            "torch": tiny_step(torch.optim, **plain, fused=True),
        }
        seconds = interleave(steps, rounds=40)
        report(
            f"AdamW, 148 tiny tensors, {case}",
            seconds["ours"],
            "torch fused",
            seconds["torch"],
            target,
        )


def compare_clipping():
    params = [torch.empty(shape).uniform_(0.01, 0.02) for shape in gpt2_shapes()]
    for param in params:
        param.grad = param.clone()
    ours = opkiln.torch.AdamW(params, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(params, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    for threads in (1, 2):
        torch.set_num_threads(threads)
        seconds = interleave({"ours": timed(ours.step), "torch": timed(clip_and_step)}, rounds=9)
        case = f"Clip and step, GPT-2, {threads} thread(s)"
        report(case, seconds["ours"], "clip_grad_norm_ and torch fused", seconds["torch"], 1.2)


def compare_rounding():
    params = [
        torch.empty(shape, dtype=torch.bfloat16).uniform_(0.01, 0.02) for shape in gpt2_shapes()
    ]
    for param in params:
        param.grad = param.clone()
    steps = {
        at_random: timed(opkiln.torch.AdamW(params, stochastic_rounding=at_random).step)
        for at_random in (False, True)
    }
    seconds = interleave(steps, rounds=9)
    report(
        "Stochastic rounding, GPT-2 in bf16, 1 thread", seconds[True], "to nearest", seconds[False]
    )


def main():
    # torch would start its threads for every tiny tensor.
    torch.set_num_threads(1)
    compare_host_time()
    compare_rounding()
    compare_clipping()


if __name__ == "__main__":
    main()
