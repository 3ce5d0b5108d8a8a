#!/usr/bin/env bash
# Runs the conformance suite on a GPU: $FP8RT_DEVICE, else NVIDIA's first, else AMD's first.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

if [[ -z ${FP8RT_DEVICE:-} ]]; then
  if [[ -n $(driver_version) ]]; then FP8RT_DEVICE=cuda; else FP8RT_DEVICE=hip; fi
  export FP8RT_DEVICE
fi
if [[ $FP8RT_DEVICE == cpu* ]]; then
  say "FP8RT_DEVICE is $FP8RT_DEVICE, but this checks a GPU: unset it, or name one"
  exit 1
fi

need_cmake
need_cmocka
need_compiler_for_gpu
configure build -DFP8RT_BUILD_TESTS=ON
cmake --build build -j "$jobs" --target fp8rt_conformance
build/tests/conformance/fp8rt_conformance "$@"
