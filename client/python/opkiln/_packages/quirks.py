"""All that is known of particular packages. What many have in common is in variables.py."""

# Each is set to 1, for the native parts to be built.
SWITCHES = {"apex": ("APEX_CPP_EXT", "APEX_CUDA_EXT"), "mmcv": ("MMCV_WITH_OPS",)}
