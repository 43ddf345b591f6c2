"""Packages from PyPI as they were released, on a machine with no toolkit or with a wrong one."""

import json
import re

from opkiln._packages.library import Library
from support import toolchains
from support.installs import sdist
from support.pages import follow

# Their device code is never run here, and ptxas would take hours over it.
QUICKLY = {"NVCC_APPEND_FLAGS": "--Ofast-compile=max"}


def wrong_toolkit():
    home = toolchains.nvcc().parents[1]
    return {"CUDA_HOME": home, "PATH": f"{home}/bin:/usr/bin:/bin"}


def install_twice(user, name, version, **variables):
    """The system's toolkit is hidden. Then there is a wrong one, and the wheel is not reused."""
    user.offer(sdist(name, version))
    command = ["install", "--no-deps", "--force-reinstall", name]
    anew = {**wrong_toolkit(), "OPKILN_NO_COMPILE": "1", "CMAKE_UNUSED": "1"}
    for surroundings in ({}, anew):
        said = user.own(*command, hidden=True, **surroundings, **variables).stderr
        assert f" is in {user.toolkits}" in said, said
        assert ".so loads" in said and "not cached" not in said, said
    assert re.search(r"(\d+) of \1 files done, \1 from the cache", said), said


def targets_of(user, pattern):
    (library,) = user.site.glob(pattern)
    return Library(str(library)).targets()


def test_torchsort(user):
    install_twice(user, "torchsort", "0.1.9", **QUICKLY)
    assert targets_of(user, "torchsort/isotonic_cuda*.so") == {"sm_86"}
    code = "import torchsort; x = torch.tensor([[8.0, 0, 5]]).double()\n"
    code += "print(torchsort.soft_sort(x, regularization_strength=1e-3).round(decimals=6).tolist())"
    assert json.loads(user.evaluate(code)) == [[0.0, 5.0, 8.0]]


def leave_torchsort_as_another_torch_would(user):
    source = user.write("aged.cpp", "namespace c10 { int gone(); }\nint used = c10::gone();")
    (library,) = user.site.glob("torchsort/isotonic_cpu*.so")
    link = [f"-L{user.site}/torch/lib", "-Wl,--no-as-needed", "-lc10", "-o", library]
    user.run("g++", "-shared", "-fPIC", source, *link)
    errors = user.run(user.interpreter, "-c", "import torchsort", status=1).stderr
    assert "undefined symbol" in errors


def follow_the_manual(user, samples):
    """The toolkit is hidden as in install_twice, so that the compiler searches the same folders."""
    user.script("venv/bin/opkiln", f'exec {user.interpreter} -m opkiln "$@"')
    follow(user, samples, hidden=True, PATH=f"{user.interpreter.parent}:/usr/bin:/bin", **QUICKLY)


def test_getting_started(user, marked_samples):
    """torchsort's objects are cached by now."""
    install, repair = (sample for sample in marked_samples if not sample.file)
    user.offer(sdist("torchsort", "0.1.9"))
    user.run(user.interpreter, "-m", "pip", "uninstall", "-y", "torchsort")
    follow_the_manual(user, [install])
    leave_torchsort_as_another_torch_would(user)
    follow_the_manual(user, [repair])
