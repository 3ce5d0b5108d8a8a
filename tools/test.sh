#!/usr/bin/env bash
# Runs the suites named as arguments. A suite is a folder tests/NAME, which holds CTest tests, pytest
# files or a script called `run`. All are prepared first, and then run side by side.
set -uo pipefail
source "$(dirname "$0")/setup.sh"

scratch=$(mktemp -d) || exit
export FP8RT_CACHE_DIR=$scratch/cache
trap 'rm -rf "$scratch"' EXIT
trap 'kill $(jobs -p) 2>/dev/null; exit 130' INT

record() { printf '%-8s %s\n' "$1" "$2" >>"$scratch/results"; }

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

build_tests() {
  configure_tests && cmake --build build -j "$jobs"
}

install_package() {
  say "installing the Python package"
  pip_build install
}

uses_amd_tools() { [[ $1 == amd || $1 == lanes ]]; }

# Each kind of suite has a function that prepares it or records why it cannot, and one that runs it.

prepare_ctest() {
  if ! once need_cmocka; then
    skip "$1: CMocka is missing"
  elif uses_amd_tools "$1" && ! once need_amd_tools; then
    skip "$1: micromamba and pip cannot install ROCm, clang and HIP's headers here"
  elif ! once build_tests; then
    record FAILED "$1: the build failed"
  else
    [[ $1 != jit || -n $cuda_include ]] || skip "the tests against cuda.h: pip cannot install it here"
    ready+=("run_ctest $1")
  fi
}

# Going by the folder, a test cannot be left out for want of a label.
run_ctest() {
  local folder=tests/$1
  [[ $1 != example ]] || folder=examples/c
  ctest --test-dir "build/$folder" -j "$jobs" --no-tests=error --output-on-failure
}

prepare_pytest() {
  if ! once need_test_env; then
    skip "$1: there is no Python environment"
    return
  fi
  # The integrations' suites need their framework. The others use each where it is there.
  if ! once need_jax; then
    skip "$1 with JAX: pip cannot install it here"
    [[ $1 != jax ]] || return
  fi
  if ! once need_torch; then
    skip "$1 with PyTorch: neither micromamba nor pip can install it here"
    [[ $1 != torch ]] || return
  fi
  [[ $1 != compatibility ]] || once need_abidiff || skip "$1 with abidiff: it is missing"
  if [[ $1 == packaging ]] && ! once need_pkg_config; then
    skip "$1: pkg-config is missing"
  elif ! once need_prefix || ! once install_package; then
    record FAILED "$1: the package did not build"
  else
    ready+=("run_pytest $1")
  fi
}

run_pytest() {
  env -u PYTHONPATH -u FP8RT_LIBRARY "$test_env/bin/python" -m pytest -q -p no:cacheprovider "tests/$1"
}

prepare_script() {
  if ! once need_pkg_config || ! "need_$1"; then
    skip "$1: its toolchain or pkg-config is missing"
  elif ! once need_prefix; then
    record FAILED "$1: the library did not build"
  else
    ready+=("run_script $1")
  fi
}

run_script() { "tests/$1/run"; }

# run_suite FUNCTION NAME
run_suite() {
  local start=$SECONDS outcome=passed
  say "testing $2"
  # These build the library from copies of the repository, three times with the same flags.
  if [[ $2 == packaging || $2 == rust ]]; then
    local -x CMAKE_CXX_COMPILER_LAUNCHER=$PWD/tools/compile_once.sh FP8RT_OBJECTS=$scratch
  fi
  "$@" || outcome=FAILED
  record "$outcome" "$2 ($((SECONDS - start)) s)"
}

# Side by side, each suite's output is held back until it ends.
run_held_back() {
  run_suite "$@" >"$scratch/$1.$2" 2>&1
  flock "$scratch" cat "$scratch/$1.$2"
}

need_cmake || exit
need_nvrtc || skip "the tests that compile kernels: pip cannot install NVRTC here"
# All C suites are built together, so each one's tools must be there before the first.
for suite in "$@"; do
  if uses_amd_tools "$suite"; then once need_amd_tools; fi
  [[ $suite != jit ]] || need_oldest_nvrtc || skip "NVRTC 13.0's test: pip cannot install it here"
  [[ $suite != jit ]] || need_cublas_headers || skip "cuBLASLt's tests: its header needs micromamba"
done
ready=()
for suite in "$@"; do
  if [[ $suite == example || -f tests/$suite/CMakeLists.txt ]]; then prepare_ctest "$suite"; fi
  if compgen -G "tests/$suite/test_*.py" >/dev/null; then prepare_pytest "$suite"; fi
  if [[ -x tests/$suite/run ]]; then prepare_script "$suite"; fi
done

# On a GPU, suites would run out of each other's memory.
at_once=$jobs
[[ ! -e /dev/nvidiactl && ! -e /dev/kfd ]] || at_once=1
for entry in "${ready[@]}"; do
  read -ra call <<<"$entry"
  if ((at_once == 1 || ${#ready[@]} == 1)); then
    run_suite "${call[@]}"
  else
    while (($(jobs -rp | wc -l) >= at_once)); do wait -n; done
    run_held_back "${call[@]}" &
  fi
done
wait

printf '\n'
sort -k 2 "$scratch/results" && ! grep -q '^FAILED' "$scratch/results"
