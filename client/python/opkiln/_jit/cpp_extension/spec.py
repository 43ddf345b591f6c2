"""Turns the arguments of torch's load and load_inline into what the daemon builds from."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from typing import Any

import torch

from opkiln import _encode, _encode_each
from opkiln._jit.cpp_extension.flags import (
    MODULE,
    NAME,
    TORCH_DIR,
    USER_FLAGS,
    TorchBuilder,
    UnsupportedBuildError,
)

_CUDA_ENDINGS = (".cu", ".cuh")
_ENDINGS = (".cpp", ".cc", ".cxx", ".c++", ".C", ".c", *_CUDA_ENDINGS)


def build_directory(arguments: dict[str, Any]) -> str:
    """The folder that torch would build in. It need not exist."""
    if arguments["build_directory"]:
        return os.path.abspath(os.fsdecode(arguments["build_directory"]))
    root = os.environ.get("TORCH_EXTENSIONS_DIR")
    if root is None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        python = f"py{sys.version_info[0]}{sys.version_info[1]}{sys.abiflags}"
        device = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
        root = f"{cache}/torch_extensions/{python}_{device}"
    return os.path.abspath(os.path.join(root, arguments["name"]))


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, (str, os.PathLike)) else list(value or ())


def _bindings(arguments: dict[str, Any]) -> list[str]:
    functions = arguments["functions"]
    if functions is None:
        return []
    if isinstance(functions, (str, list)):
        functions = {function: function for function in _listed(functions)}
    if not isinstance(functions, dict):
        raise ValueError(f"functions must be a name, a list or a dict, not {type(functions)}")
    option = ", pybind11::mod_gil_not_used()" if arguments.get("gil_not_used") else ""
    wrapper = (
        "torch::wrap_pybind_function({})" if arguments["with_pytorch_error_handling"] else "{}"
    )
    return [
        f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m{option}) {{",
        *(f'm.def("{name}", {wrapper.format(name)}, "{doc}");' for name, doc in functions.items()),
        "}",
    ]


def _inline_texts(arguments: dict[str, Any], directory: str) -> dict[str, str]:
    def text(headers: list[str], parts: list[str]) -> str:
        implicit = [] if arguments.get("no_implicit_headers") else headers
        return "\n".join([*(f"#include <{header}>" for header in implicit), *parts])

    host = _listed(arguments["cpp_sources"]) + _bindings(arguments)
    texts = {f"{directory}/main.cpp": text(["torch/extension.h"], host)}
    if arguments["cuda_sources"]:
        headers = ["torch/types.h", "cuda.h", "cuda_runtime.h"]
        texts[f"{directory}/cuda.cu"] = text(headers, _listed(arguments["cuda_sources"]))
    return texts


def _strings(arguments: dict[str, Any], name: str) -> list[str]:
    return [os.fsdecode(value).strip() for value in _encode_each(arguments[name], name)]


def _split(flags: list[str], name: str) -> list[str]:
    """These are written for ninja and a shell. Their quoting is undone, and nothing is run."""
    text = " ".join(flags).replace("$$", "$")
    try:
        return shlex.split(text) if any(mark in text for mark in "\\'\"") else text.split()
    except ValueError:
        raise ValueError(f"{name} has a quote that is never closed: {text}") from None


def _cuda_home() -> str:
    """Where torch would look."""
    chosen = getattr(sys.modules.get(MODULE), "CUDA_HOME", None)
    if chosen := chosen or os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return os.path.abspath(chosen)
    if nvcc := shutil.which("nvcc"):
        return os.path.abspath(f"{nvcc}/../..")
    return "/usr/local/cuda" if os.path.exists("/usr/local/cuda") else ""


def _nvcc() -> str:
    words = shlex.split(os.environ.get("PYTORCH_NVCC", ""))
    if words and os.path.basename(words[0]) in ("ccache", "sccache"):
        del words[0]
    if len(words) > 1:
        raise UnsupportedBuildError
    return "".join(words)


def _needs_cuda(arguments: dict[str, Any], sources: list[str]) -> bool:
    has_cuda = any(source.endswith(_CUDA_ENDINGS) for source in sources)
    with_cuda = has_cuda if arguments["with_cuda"] is None else bool(arguments["with_cuda"])
    if (
        arguments.get("with_sycl")
        or arguments.get("sycl_sources")
        or not all(source.endswith(_ENDINGS) for source in sources)
        or (has_cuda and not with_cuda)
        or (with_cuda and not torch.version.cuda)
    ):
        raise UnsupportedBuildError
    return with_cuda


def _flags(torch_flags: dict[str, Any], arguments: dict[str, Any]) -> dict[str, list[str]]:
    folders = [f"-I{os.path.abspath(path)}" for path in _strings(arguments, "extra_include_paths")]
    flags: dict[str, list[str]] = {}
    for kind in ("cflags", "cuda_cflags", "ldflags"):
        words = flags[kind] = list(folders) if torch_flags[kind] and kind != "ldflags" else []
        for word in torch_flags[kind]:
            if USER_FLAGS in word:
                words += _split(_strings(arguments, f"extra_{kind}"), f"extra_{kind}")
            else:
                words.append(word.replace(f"NAME={NAME}", f"NAME={arguments['name']}"))
    return flags


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_encoded(each) for each in value]
    return _encode(value, "a name, path or flag")


def describe(arguments: dict[str, Any], builder: TorchBuilder) -> dict[str, Any]:
    """The members of ExtensionSpec. Nothing in `arguments` is changed."""
    if not isinstance(arguments["name"], str):
        raise TypeError(f"name must be a string, not {type(arguments['name']).__name__}")
    directory = build_directory(arguments)
    texts = _inline_texts(arguments, directory) if "cpp_sources" in arguments else {}
    files = _encode_each(_listed(arguments.get("sources")), "sources")
    sources = [*texts, *(os.path.abspath(os.fsdecode(file)) for file in files)]
    with_cuda = _needs_cuda(arguments, sources)
    torch_flags = builder.flags(
        _strings(arguments, "extra_cuda_cflags") if with_cuda else None,
        bool(arguments.get("is_standalone")),
    )
    fields = {
        **torch_flags,
        **_flags(torch_flags, arguments),
        "name": arguments["name"],
        "directory": directory,
        "sources": sources,
        "torch_dir": TORCH_DIR,
        "cuda_home": _cuda_home() if with_cuda else "",
        "nvcc": _nvcc() if with_cuda else "",
    }
    return {
        **{name: _encoded(value) for name, value in fields.items()},
        "texts": {os.fsencode(path): text.encode() for path, text in texts.items()},
    }
