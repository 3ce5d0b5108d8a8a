#!/usr/bin/env bash
# Runs the suites named as arguments: the CTest tests or the pytest files of each tests/NAME.
set -uo pipefail
source "$(dirname "$0")/setup.sh"

results=()
status=0

record() {
  results+=("$(printf '%-8s %s' "$1" "$2")")
  [[ $1 != FAILED ]] || status=1
}

skip() {
  if in_ci; then record FAILED "$1 (CI may not skip it)"; else record skipped "$1"; fi
}

# Runs a step the first time that it is asked for, and gives the same answer afterwards.
declare -A answers
once() {
  if [[ -z ${answers[$1]:-} ]]; then
    "$1"
    answers[$1]=$?
  fi
  return "${answers[$1]}"
}

run_suite() {
  local start=$SECONDS outcome=passed
  say "testing $1"
  "${@:2}" || outcome=FAILED
  record "$outcome" "$1 ($((SECONDS - start)) s)"
}

build_tests() {
  configure_tests && cmake --build build -j "$jobs"
}

# PyPI's PyTorch for Linux brings gigabytes of CUDA libraries, so conda-forge's comes first.
create_test_env() {
  [[ -x $test_env/bin/pip ]] ||
    conda_create "$test_env" --file tools/requirements/conda.txt ||
    need_venv "$test_env" || return
  need_requirements "$test_env" test || return
  need_requirements "$test_env" jax || skip "the tests with JAX: pip cannot install it here"
  "$test_env/bin/python" -c 'import torch' 2>/dev/null || need_requirements "$test_env" torch ||
    skip "the tests with PyTorch: neither micromamba nor pip can install it here"
}

# pip builds in the C suites' folder, so the library is compiled once for both.
install_package() {
  local options=(--config-settings build-dir=build --config-settings cmake.define.FP8RT_BUILD_EXAMPLES=ON)
  configure build || return
  say "installing the Python package"
  CMAKE_BUILD_PARALLEL_LEVEL=$jobs \
    "$test_env/bin/python" -m pip install -q --no-build-isolation "${options[@]}" .
}

uses_amd_tools() { [[ $1 == amd || $1 == lanes ]]; }

# c_suite NAME FOLDER. Going by the folder, a test cannot be left out for want of a label.
c_suite() {
  if ! once need_cmocka; then
    skip "$1: CMocka is missing"
  elif uses_amd_tools "$1" && ! once need_amd_tools; then
    skip "$1: micromamba and pip cannot install ROCm, clang and HIP's headers here"
  elif ! once build_tests; then
    record FAILED "$1: the build failed"
  else
    [[ $1 != jit || -n $cuda_include ]] || skip "the tests against cuda.h: pip cannot install it here"
    run_suite "$1" ctest --test-dir "build/$2" -j "$jobs" --no-tests=error --output-on-failure
  fi
}

python_suite() {
  if ! once create_test_env; then
    skip "$1: there is no Python environment"
  elif ! once install_package; then
    record FAILED "$1: the package did not build"
  else
    run_suite "$1" env -u PYTHONPATH -u FP8RT_LIBRARY "$test_env/bin/python" -m pytest -q -ra "tests/$1"
  fi
}

FP8RT_CACHE_DIR=$(mktemp -d) || exit
export FP8RT_CACHE_DIR
trap 'rm -rf "$FP8RT_CACHE_DIR"' EXIT
trap 'exit 130' INT

need_cmake || exit
need_nvrtc || skip "the tests that compile kernels: pip cannot install NVRTC here"
# All suites are built together, so each one's tools must be there before the first.
for suite in "$@"; do
  if uses_amd_tools "$suite"; then once need_amd_tools; fi
done
for suite in "$@"; do
  if [[ $suite == example ]]; then c_suite example examples/c; fi
  if [[ -f tests/$suite/CMakeLists.txt ]]; then c_suite "$suite" "tests/$suite"; fi
  if compgen -G "tests/$suite/test_*.py" >/dev/null; then python_suite "$suite"; fi
done
printf '\n'
printf '%s\n' "${results[@]}"
exit "$status"
