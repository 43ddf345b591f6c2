"""A small regression, and the losses that torch's AdamW has on it in float64."""

import os

import torch

# With a small eps, Adam would hide gradients of the wrong scale.
OPTIONS = {"lr": 5e-3, "eps": 1e-3, "weight_decay": 0.5}
STEPS = 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def join_alone():
    """A process group of one rank, which listens nowhere but on loopback."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # NCCL's kernels are machine code, which the simulator cannot run.
    is_real = DEVICE == "cuda" and not torch.cuda.get_device_name().startswith("Simulated")
    backend, store = "nccl" if is_real else "gloo", torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def make_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8)
    return torch.nn.Sequential(*layers)


def train(model, dtype, update, device=DEVICE):
    losses = []
    for step in range(STEPS):
        x = torch.randn(64, 32, generator=torch.Generator().manual_seed(step)).to(device)
        loss = (model(x.to(dtype)).float() - x[:, :8]).square().mean()
        losses.append(loss.item())
        update(loss)
    return losses


def assert_losses_are_torchs(losses, tolerance):
    model = make_model().double()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)

    def update(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    expected = train(model, torch.float64, update, "cpu")
    assert expected[-1] < expected[0] / 10
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=0)
