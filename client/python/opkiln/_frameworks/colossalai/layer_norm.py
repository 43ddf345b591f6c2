"""ColossalAI's LayerNorm module, whose output has the weight's dtype."""

from opkiln._frameworks import fused_layer_norm_cuda

forward_affine = fused_layer_norm_cuda.forward_affine_mixed_dtypes
backward_affine = fused_layer_norm_cuda.backward_affine
