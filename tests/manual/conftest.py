import sysconfig

import pytest
from prewarm.ops import write_op
from support.toolchains import ROOT
from support.user import User

# What a page takes for granted that its reader has.
FILES = {
    "packages": {
        "main.cpp": "int main() {}",
        "Makefile": "main:\n",
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.18)
            project(sample CXX)
            add_executable(main main.cpp)
        """,
    },
    "jobs": {"train.py": "import amp_C  # Only the hooks provide it."},
    "teams": {"train.py": "import opkiln; opkiln.load_op('./my_op')"},
    "v0.1.0": {"scale.cpp": 'extern "C" void scale(float* x, long n, float a) { x[n - N] *= a; }'},
}


class Reader(User):
    """Has a home, and a venv that sees the tests' packages and that `opkiln enable` may change."""

    def __init__(self, folder, page=""):
        super().__init__(folder)
        python = self.python_without_pip()
        (site,) = self.folder.glob("venv/lib/*/site-packages")
        (site / "packages.pth").write_text(sysconfig.get_path("purelib"))
        self.script("venv/bin/opkiln", f'exec {python} -m opkiln "$@"')
        # torchrun listens on every interface, so it gets a network of its own.
        alone = "bwrap --unshare-net --dev-bind / /"
        self.script("venv/bin/torchrun", f'exec {alone} {python} -m torch.distributed.run "$@"')
        path = f"{python.parent}:{self.env['PATH']}"
        self.env.update(HOME=self.folder, XDG_CONFIG_HOME=None, OPKILN_IDLE_TIMEOUT=5, PATH=path)
        for name, text in FILES.get(page, {}).items():
            self.write(name, text)
        write_op(self).rename(self.folder / "my_op")

    def install_the_c_library(self):
        prefix = self.folder / "prefix"
        self.run("cmake", "--install", ROOT / "build", "--prefix", prefix)
        self.env.update(PKG_CONFIG_PATH=prefix / "lib/pkgconfig", LD_LIBRARY_PATH=prefix / "lib")


@pytest.fixture
def make_reader(tmp_path):
    readers = []

    def make(page=""):
        readers.append(Reader(tmp_path / f"reader{len(readers)}", page))
        return readers[-1]

    yield make
    for reader in readers:
        reader.stop()
