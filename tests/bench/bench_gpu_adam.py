"""One AdamW step over GPT-2's tensors, against the card's copy bandwidth and torch's fused step."""

import math

import opkiln.torch
import torch
from harness import interleave, report, timed
from support.optim import gpt2_shapes

REPEAT = 20
PARAMETERS = sum(math.prod(shape) for shape in gpt2_shapes())


def on_gpu(action):
    """Wall-clock time of steps in a row, so that Python counts wherever it holds the GPU up."""

    def run():
        for _ in range(REPEAT):
            action()
        torch.cuda.synchronize()

    return lambda: timed(run)() / REPEAT


def make_step(module, dtype, shapes, **options):
    params = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = module.AdamW(params, **options)
    # The first step makes the state, and the second binds the plan.
    for _ in range(2):
        optimizer.step()
    return optimizer.step


def compare(case, dtype, bytes_per_parameter, target=None, over_torch=1, **options):
    source = torch.randn(PARAMETERS * bytes_per_parameter // 8, device="cuda")
    destination = torch.empty_like(source)
    actions = {
        "ours": make_step(opkiln.torch, dtype, gpt2_shapes(), **options),
        "a copy of as many bytes": lambda: destination.copy_(source),
    }
    if not options:
        actions["torch fused"] = make_step(torch.optim, dtype, gpt2_shapes(), fused=True)
    seconds = interleave({name: on_gpu(action) for name, action in actions.items()}, rounds=7)
    ours = seconds.pop("ours")
    for peer, theirs in seconds.items():
        report(case, ours, peer, theirs, over_torch if peer == "torch fused" else target)


def compare_overhead():
    shapes = [(8,)] * len(gpt2_shapes())
    ours = make_step(opkiln.torch, torch.float32, shapes)
    theirs = make_step(torch.optim, torch.float32, shapes, fused=True)
    seconds = interleave({"ours": on_gpu(ours), "theirs": on_gpu(theirs)}, rounds=7)
    report(f"AdamW, {len(shapes)} tiny tensors", seconds["ours"], "torch fused", seconds["theirs"])


def main():
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        return
    print(torch.cuda.get_device_name())
    compare("AdamW fp32", torch.float32, 28, target=0.9)
    compare("AdamW bf16", torch.bfloat16, 14, target=0.9, over_torch=2)
    compare("AdamW fp32, capturable", torch.float32, 28, capturable=True)
    compare("AdamW bf16, master weights", torch.bfloat16, 30, master_weights=True)
    compare("AdamW fp32, clipping", torch.float32, 32, max_grad_norm=1.0)
    compare("AdamW bf16, stochastic rounding", torch.bfloat16, 14, stochastic_rounding=True)
    compare_overhead()


main()
