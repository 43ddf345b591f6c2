"""Lets torch use the simulator. torch loads this as a backend, at the end of its own import.

torch's own CUDA kernels are machine code, so each operator runs on the CPU instead, over the same
memory and in its stream's order. Its allocator, streams, graphs and autograd are the real ones.
"""

import os


def install():
    if "libcuda.so.1" not in os.environ.get("LD_PRELOAD", ""):
        return
    import torch

    from simulated_torch import library, operators

    # cuDNN and the fused kinds of attention have no counterpart on the CPU.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: library.sleep()
    if os.environ.get("SIMULATOR_LAUNCHES") != "drop":
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        library.watch_allocator()
        operators.register()
