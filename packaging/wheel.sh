#!/usr/bin/env bash
# Builds dist/opkiln-*.whl, which holds every library that it needs beyond glibc, libgcc and zlib.
#
#   packaging/wheel.sh            for this distribution and later ones; quick after ./run build
#   packaging/wheel.sh portable   for glibc 2.28 and later, with conda-forge's toolchain
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source packaging/setup.sh

libraries_of() {
  ldd "$@" | awk '$2 == "=>" { print $3 }' | sort -u
}

# Each of these two sets `options` for pip, and puts the licences of what is bundled in $licences.
use_this_distribution() {
  prepare_product
  build opkiln_command
  PATH=$PWD/.venv/bin:$PATH
  install_pip -r packaging/pip-wheel.txt
  options=($(pip_reusing_build "$folder"))

  local package
  for package in libclang-19-dev libcli11-dev libfmt-dev libtomlplusplus-dev nlohmann-json3-dev \
    $(libraries_of build/site/opkiln/bin/opkiln | sed 's|^/\(usr/\)\?|*/|' |
      xargs dpkg-query -S | cut -d: -f1); do
    cp "/usr/share/doc/$package/copyright" \
      "$licences/$package-$(dpkg-query -W -f '${source:Upstream-Version}' "$package").txt"
  done
  cp /usr/share/common-licenses/{GPL,LGPL}-[23]* "$licences"  # Those files refer to these.
}

use_conda_forge() {
  local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/opkiln-portable
  local compiler=$prefix/bin/$(uname -m)-conda-linux-gnu-clang
  if ! cmp -s packaging/conda-portable.txt "$prefix/packages.txt"; then
    hash micromamba || { echo "A portable wheel needs micromamba on PATH." >&2 && exit 1; }
    micromamba create -q -y -p "$prefix" -c conda-forge -f packaging/conda-portable.txt
    cp packaging/conda-portable.txt "$prefix/packages.txt"
  fi
  PATH=$prefix/bin:$PATH
  pip install -q -r packaging/pip-wheel.txt
  export CC=$compiler CXX=$compiler++ CMAKE_PREFIX_PATH=$prefix
  export LDFLAGS="-fuse-ld=lld -static-libgcc" AUDITWHEEL_LD_LIBRARY_PATH=$prefix/lib
  export AUDITWHEEL_PLAT=manylinux_2_28_$(uname -m)
  options=(-C "build-dir=$folder" -C "build.tool-args=-j${MAX_JOBS:-$(nproc)}"
    -C "cmake.define.OPKILN_LLVM_ROOT=$prefix")

  local record unpacked
  for record in "$prefix"/conda-meta/{llvmdev,cli11,fmt,tomlplusplus,nlohmann_json,libcurl,libsqlite}-*.json \
    $(libraries_of "$prefix/lib/libcurl.so" | sed -n "s|$prefix/.*/\(.*\)|\"lib/\1\"|p" |
      grep -lFf - "$prefix"/conda-meta/*.json); do
    unpacked=$(python -c 'import json; print(json.load(open(0))["extracted_package_dir"])' <"$record")
    [[ ! -d $unpacked/info/licenses ]] ||
      find "$unpacked/info/licenses" -type f -exec cat {} + >"$licences/${unpacked##*/}.txt"
  done
}

case ${1:-} in
  "") folder=build-wheel toolchain=use_this_distribution ;;
  portable) folder=build-portable toolchain=use_conda_forge ;;
  *) echo "usage: packaging/wheel.sh [portable]" >&2 && exit 2 ;;
esac
licences=$folder/third-party
rm -rf "$licences" "$folder/plain" dist/opkiln-*.whl
mkdir -p "$licences"
$toolchain

pip wheel . -q --no-deps --no-build-isolation --wheel-dir "$folder/plain" "${options[@]}" \
  --config-settings "wheel.license-files=LICENSE;NOTICE;$licences/*"
auditwheel repair --wheel-dir dist "$folder"/plain/*.whl 2>"$folder/repair.log" ||
  { cat "$folder/repair.log" >&2 && exit 1; }
du -h dist/opkiln-*.whl
