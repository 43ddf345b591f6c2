from apex.normalization import FusedLayerNorm
from training import assert_is_layer_norm

assert_is_layer_norm(FusedLayerNorm(24, elementwise_affine=False, eps=1e-5))
