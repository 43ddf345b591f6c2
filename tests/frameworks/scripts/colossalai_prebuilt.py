"""A user of ColossalAI 0.1, whose ops were all built when it was installed."""

import torch
from colossalai.hybrid_adam import HybridAdam
from training import assert_follows

for on_gpu in (False, True):
    assert_follows(HybridAdam, torch.optim.AdamW, on_gpu=on_gpu)
