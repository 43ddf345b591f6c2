#!/usr/bin/env bash
# Lints the given files, or all that git tracks.
set -euo pipefail

tracked() {
  git ls-files --cached --others --exclude-standard -- "${files[@]}" | grep -v /fixtures/ |
    grep -E "\.($1)$" || true
}

# clang-tidy spends its time in system headers, so the product's sources are checked a folder at a
# time, as one unit. Two files of a folder must therefore not define one name, even privately.
tidy_units() {
  awk '{
    unit = family = $0
    sub(/\/[^\/]*\/[^\/]*$/, "", family)
    if (unit ~ /^(base|cache|client|daemon|tests\/(fuzz|simulator))\// || unit ~ /_test\.cpp$/) sub(/\/[^\/]*$/, "", unit)
    if (unit in words) words[unit] = words[unit] " --extra-arg=--include=" ENVIRON["PWD"] "/" $0
    else words[unit] = $0 (unit ~ /^kernels\// ? " --extra-arg-before=-I" ENVIRON["PWD"] "/" family : "")
  } END { for (unit in words) print words[unit] }'
}

files=("$@")
python_headers=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
tracked 'c|cpp|hpp|h|cu|cuh' | xargs -r clang-format-19 --dry-run --Werror
tracked 'py|pyi' | xargs -r .venv/bin/ruff format --check --quiet
tracked 'py|pyi' | xargs -r .venv/bin/ruff check --quiet
if [[ -n $(tracked 'py|pyi' | grep -E '^(cache|client|daemon)/') ]]; then
  .venv/bin/mypy --no-error-summary
  PYTHONPATH=client/python .venv/bin/lint-imports --no-cache --no-logo
fi
tracked cpp | tidy_units | xargs -r -L 1 -P "${MAX_JOBS:-$(nproc)}" clang-tidy-19 -p build --quiet \
  --extra-arg="-I$PWD/kernels/"{common,optimizers} --extra-arg="-isystem$python_headers" \
  --extra-arg="-isystem$PWD/build/tests/simulator/cuda" \
  --extra-arg="-isystem$(llvm-config-19 --includedir)" --extra-arg=-Wno-shadow 2>&1 |
  { grep -v ' generated\.$' || true; }
