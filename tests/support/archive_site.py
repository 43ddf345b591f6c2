"""A server on loopback with CUDA 11.8. Its archives are made up here, in the layout of NVIDIA's."""

import hashlib
import http.server
import io
import json
import platform
import sys
import tarfile
import threading
from pathlib import Path

SYSTEM = "linux-sbsa" if platform.machine() == "aarch64" else "linux-x86_64"
NVCC = """#!/bin/sh
case $1 in
  --version) echo 'Cuda compilation tools, release 11.8, V11.8.89' ;;
  --list-gpu-arch) echo compute_80 ;;
  -ccbin) "$2" --version >/dev/null || exit ;;
esac
case $* in *kernel.cu*)
  echo "$0 $2" >>"${PROOFS:-/dev/null}"
  [ -e "${0%/*}/ptxas" ] || { echo 'sh: 1: ptxas: not found'; exit 127; }
  "$2" -dumpversion
esac
"""
PARTS = {
    "cuda_nvcc": {
        "bin/nvcc": NVCC,
        "bin/ptxas": "",
        "include/crt/host_config.h": "#if __GNUC__ > 11\n",
    },
    "cuda_cudart": {
        "include/cuda_runtime_api.h": "#define CUDART_VERSION 11080\n",
        "include/cuda.h": "CUresult CUDAAPI cuInit(unsigned flags);",
        "lib/libcudart.so.11.0": "runtime",
        "lib/libcudart.so": Path("libcudart.so.11.0"),
    },
    "cuda_cccl": {"include/cub/version.cuh": ""},
    "cuda_profiler_api": {"include/cuda_profiler_api.h": ""},
    "cuda_cuobjdump": {"bin/cuobjdump": "downloaded"},
    "cuda_nvdisasm": {"bin/nvdisasm": ""},
    "cuda_nvml_dev": {"include/nvml.h": "nvmlReturn_t DECLDIR nvmlShutdown(void);"},
    "cuda_nvrtc": {"include/nvrtc.h": ""},
    "cuda_nvtx": {"include/nvtx3/nvToolsExt.h": ""},
    "libcublas": {"include/cublas_v2.h": "downloaded", "lib/libcublas.so.11": "downloaded"},
    "libcusparse": {"include/cusparse.h": ""},
    "libcusolver": {"include/cusolverDn.h": ""},
    "libcurand": {"include/curand_kernel.h": ""},
}


def archive_of(part, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=0) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{part}-archive/{name}")
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), ""
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content.encode()))
    return packed.getvalue()


class Site(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.stalls_at, self.released = [], None, threading.Event()
        self.publish(PARTS)

    def publish(self, parts):
        self.files = {f"{part}.tar.xz": archive_of(part, files) for part, files in parts.items()}
        listing = {}
        for part in parts:
            digest = hashlib.sha256(self.files[f"{part}.tar.xz"]).hexdigest()
            listing[part] = {SYSTEM: {"relative_path": f"{part}/{part}.tar.xz", "sha256": digest}}
        self.files["redistrib_11.8.0.json"] = json.dumps(listing).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rstrip("/").rpartition("/")[2]
        self.server.asked.append(name)
        if name == self.server.stalls_at:
            self.server.released.wait(60)
        elif name in self.server.files:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.files[name])
        else:
            self.send_error(404)

    def log_message(self, *_):
        pass


def install(url, *words):
    """`opkiln toolkit install`, with the mock in place of NVIDIA's site."""
    code = f"import runpy, opkiln._toolkit.archives as a; a.SITE = {url!r}; "
    code += "runpy.run_module('opkiln', run_name='__main__')"
    return [sys.executable, "-c", code, "toolkit", "install", *(f"--cuda={it}" for it in words)]
