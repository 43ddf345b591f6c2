# The steps behind ./run. Each does nothing when its result is already there.

# Importing torch takes several times as long without its bytecode.
unset PYTHONDONTWRITEBYTECODE
# Lets another checkout, or pip's build folder, reuse this one's objects.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
wheel_home=${XDG_CACHE_HOME:-$HOME/.cache}/opkiln-wheel

missing_apt() {
  local package
  for package in $(grep -hv '^#' "$@"); do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      echo "$package"
  done
}

install_apt() {
  local missing=($(missing_apt "$@")) sudo=()
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Whether the build's packages are here, or can be had without asking for a password.
has_system_toolchain() {
  [[ -z $(missing_apt packaging/apt-build.txt) ]] && return
  (source /etc/os-release && [[ $ID == debian && ${VERSION_ID:-13} -ge 12 ]]) &&
    { ((EUID == 0)) || sudo -n true 2>/dev/null; }
}

# A venv that imports the package from the build tree.
make_venv() {
  compgen -G '.venv/lib/python3*/site-packages/opkiln-build.pth' >/dev/null && return
  [[ -d .venv ]] || python3 -m venv .venv
  .venv/bin/pip install -q uv
  .venv/bin/uv pip uninstall -q --python .venv/bin/python opkiln # The demo may have left the wheel.
  printf '#!%s\nfrom opkiln.__main__ import main\n\nmain()\n' "$PWD/.venv/bin/python" \
    >.venv/bin/opkiln
  chmod +x .venv/bin/opkiln
  echo "$PWD/build/site" >"$(echo .venv/lib/python3*/site-packages)/opkiln-build.pth"
}

# A venv with the wheel in it. Its Python is the toolchain's, since Ubuntu's may lack venv.
make_wheel_venv() {
  packaging/wheel.sh
  [[ -d .venv ]] || "$wheel_home/toolchain/bin/python" -m venv .venv
  .venv/bin/pip install -q --disable-pip-version-check numpy
  .venv/bin/pip install -q --disable-pip-version-check --force-reinstall dist/opkiln-*.whl
}

install_pip() {
  .venv/bin/uv pip install -q --python .venv/bin/python "$@"
}

toolchain_options=(-DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19
  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_{EXE,SHARED,MODULE}_LINKER_FLAGS=-fuse-ld=lld)

configure() {
  grep -qsx "OPKILN_TESTS:BOOL=$1" build/CMakeCache.txt && [[ -f build/build.ninja ]] && return
  cmake -S . -B build -G Ninja -DOPKILN_TESTS:BOOL="$1" -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
    "${toolchain_options[@]}" >/dev/null
}

# pip's options for building in the folder $1, beside build/, with the commands that ccache knows.
pip_reusing_build() {
  local option
  echo "--config-settings=build-dir=$1 --config-settings=build.tool-args=-j${MAX_JOBS:-$(nproc)}"
  for option in "${toolchain_options[@]}" -DOPKILN_WERROR=ON; do
    echo "--config-settings=cmake.define.${option#-D}"
  done
}

prepare_product() {
  install_apt packaging/apt-build.txt
  make_venv
  install_pip numpy
  [[ -f build/build.ninja ]] || configure OFF
}

prepare_tests() {
  install_apt packaging/apt-build.txt packaging/apt-test.txt
  make_venv
  install_pip -r packaging/pip-test.txt
  configure ON
}

build() {
  ninja -C build -j "${MAX_JOBS:-$(nproc)}" "$@"
}
