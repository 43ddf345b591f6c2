#!/usr/bin/env bash
# Builds dist/opkiln-*.whl, which holds every library that it needs beyond the C and C++ runtimes.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source packaging/setup.sh

# The Debian packages whose code ends up in the wheel.
bundled_packages() {
  printf '%s\n' libclang-19-dev libcli11-dev libfmt-dev libtomlplusplus-dev nlohmann-json3-dev
  ldd build/site/opkiln/bin/* build/site/opkiln/libexec/opkiln/* |
    awk '$2 == "=>" { print "*/" $1 }' | sort -u | xargs dpkg-query -S | cut -d: -f1
}

collect_licences() {
  local package
  for package in $(bundled_packages | sort -u); do
    install -D -m 644 "/usr/share/doc/$package/copyright" \
      "$1/$package-$(dpkg-query -W -f '${source:Upstream-Version}' "$package").txt"
  done
  # Those files refer to these.
  cp /usr/share/common-licenses/{GPL,LGPL}-[23]* "$1"
}

prepare_product
install_pip -r packaging/pip-wheel.txt
build opkiln_command opkiln-worker opkiln-nvrtc
rm -rf build-wheel/{third-party,plain} dist/opkiln-*.whl
collect_licences build-wheel/third-party

PATH=$PWD/.venv/bin:$PATH
pip wheel . -q --no-deps --no-build-isolation --wheel-dir build-wheel/plain \
  --config-settings "wheel.license-files=LICENSE;NOTICE;build-wheel/third-party/*" \
  $(pip_reusing_build build-wheel)
auditwheel repair --wheel-dir dist build-wheel/plain/*.whl 2>build-wheel/repair.log ||
  { cat build-wheel/repair.log >&2 && exit 1; }
du -h dist/opkiln-*.whl
