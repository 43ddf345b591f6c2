"""torch.utils.cpp_extension's load and load_inline, through the daemon."""
