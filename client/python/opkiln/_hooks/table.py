"""The imports that the hooks act on. Every hooked interpreter reads this file as it starts."""

METASEQ_KERNELS = "metaseq.modules.megatron.fused_kernels"

# Native modules, and the modules of _frameworks/ that can take their place.
CPU_MODULES = {
    "cpu_adam": "colossalai.cpu_adam",
    "colossalai._C.cpu_optim": "colossalai.cpu_adam",
    "colossalai._C.cpu_adam": "colossalai.cpu_adam",
    "colossalai._C.cpu_adam_x86": "colossalai.cpu_adam",
    "colossalai._C.cpu_adam_arm": "colossalai.cpu_adam",
}
GPU_MODULES = {
    "colossal_C": "colossalai.fused_optim",
    "colossalai._C.fused_optim": "colossalai.fused_optim",
    "colossalai._C.fused_optim_cuda": "colossalai.fused_optim",
    "colossal_layer_norm_cuda": "colossalai.layer_norm",
    "colossalai._C.layer_norm": "colossalai.layer_norm",
    "colossalai._C.layernorm": "colossalai.layer_norm",
    "colossalai._C.layernorm_cuda": "colossalai.layer_norm",
    "colossalai._C.scaled_masked_softmax": "softmax.masked",
    "colossalai._C.scaled_masked_softmax_cuda": "softmax.masked",
    "colossalai._C.scaled_upper_triang_masked_softmax": "softmax.causal",
    "colossalai._C.scaled_upper_triangle_masked_softmax": "softmax.causal",
    "colossalai._C.scaled_upper_triangle_masked_softmax_cuda": "softmax.causal",
    "amp_C": "amp_c",
    "apex_C": "apex_c",
    "dropout_layer_norm": "dropout_layer_norm",
    "fused_layer_norm_cuda": "fused_layer_norm_cuda",
    "fused_weight_gradient_mlp_cuda": "weight_gradient",
    "scaled_masked_softmax_cuda": "softmax.masked",
    "scaled_softmax_cuda": "softmax.plain",
    "scaled_upper_triang_masked_softmax_cuda": "softmax.causal",
    f"{METASEQ_KERNELS}.scaled_masked_softmax_cuda": "softmax.masked",
    f"{METASEQ_KERNELS}.scaled_upper_triang_masked_softmax_cuda": "softmax.causal",
}

# A row for each module of opkiln that changes others once they have run: their names, and the
# function that changes each.
PATCHERS = {
    "_hooks.pip": {"pip._internal.commands.install": "patch_install"},
    "_jit.cpp_extension.loader": {"torch.utils.cpp_extension": "patch_loaders"},
    "_jit.cute": {"cutlass.cute": "patch_compile"},
    "_jit.flashinfer": {"flashinfer.triton": "keep_tritons_ptxas"},
    "_jit.inductor": {
        "torch._functorch._aot_autograd.autograd_cache": "patch_autograd_cache",
        "torch._inductor.codecache": "patch_codecache",
        "torch._inductor.codegen.triton": "patch_triton_codegen",
        "torch._inductor.runtime.triton_heuristics": "patch_heuristics",
        "torch._inductor.utils": "patch_utils",
    },
    "_jit.ninja_inputs": {
        "flashinfer.jit.cpp_ext": "patch_flashinfer",
        "tvm_ffi.cpp.extension": "patch_tvm_ffi",
    },
    "_jit.triton": {
        "triton.compiler.compiler": "patch_compiler",
        "triton.runtime.autotuner": "patch_autotuner",
        "triton.runtime.cache": "patch_cache",
    },
    "_jit.triton_modules": {"triton.runtime.build": "patch_build"},
    "_frameworks.colossalai": {
        "colossalai": "check_package",
        "colossalai.kernel.kernel_loader": "patch_loaders",
        "colossalai.kernel.op_builder.builder": "patch_builder",
        "colossalai.nn.layer.scaled_softmax": "patch_softmax",
    },
    "_frameworks.deepspeed": {
        "deepspeed": "check_package",
        "deepspeed.accelerator.cpu_accelerator": "patch_cpu_accelerator",
        "deepspeed.git_version_info": "patch_installed_ops",
        "deepspeed.ops.op_builder.all_ops": "patch_probes",
        "deepspeed.ops.op_builder.builder": "patch_builder",
        "op_builder.builder": "patch_checkout_builder",
    },
    "_frameworks.megatron": {"torch.utils.cpp_extension": "patch_load"},
}
PATCHED = {name for functions in PATCHERS.values() for name in functions}

# The finder has a rule of its own for each of these.
_OTHERS = ("apex", "colossalai._C", "fused_dense_cuda", "opkiln", METASEQ_KERNELS)
WATCHED = {*PATCHED, *CPU_MODULES, *GPU_MODULES, *_OTHERS}
