"""Every interpreter pays for this file at its start, so it only waits for a name that matters."""

import os
import sys

_WATCHED = (
    "amp_C",
    "apex",
    "colossal",
    "cpu_adam",
    "deepspeed",
    "dropout_layer_norm",
    "fused_dense_cuda",
    "fused_layer_norm_cuda",
    "fused_weight_gradient_mlp_cuda",
    "metaseq.modules.megatron.fused_kernels",
    "op_builder",
    "opkiln",
    "pip._internal.commands.install",
    "scaled_",
    "torch._functorch._aot_autograd.autograd_cache",
    "torch._inductor.",
    "torch.utils.cpp_extension",
    "triton.compiler.compiler",
    "triton.runtime.",
)


class Hook:
    def __init__(self) -> None:
        self.serves_apex = False
        self._finder = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if not name.startswith(_WATCHED):
            return None
        return (self._finder or self._load_finder()).find_spec(self, name, path, target)

    def _load_finder(self) -> "Any":  # type: ignore[name-defined]  # noqa: F821
        from importlib.machinery import SourceFileLoader

        # By its path, since this interpreter may not have opkiln installed.
        finder = type(sys)("_opkiln_finder")
        package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        finder.__file__ = os.path.join(package, "_hooks", "finder.py")
        SourceFileLoader(finder.__name__, finder.__file__).exec_module(finder)
        self._finder = finder  # type: ignore[assignment]
        return finder


hook = Hook()


def install(apex: bool) -> None:
    if "_OPKILN_INSTALLING" in os.environ:  # A build must see the environment as it is.
        return
    hook.serves_apex |= apex
    if hook not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, hook)  # type: ignore[arg-type]
