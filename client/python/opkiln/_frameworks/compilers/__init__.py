"""Gives Triton and Inductor the store in place of their own shared caches."""
