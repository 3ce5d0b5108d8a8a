#!/usr/bin/env bash
# A compiler launcher for CMake, with which copies of the repository in different folders share their
# objects through $FP8RT_OBJECTS. Each copy is still preprocessed, so a file that it lacks is missed.
set -euo pipefail

command=("$@")
preprocess=() flags=()
while (($# > 0)); do
  case $1 in
    -o) object=$2 && shift ;;
    -c | -MF | -MT | -isystem) preprocess+=("$1" "$2") && shift ;;
    -I*) preprocess+=("$1") ;;
    *) flags+=("$1") ;;
  esac
  shift
done
key=$({ echo "${flags[@]}" && "${flags[@]}" "${preprocess[@]}" -E -P; } | sha256sum)
kept=$FP8RT_OBJECTS/${key%% *}.o

exec 9>"$kept.lock"
flock 9
if [[ -f $kept ]]; then
  cp "$kept" "$object"
else
  "${command[@]}"
  cp "$object" "$kept"
fi
