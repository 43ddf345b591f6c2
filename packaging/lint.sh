#!/usr/bin/env bash
# Lints the given files, or all that git tracks.
set -euo pipefail

tracked() {
  git ls-files --cached --others --exclude-standard -- "${files[@]}" | grep -E "\.($1)$" || true
}

files=("$@")
tracked 'c|cpp|hpp|h|cu|cuh' | xargs -r clang-format-19 --dry-run --Werror
tracked 'py|pyi' | xargs -r .venv/bin/ruff format --check --quiet
tracked 'py|pyi' | xargs -r .venv/bin/ruff check --quiet
[[ -z $(tracked 'py|pyi' | grep '^client/') ]] || .venv/bin/mypy --no-error-summary
tracked cpp | xargs -r -n 1 -P "${MAX_JOBS:-$(nproc)}" clang-tidy-19 -p build --quiet \
  --extra-arg="-I$PWD/kernels/common" 2>&1 |
  { grep -v ' generated\.$' || true; }
