#!/usr/bin/env bash
# Runs every linter, and fails if any does. With --format, rewrites the sources instead.
set -uo pipefail
source "$(dirname "$0")/setup.sh"

need_requirements "$venv" lint || exit
mapfile -t sources < <(
  find include src kernels_src tests examples bindings tools -type f \
    -regextype posix-extended -regex '.*\.(c|h|cpp|hpp|cu|cuh)' \
    -not -path 'tests/compatibility/*/fp8rt.h' | sort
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
  local jaxlib=
  if need_test_env && need_jax; then
    jaxlib=$(compgen -G "$test_env/lib/python*/site-packages/jaxlib" | head -n 1)
  else
    say "bindings/xla is not checked, since jaxlib cannot be installed here"
    in_ci && return 1
  fi
  configure_tests build-lint -DFP8RT_UNITY_BUILD=OFF -DFP8RT_JAXLIB_DIR="$jaxlib" || return
  "$venv/bin/python" tools/clang_tidy.py "$venv/bin/clang-tidy" build-lint "$jobs"
}

lint_binding() {
  need_pkg_config && "need_$1" && need_prefix && "tests/$1/run" lint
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
# Each framework's examples have the same file names. The frameworks themselves are opaque.
for folder in examples/jax examples/torch; do
  check "mypy $folder" env MYPYPATH=bindings/python "$venv/bin/mypy" --strict \
    --allow-subclassing-any --allow-untyped-decorators "$folder"
done
check rust lint_binding rust
check go lint_binding go
# Last, since it keeps every core busy to the end.
check clang-tidy clang_tidy

if ((${#failed[@]})); then
  printf 'FAILED   %s\n' "${failed[@]}"
  exit 1
fi
