"""Tells one build which GPUs it is for, and learns whether it chose by the first of them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Mapping

from opkiln import _native
from opkiln._packages.source import Source
from opkiln._packages.target import Target
from opkiln._system import gpus
from opkiln._system.messages import say, say_once

_LIST = "TORCH_CUDA_ARCH_LIST"
# The launcher adds it to CMake's programs that detect GPUs.
_HEADER = """#include <cuda_runtime.h>
static const int opkiln_gpus[] = {%s};
#undef cudaGetDeviceProperties
#define cudaGetDeviceCount(count) (*(count) = sizeof(opkiln_gpus) / sizeof(int), cudaSuccess)
#define cudaGetDeviceProperties(gpu, index) \\
  ((gpu)->major = opkiln_gpus[index] / 10, (gpu)->minor = opkiln_gpus[index] %% 10, cudaSuccess)
"""


class BuildGpus:
    def __init__(
        self, folder: Path, source: Source, target: Target, values: Mapping[str, str]
    ) -> None:
        self._folder, self._source, self._target, self._values = folder, source, target, values
        self._may_simulate = values.get("FORCE_CUDA") != "0"
        folder.mkdir()
        (folder / "asked").touch()

    def _simulated(self) -> list[int]:
        shown = self._target.shown_gpus
        return shown if self._may_simulate and shown != self._target.cards else []

    def _torch_list(self) -> str:
        """torch takes an empty one for this machine's GPUs."""
        if own := self._source.variables.get(_LIST):  # The installer has one for this package.
            return gpus.torch_spelling(_native.parse_targets(own)) if gpus.is_list(own) else ""
        return gpus.torch_spelling(self._target.gpus) if self._target.has_listed_gpus else ""

    def _for_cmake(self) -> dict[str, str]:
        # Under CMake's older policies the variable would replace a list that the project needs.
        has_own = re.search(
            r"(?i)(set\s*\(|APPEND)\s*CMAKE_CUDA_ARCHITECTURES\b", self._source.scripts
        )
        if has_own or self._values.get("CUDAARCHS"):
            return {}
        # Projects compute with these, so they have no -real. Few releases of CMake know an f.
        names = (gpu.partition("_")[2].rstrip("f") for gpu in self._target.gpus)
        return {"CUDAARCHS": ";".join(dict.fromkeys(names))}

    def apply_to(self, variables: dict[str, str]) -> dict[str, str]:
        """The variables of the build's next run."""
        target = self._target
        if not self._source.may_use_cuda:
            return {**variables, "_OPKILN_GPUS": ""}
        variables = {**variables, "_OPKILN_GPUS": " ".join(target.gpus), _LIST: self._torch_list()}
        if not variables[_LIST]:  # Some scripts only ask whether it is set.
            del variables[_LIST]
        if too_old := gpus.torch_spelling(target.gpus_too_old_for_torch()):
            say_once(f"leaving out the GPUs {too_old}, which this torch's CUDA does not support")
        if target.gpus:
            simulated, header = self._simulated(), self._folder / "simulated.h"
            (self._folder / "simulated.json").write_text(json.dumps(simulated))
            variables.update(self._for_cmake(), _OPKILN_GPU_FOLDER=str(self._folder))
            if simulated:
                header.write_text(_HEADER % ", ".join(map(str, simulated)))
                variables["_OPKILN_GPU_HEADER"] = str(header)
        return variables

    def stop_simulating(self, output: str) -> bool:
        """Whether another run is worth a try. Many scripts use a GPU only if there is one."""
        found = re.search(r"RuntimeError: this build (needs a real GPU, since [^.]*)", output)
        if not found or not self._simulated():
            return False
        self._may_simulate = False
        (self._folder / "asked").write_text("")
        say(
            f"the build of {self._source.name} {found[1]}. It now sees this machine as it is."
            " If that fails, install it on a machine that has your GPU."
        )
        return True

    def chose_by_first(self) -> bool:
        """As opposed to asking about each of several GPUs, or about none."""
        asked, count = (
            set((self._folder / "asked").read_text().split()),
            len(self._target.shown_gpus),
        )
        return bool(asked) and (count == 1 or asked != set(map(str, range(count))))
