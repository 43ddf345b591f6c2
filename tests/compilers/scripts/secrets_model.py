"""Compiles graphs whose source, variables and constants hold what a team store must not."""

import torch


def plain(x, weight):
    """SECRET-docstring"""
    note = "SECRET-local"  # noqa: F841
    return (x @ weight).relu()  # SECRET-comment


def small_constant(x):
    return x * torch.tensor([81234.5, 2.0, 3.0, 4.0])


def large_constant(x):
    return x @ torch.tensor([[91234.5 + row] * 4 for row in range(4)])


setting = "SECRET-global"
x, weight = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
torch.compile(plain, dynamic=True)(x, weight).sum().backward()
for function in (small_constant, large_constant):
    assert torch.equal(torch.compile(function)(x), function(x))
print("{}")
