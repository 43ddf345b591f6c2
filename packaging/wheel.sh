#!/usr/bin/env bash
# Builds dist/opkiln-*.whl, for x86-64 with glibc 2.28 or later. It needs only a python3 with pip or
# venv: the toolchain and libraries come from conda-forge, which builds them for such a glibc.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source packaging/setup.sh

home=$wheel_home
prefix=$home/toolchain
folder=build-wheel
# What is linked in or bundled. Clang and LLD have LLVM's licence, and SQLite has none.
licensed=(cli11 fmt keyutils krb5 libcurl libnghttp2 libssh2 llvmdev nlohmann_json openssl
  tomlplusplus zstd)

install_toolchain() {
  echo "Installing the wheel's toolchain in $home"
  local python=python3
  if ! python3 -m pip --version >/dev/null 2>&1; then
    python3 -m venv "$home/python"
    python=$home/python/bin/python
  fi
  "$python" -m pip install -q --disable-pip-version-check --target "$home/installer" py-rattler
  PYTHONPATH=$home/installer "$python" client/python/opkiln/_toolkit/conda_installer.py \
    $(grep -v '^#' packaging/conda-wheel.txt) "$prefix"
  "$prefix/bin/pip" install -q auditwheel scikit-build-core
}

# They are only in the downloaded packages, whose cache may be emptied later.
keep_licences() {
  local package unpacked
  mkdir "$home/licences"
  for package in "${licensed[@]}"; do
    unpacked=$(cat "$prefix/conda-meta/$package"-[0-9]*.json |
      python3 -c 'import json; print(json.load(open(0))["extracted_package_dir"])')
    find "$unpacked/info/licenses" -type f -exec cat {} + >"$home/licences/${unpacked##*/}.txt"
  done
  cp "$prefix/share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION" "$home/licences/libstdc++.txt"
}

# OpenSSL and Kerberos look for settings and plugins under the prefix, which on the machine that
# installs the wheel could be anyone's. A path of the same length moves nothing in the file.
forget_prefix() {
  python3 - "$prefix" "$prefix"/lib/lib{crypto,curl,gssapi_krb5,krb5}.so <<'END'
import os, pathlib, sys
prefix = os.fsencode(sys.argv[1])
for library in map(pathlib.Path, sys.argv[2:]):
    if prefix in (content := library.read_bytes()):
        library.write_bytes(content.replace(prefix, b"/dev/null".ljust(len(prefix), b"/")))
END
}

(($# == 0)) || { echo "usage: packaging/wheel.sh" >&2 && exit 2; }
export PIP_ROOT_USER_ACTION=ignore
recipe=$(cat packaging/conda-wheel.txt && echo "${licensed[@]}")
if [[ ! -f $home/recipe || $(<"$home/recipe") != "$recipe" ]]; then
  rm -rf "$home" "$folder"
  install_toolchain
  keep_licences
  echo "$recipe" >"$home/recipe"
fi

forget_prefix
rm -rf "$folder"/{plain,third-party} dist/opkiln-*.whl
mkdir -p "$folder"
cp -r "$home/licences" "$folder/third-party"

# The caller's flags could tie the wheel to this machine.
export PATH=$prefix/bin:$PATH CFLAGS= CXXFLAGS= LDFLAGS=-fuse-ld=lld CMAKE_PREFIX_PATH=$prefix
export CC=x86_64-conda-linux-gnu-clang CXX=x86_64-conda-linux-gnu-clang++
export CMAKE_CXX_COMPILER_LAUNCHER=ccache
echo "Building in $folder"
pip wheel . -q --no-deps --no-build-isolation --wheel-dir "$folder/plain" \
  -C "build-dir=$folder" -C "build.tool-args=-j${MAX_JOBS:-$(nproc)}" \
  -C "cmake.define.OPKILN_LLVM_ROOT=$prefix" \
  -C "wheel.license-files=LICENSE;NOTICE;$folder/third-party/*"
AUDITWHEEL_LD_LIBRARY_PATH=$prefix/lib auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
  --wheel-dir dist "$folder"/plain/*.whl 2>"$folder/repair.log" ||
  { cat "$folder/repair.log" >&2 && exit 1; }
du -h dist/opkiln-*.whl
