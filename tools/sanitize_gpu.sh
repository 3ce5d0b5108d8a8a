#!/usr/bin/env bash
# sanitize_gpu.sh PROGRAM TOOL [PATTERN...]: runs the conformance suite on an NVIDIA GPU under
# compute-sanitizer's memcheck, racecheck or initcheck, shared among $JOBS processes.
#
# In version 2025.3, racecheck holds hundreds of megabytes for each replayed matmul until its stream
# is synchronized, so the suite takes up to 48 GB of the host's memory. initcheck gives false
# reports when several threads take stream-ordered memory, unless they pass a workspace or it has
# --force-synchronization-limit 1. It also misses TMA's stores, and takes a cp.async of a row's last
# bytes to read all 16.
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 path/to/fp8rt_conformance memcheck|racecheck|initcheck [PATTERN...]" >&2
  exit 2
fi
program=$1 tool=$2 jobs=${JOBS:-$(nproc)}
export FP8RT_DEVICE=${FP8RT_DEVICE:-cuda} FP8RT_TEST_SIZE=${FP8RT_TEST_SIZE:-small}

if ! tests=$("$program" --list "${@:3}"); then
  echo "$tests" >&2
  exit 2
fi

# check TESTS [FLAG...]. Neighbouring tests take about as long, so they are dealt out in turn. Some
# tests mean the driver to refuse them, which is no finding.
check() {
  awk -v jobs="$jobs" 'NF { hand[NR % jobs] = hand[NR % jobs] " " $0 }
    END { for (i in hand) print hand[i] }' <<<"$1" |
    xargs -r -P "$jobs" -L 1 compute-sanitizer --tool "$tool" --report-api-errors no \
      --print-limit 10 --error-exitcode 1 "${@:2}" "$program"
}

if [[ $tool != initcheck ]]; then
  check "$tests"
  exit
fi

# initcheck itself faults if one thread takes stream-ordered memory while another's kernel runs.
status=0
check "$(sed '/^threads\./d' <<<"$tests")" || status=1
check "$(sed '/^threads\./!d' <<<"$tests")" --force-synchronization-limit 1 || status=1
exit "$status"
