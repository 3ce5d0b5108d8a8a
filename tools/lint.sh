#!/usr/bin/env bash
# Runs every linter, and fails if any does. With --format, rewrites the sources instead.
set -uo pipefail
source "$(dirname "$0")/setup.sh"

need_requirements "$venv" lint || exit
mapfile -t sources < <(
  find include src kernels_src tests examples bindings tools -type f \
    -regextype posix-extended -regex '.*\.(c|h|cpp|hpp|cu|cuh)' | sort
)

if [[ ${1:-} == --format ]]; then
  "$venv/bin/clang-format" -i "${sources[@]}" && "$venv/bin/ruff" format .
  exit
fi

clang_tidy() {
  if ! need_amd_tools; then
    say "tests/amd and tests/lanes are not checked, since their tools cannot be installed here"
    in_ci && return 1
  fi
  configure_tests build-lint -DFP8RT_UNITY_BUILD=OFF || return
  "$venv/bin/python" tools/clang_tidy.py "$venv/bin/clang-tidy" build-lint "$jobs"
}

failed=()
check() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

check clang-format "$venv/bin/clang-format" --dry-run --Werror "${sources[@]}"
check "ruff check" "$venv/bin/ruff" check .
check "ruff format" "$venv/bin/ruff" format --check .
check mypy "$venv/bin/mypy" --strict bindings/python/fp8rt tools
check clang-tidy clang_tidy

if ((${#failed[@]})); then
  printf 'FAILED   %s\n' "${failed[@]}"
  exit 1
fi
