"""Classes that the saved models among the fixtures name, as a user's own would be."""

import torch


class TheirNorm(torch.nn.LayerNorm):
    pass
