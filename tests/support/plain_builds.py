"""The commands that plain pip would run for a package, so that a sample of them can be timed."""

import json
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

from support import toolchains

# Notes each compile and link, and makes an empty file in place of its output. CMake's tests of the
# compiler are real.
RECORDER = """#!{python} -SE
import json, os, sys
words = [{compiler!r}, *sys.argv[1:]]
if "-o" not in words or "/CMakeFiles/" in os.getcwd():
    os.execv(words[0], words)
open(words[words.index("-o") + 1], "w").close()
with open({log!r}, "a") as log:
    log.write(json.dumps([os.getcwd(), words]) + "\\n")
"""
# What `opkiln install` would set, for the native parts to be built.
VARIABLES = {"FORCE_CUDA": "1", "MMCV_WITH_OPS": "1"}
for prefix in ("MAMBA", "CAUSAL_CONV1D", "FLASH_ATTENTION", "NVTE_PYTORCH"):
    VARIABLES[f"{prefix}_FORCE_BUILD"] = "TRUE"
TOOLS = ("setuptools<81", "ninja", "wheel", "packaging", "psutil", "scikit-build-core")


class Compile(NamedTuple):
    directory: str
    words: list

    @property
    def source(self):
        names = (it for it in self.words if it.endswith((".cu", ".cpp", ".cc", ".c")))
        return Path(self.directory, next(names))

    @property
    def is_cuda(self):
        return any(it.endswith(".cu") for it in self.words)

    def as_cpp20(self):
        """Today's torch refuses C++17."""
        return self._replace(words=[it.replace("-std=c++17", "-std=c++20") for it in self.words])

    def run(self, user, output, **options):
        words = list(self.words)
        words[words.index("-o") + 1] = output
        return user.run(*words, cwd=self.directory, **options)


def _for_one_target(words, target):
    """Some packages name nine."""
    text, count = re.subn(r"\0-gencode[=\0][^\0]*", "", "\0".join(words))
    return [*text.split("\0"), *[f"-gencode=arch=compute_{target},code=sm_{target}"] * (count > 0)]


def record_build(user, project, toolkit, target, **variables):
    """Runs pip on the folder with compilers that do nothing. Returns what they were asked.

    With `status=None` the build may fail, as it does if it looks at what it has made.
    """
    home = user.folder / f"recording-{project.name}"
    log = user.write(home / "log", "")
    (home / "bin").mkdir(parents=True, exist_ok=True)
    for entry in Path(toolkit).iterdir():
        if not (home / entry.name).exists():
            (home / entry.name).symlink_to(entry)
    for name, compiler in {"nvcc": f"{toolkit}/bin/nvcc", "gcc": "", "g++": "", "c++": ""}.items():
        text = RECORDER.format(
            python=sys.executable, compiler=compiler or f"/usr/bin/{name}", log=str(log)
        )
        user.write(home / "bin" / name, text).chmod(0o755)
    tools = toolchains.packages("plain-build-tools", "--python", sys.executable, *TOOLS)
    variables = {**VARIABLES, **variables, "CUDA_HOME": home, "PYTHONPATH": tools}
    variables["PATH"] = f"{home}/bin:{tools}/bin:/usr/bin:/bin"
    variables.update(TORCH_NO_COMPILER_WRAPPER="1", CCACHE_DISABLE="1")
    variables["TORCH_CUDA_ARCH_LIST"] = f"{target[:-1]}.{target[-1]}"
    pip = [user.interpreter, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    variables["CUDACXX"] = f"{home}/bin/nvcc"
    user.run(*pip, project, "-w", "empty-wheels", offline=True, **variables)
    asked = map(json.loads, log.read_text().splitlines())
    return [Compile(at, _for_one_target(words, target)) for at, words in asked if "-c" in words]


def stratified_sample(compiles, seed=0):
    """Each compile of the sample, with how many it stands for.

    A stratum has files of one folder and language, and of neighbouring sizes. CUDA files differ
    more, and so get more strata.
    """
    kinds, chance = {}, random.Random(seed)
    for each in sorted(compiles, key=lambda it: (it.source.stat().st_size, it)):
        kinds.setdefault((each.source.parent, each.source.suffix), []).append(each)
    for _, members in sorted(kinds.items()):
        count = max(1, round(len(members) ** 0.5 / (1.5 if members[0].is_cuda else 4)))
        for part in range(count):
            stratum = members[len(members) * part // count : len(members) * (part + 1) // count]
            yield chance.choice(stratum), len(stratum)
