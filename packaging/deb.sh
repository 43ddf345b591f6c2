#!/usr/bin/env bash
# Builds dist/opkiln_*.deb for this distribution.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source packaging/setup.sh

prepare_product
install_apt <(printf '%s\n' dpkg-dev file)
build opkiln_command opkiln-worker opkiln_library
cpack --config build/CPackConfig.cmake -B build/deb >/dev/null
install -D -m 644 -t dist build/deb/opkiln_*.deb
du -h dist/opkiln_*.deb
