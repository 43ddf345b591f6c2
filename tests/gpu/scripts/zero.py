"""Trains under DeepSpeed's ZeRO. The arguments are the stage, the optimizer's place and a dtype."""

import sys

import deepspeed
import judge
import torch

stage, place, dtype = int(sys.argv[1]), sys.argv[2], getattr(torch, sys.argv[3])
if judge.DEVICE == "cpu":
    # It would compile for a minute to reduce through shared memory.
    deepspeed.ops.__compatible_ops__ = {}
judge.join_alone()
zero = {"stage": stage, "reduce_bucket_size": 20_000}
if place == "offload":
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
config = {
    "train_micro_batch_size_per_gpu": 64,
    "optimizer": {"type": "AdamW", "params": judge.OPTIONS},
    "zero_optimization": zero,
    "bf16": {"enabled": dtype == torch.bfloat16},
    "gradient_clipping": 0,
}
engine, *_ = deepspeed.initialize(model=judge.make_model(), config=config)
adam = engine.basic_optimizer
op = adam.ds_opt_adam.adam_update if place == "offload" else adam.multi_tensor_adam
assert op.__module__.startswith("opkiln.")


def update(loss):
    engine.backward(loss)
    engine.step()


losses = judge.train(engine, dtype, update)
judge.assert_losses_are_torchs(losses, 1e-4 if dtype == torch.float32 else 2e-2)
torch.distributed.destroy_process_group()
