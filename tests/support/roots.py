"""Bare systems to install in, which have no compiler, LLVM or CUDA."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from support.node import Node
from support.toolchains import ROOT, conda_package

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="entering a bare system needs root")
USER = 1234


class BareRoot:
    def __init__(self, folder, python=None, ca_file=None):
        for absent in ("bin/cc", "bin/ld", "bin/g++", "lib/**/libLLVM*", "lib/**/libnvrtc*"):
            assert not list((folder / "usr").glob(absent))
        self.folder, self.python, self.ca_file = folder, python, ca_file

    def outside(self, path):
        return self.folder / path.lstrip("/")

    def new_user(self, name):
        return User(self, f"/home/{name}")


class User:
    """An ordinary user with an empty home. Each command's daemon ends with that command."""

    def __init__(self, root, home):
        self.root, self.home = root, home
        self._node = Node(root.outside(home))
        self._node.env = {"HOME": home, "PATH": "/usr/bin"}
        os.chown(self._node.folder, USER, USER)

    def write(self, name, text):
        self._node.write(name, text)

    def run(self, *command, **options):
        contained = ["unshare", "--pid", "--fork", "--mount-proc", f"--root={self.root.folder}"]
        contained += [f"--wd={self.home}", f"--setuid={USER}", f"--setgid={USER}"]
        return self._node.run(*contained, *command, **options)


def debian(folder, *packages):
    """This machine's release, with only its essential packages and those named, or .deb files."""
    host, root, apt = Node(folder), folder / "root", Path("/etc/apt")
    host.run("bash", "-c", "source packaging/setup.sh && install_apt <(echo mmdebstrap)", cwd=ROOT)
    sources = [*apt.glob("sources.list"), *apt.glob("sources.list.d/debian.sources")]
    options = ["--variant=essential", "--skip=check/signed-by"]
    options += ["--hook-dir=/usr/share/mmdebstrap/hooks/file-mirror-automount"]
    host.run(
        "mmdebstrap", *options, *[f"--include={name}" for name in packages], "", root, *sources
    )
    return BareRoot(root, "/usr/bin/python3", "/etc/ssl/certs/ca-certificates.crt")


def oldest(folder):
    """RHEL 8's glibc 2.28, the libraries that manylinux promises, and Python 3.8."""
    root, python = folder / "root", conda_package("python", "3.8")
    (glibc,) = conda_package("sysroot_linux-64", "2.28").glob("x86_64-*/sysroot/lib64")
    shutil.copytree(glibc, root / "lib64", symlinks=True, ignore=shutil.ignore_patterns("*.a"))
    for name in ("libz.so.1", "libgcc_s.so.1"):
        shutil.copy(python / "lib" / name, root / "lib64")
    # NVRTC needs this.
    shutil.copy(conda_package("libstdcxx", "14") / "lib/libstdc++.so.6", root / "lib64")
    shutil.copytree(python, root / "opt/python", symlinks=True)
    for name in ("dev", "proc", "tmp"):
        (root / name).mkdir()
    (root / "tmp").chmod(0o1777)
    for name in ("dev/null", "dev/urandom"):
        os.mknod(root / name, stat.S_IFCHR, os.stat(f"/{name}").st_rdev)
        (root / name).chmod(0o666)
    return BareRoot(root, "/opt/python/bin/python", "/etc/pki/tls/certs/ca-bundle.crt")
