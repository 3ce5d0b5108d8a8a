#!/usr/bin/env bash
# Builds the C example and runs it on the best device.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

need_cmake
need_compiler_for_gpu
configure build -DFP8RT_BUILD_EXAMPLES=ON
cmake --build build -j "$jobs" --target fp8rt_example_train
build/examples/c/fp8rt_example_train
