"""Compiles, caches and serves fused CPU and CUDA ops."""
