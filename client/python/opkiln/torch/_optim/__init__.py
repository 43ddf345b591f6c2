"""What the optimizers share: sorting parameters into buckets, and calling the kernels."""
