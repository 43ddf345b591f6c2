"""DeepSpeed's fused_adam."""

from .. import amp_c

multi_tensor_adam = amp_c.multi_tensor_adam
