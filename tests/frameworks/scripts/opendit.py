import torch.utils.cpp_extension
from apex.normalization import FusedLayerNorm
from training import assert_is_layer_norm, assert_is_opkilns

assert_is_layer_norm(FusedLayerNorm(24, elementwise_affine=False, eps=1e-5))

# The hooks also cache the extensions that such scripts build for themselves.
assert_is_opkilns(torch.utils.cpp_extension.load.__code__.co_filename)
