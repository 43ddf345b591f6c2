"""One AdamW step over GPT-2's tensors, against the memory floor, DeepSpeed and torch."""

import functools
import itertools
from pathlib import Path

import opkiln
import torch
from harness import interleave, report, timed
from peers import (
    BETA1,
    BETA2,
    EPS,
    LR,
    SIZES,
    WEIGHT_DECAY,
    deepspeed_cpu_adam,
    deepspeed_step,
    flat,
)

ROUNDS = 9


def ours(arrays, **options):
    step, numbers = opkiln.load_op("cpu_adam").step, itertools.count(1)
    lists = [array.split(SIZES) for array in arrays]
    return lambda: step(*lists, next(numbers), LR, BETA1, BETA2, EPS, WEIGHT_DECAY, **options)


def torch_fused(arrays):
    params, grads, first, second = (array.split(SIZES) for array in arrays)
    optimizer = torch.optim.AdamW(params, LR, (BETA1, BETA2), EPS, WEIGHT_DECAY, fused=True)
    for param, grad, m, v in zip(params, grads, first, second):
        param.grad = grad
        optimizer.state[param] = {"step": torch.zeros(()), "exp_avg": m, "exp_avg_sq": v}
    return optimizer.step


def compare(case, arrays, targets):
    touch = opkiln.load_op(Path(__file__).with_name("memory_floor.cpp")).touch
    actions = {
        "ours": ours(arrays),
        "DeepSpeed": deepspeed_step(deepspeed_cpu_adam(), arrays),
        "torch fused": torch_fused(arrays),
        **{ahead: functools.partial(touch, *arrays, 0, ahead) for ahead in (False, True)},
    }
    seconds = interleave({name: timed(action) for name, action in actions.items()}, ROUNDS)
    # The floor is the better of its loop with and without prefetching.
    seconds["memory floor"] = min(seconds[False], seconds[True])
    for peer in ("memory floor", "DeepSpeed", "torch fused"):
        report(case, seconds["ours"], peer, seconds[peer], targets.get(peer))


def compare_offload(case, arrays):
    p, wide_g, m, v = arrays
    g, copy = flat(torch.bfloat16), flat(torch.bfloat16)
    update = deepspeed_step(deepspeed_cpu_adam(), arrays)

    def in_four_passes():
        wide_g.copy_(g).mul_(0.5)
        update()
        copy.copy_(p)

    in_one_pass = ours([p, g, m, v], grad_multiplier=0.5, copy_to=copy.split(SIZES))
    seconds = interleave({"ours": timed(in_one_pass), "peer": timed(in_four_passes)}, ROUNDS)
    report(case, seconds["ours"], "DeepSpeed with torch's casts", seconds["peer"], 1.4)


def main():
    arrays = [flat(torch.float32) for _ in range(4)]
    for threads in (1, 2):
        torch.set_num_threads(threads)
        compare(f"Adam fp32, {threads} thread(s)", arrays, {"memory floor": 0.95})
        compare_offload(f"Adam offload step, {threads} thread(s)", arrays)
    torch.set_num_threads(1)
    arrays = [array.bfloat16() for array in arrays]
    targets = {"memory floor": 0.85, "DeepSpeed": 1.3, "torch fused": 2}
    compare("Adam bf16, 1 thread", arrays, targets)


main()
