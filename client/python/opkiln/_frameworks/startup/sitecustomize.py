# `opkiln run` puts this folder on PYTHONPATH, so every Python runs this file, Python 2 included.
import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
# The option is an entry of PYTHONPATH too, since launchers forward that variable to other nodes.
_apex_option = os.path.join(_folder, "with-apex")

if sys.version_info >= (3, 8):  # noqa: UP036
    __import__("_opkiln_hooks").install(apex=_apex_option in sys.path)
    if "_OPKILN_GPU_FOLDER" in os.environ:  # This Python is a part of a package's build.
        _script = os.path.join(_folder, "../../_packages/scripts/simulated_gpus.py")
        __import__("runpy").run_path(_script)
# A job may hand its variables to a node that lacks the folder of launchers which they name.
for _name in ("CC", "CXX", "CUDA_HOME"):
    _path = os.environ.get(_name, "").partition(" ")[0]
    if "/opkiln/launchers/" in _path and not os.path.exists(_path):
        del os.environ[_name]
        if "_OPKILN_EARLIER_" + _name in os.environ:
            os.environ[_name] = os.environ["_OPKILN_EARLIER_" + _name]
sys.path[:] = [entry for entry in sys.path if entry not in (_folder, _apex_option)]

# Runs the sitecustomize that this one hides. If there is none, site expects the ImportError, but
# the import system expects this module to be left in place.
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
