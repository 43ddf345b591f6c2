"""Released CUDA packages, each with what must work once it is built."""

from typing import NamedTuple

# Each check starts with this. The Python of several packages needs what today's torch has removed,
# so their libraries are called directly.
PROLOGUE = """
import glob, importlib.util, os, sysconfig
import torch
torch.manual_seed(0)
SITE = sysconfig.get_path("purelib")

def library(pattern):
    (file,) = glob.glob(f"{SITE}/{pattern}*.so")
    return file

def module(pattern):
    spec = importlib.util.spec_from_file_location(os.path.basename(pattern), library(pattern))
    spec.loader.exec_module(made := importlib.util.module_from_spec(spec))
    return made

def close(ours, exact):
    torch.testing.assert_close(ours.double(), exact.double(), atol=1e-4, rtol=1e-4)
"""


class Package(NamedTuple):
    version: str
    check: str = ""  # Runs its CPU ops against float64.
    switches: tuple = ()  # NAME=VALUE, from its own documentation.
    needs: tuple = ()  # What importing it takes besides torch.
    lazy_sample: tuple = ()  # If there are any, only these of its deferred files are built.
    has_device_code: bool = True
    advised_torch: str = ""  # It fails with today's, and the message names this requirement.


SOFT_SORT = """
import torchsort
x = torch.randn(4, 9)
close(torchsort.soft_sort(x, regularization_strength=0.1), x.double().sort()[0])
"""
SCATTER = """
torch.ops.load_library(library("torch_scatter/_scatter_cuda"))
x, index = torch.randn(1000), torch.randint(10, (1000,))
maxima, _ = torch.ops.torch_scatter.scatter_max(x, index, 0, None, None)
close(maxima, torch.stack([x.double()[index == group].max() for group in range(10)]))
"""
SPARSE_PRODUCT = """
torch.ops.load_library(library("torch_sparse/_spmm_cuda"))
a, b = torch.randn(20, 30).relu(), torch.randn(30, 5)
rows = a.to_sparse_csr()
parts = rows.crow_indices(), rows.col_indices(), rows.values()
close(torch.ops.torch_sparse.spmm_sum(None, *parts, None, None, b), a.double() @ b.double())
"""
NEAREST = """
x, y = torch.randn(50, 3), torch.randn(7, 3)
exact = torch.cdist(y.double(), x.double()).argmin(1)
"""
CLUSTER_NEAREST = """
torch.ops.load_library(library("torch_cluster/_knn_cuda"))
assert torch.equal(torch.ops.torch_cluster.knn(x, y, None, None, 1, False, 1)[1], exact)
"""
POINTS_NEAREST = """
found, _ = module("torch_points_kernels/points_cpu").dense_knn(x[None], y[None], 1)
assert torch.equal(found.flatten(), exact)
"""
SPLINE_BASIS = """
torch.ops.load_library(library("torch_spline_conv/_basis_cuda"))
x, is_open = torch.rand(20, 1), torch.ones(1, dtype=torch.uint8)
basis, _ = torch.ops.torch_spline_conv.spline_basis(x, torch.tensor([5]), is_open, 1)
fraction = (4 * x.double()).frac()
close(basis, torch.cat([1 - fraction, fraction], 1))
"""
ROTATED_OVERLAP = """
shifts = torch.rand(8)
boxes = torch.tensor([0.0, 0, 2, 2, 0]).repeat(8, 1)
shifted, overlaps = boxes + torch.eye(5)[0] * shifts[:, None], torch.empty(8)
module("mmcv/_ext").box_iou_rotated(boxes, shifted, overlaps, 0, True)
close(overlaps, (2 - shifts.double()) / (2 + shifts.double()))
"""
CPU_ADAM = """
adam = module("deepspeed/ops/adam/cpu_adam_op")
weights, gradient = torch.randn(2, 1000)
exact = weights.double() - 0.1 * gradient.double() / (gradient.double().abs() + 1e-8)
adam.create_adam(0, 0.1, 0.9, 0.999, 1e-8, 0, True, False)
adam.adam_update(0, 1, 0.1, 0.9, 0.999, 1e-8, 0, True, weights, gradient, *torch.zeros(2, 1000))
close(weights, exact)
"""
CORRELATION = """
a, b = torch.randn(2, 1, 3, 6, 6)
forward = module("spatial_correlation_sampler_backend").forward
close(forward(a, b, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1)[0, 0], (a.double() * b.double()).sum(1))
"""
SPHERICAL_CONVOLUTION = """
from torch_harmonics import DiscreteContinuousConvS2 as Convolution
shapes = 2, 2, (8, 16), (8, 16), 3
ours, plain = Convolution(*shapes), Convolution(*shapes, optimized_kernel=False)
plain.load_state_dict(ours.state_dict())
plain.psi = plain.psi.double()
x = torch.randn(1, 2, 8, 16)
assert ours.optimized_kernel
close(ours(x), plain.double()(x.double()))
"""
HALF_FLOATS = """
import ctypes
convert = ctypes.CDLL(library("llama_cpp/lib/libggml-base")).ggml_fp16_to_fp32_row
x, y = torch.randn(64).half(), torch.empty(64)
convert(*(ctypes.c_void_p(it) for it in (x.data_ptr(), y.data_ptr(), 64)))
close(y, x.double())
"""
AFTER_ITS_CORE = """
import ctypes
load_stub_of_driver()
for pattern in ("cudnn/lib/*.so.9", "cu13/lib/libnvrtc.so.13"):
    for file in glob.glob(f"{SITE}/nvidia/{pattern}"):
        ctypes.CDLL(file, os.RTLD_GLOBAL)
ctypes.CDLL(library("transformer_engine/wheel_lib/libtransformer_engine"), os.RTLD_GLOBAL)
assert module("transformer_engine/wheel_lib/transformer_engine_torch").generic_gemm
"""

CORPUS = {
    "auto-gptq": Package("0.3.2"),  # Later sdists lack their headers.
    "causal-conv1d": Package("1.7.0"),
    "deepspeed": Package("0.20.4", CPU_ADAM, ("DS_BUILD_CPU_ADAM=1", "DS_BUILD_FUSED_ADAM=1")),
    "diso": Package("0.1.4"),
    "exllamav2": Package("0.0.4"),
    "flash-attn": Package(
        "2.8.3.post2", lazy_sample=("csrc/flash_attn/src/flash_bwd_hdim32_bf16_causal_sm80.cu",)
    ),
    "grouped-gemm": Package("0.3.0"),
    "gsplat": Package("1.5.3"),
    "llama-cpp-python": Package(
        "0.3.38",
        HALF_FLOATS,
        ("CMAKE_ARGS=-DGGML_CUDA=on",),
        lazy_sample=(
            "vendor/llama.cpp/ggml/src/ggml-cuda/template-instances/mmq-instance-q4_0.cu",
        ),
    ),
    "mamba-ssm": Package("2.3.2.post1"),
    "megablocks": Package("0.10.0"),
    "mmcv": Package("2.2.0", ROTATED_OVERLAP),
    "natten": Package("0.21.7"),  # Its files launch each other's kernels, so none can be deferred.
    "nerfacc": Package("0.5.3"),
    "sam2": Package("1.1.0"),
    "spatial-correlation-sampler": Package("0.5.0", CORRELATION),
    "torch-cluster": Package("1.6.3", NEAREST + CLUSTER_NEAREST),
    "torch-harmonics": Package("0.8.1", SPHERICAL_CONVOLUTION, needs=("numpy",)),
    "torch-points-kernels": Package("0.7.0", NEAREST + POINTS_NEAREST),
    "torch-scatter": Package("2.1.2", SCATTER),
    "torch-sparse": Package("0.6.18", SPARSE_PRODUCT),
    "torch-spline-conv": Package("1.2.2", SPLINE_BASIS),
    "torchsort": Package("0.1.9", SOFT_SORT),
    "transformer-engine-torch": Package(
        "2.21.0",
        AFTER_ITS_CORE,
        needs=("transformer-engine", "transformer-engine-cu13", "nvidia-cudnn-frontend"),
        has_device_code=False,
        advised_torch="torch<2.16",
    ),
}
# Not grouped-gemm, which sorts with a part of CUB that CUDA 12.1 lacks.
WITH_OLD_TORCH = ["causal-conv1d", "diso", "megablocks", "spatial-correlation-sampler", "torchsort"]
