#pragma once

#include "common/intrinsics.cuh"
#include "portable/elementwise.h"

namespace fp8rt::portable {

/// Member by member, because clang for AMD takes a choice between two whole structs through
/// scratch.
FP8RT_DEVICE ScalerEntry copy_of(const ScalerEntry& entry) {
  return {entry.state, entry.history, entry.ceiling, entry.most_recent, entry.power_of_two};
}

FP8RT_DEVICE ScalerEntry entry_of(const GroupParams& params, i64 index) {
  ScalerEntry entry = copy_of(params.single);
  if (params.table != 0) entry = copy_of((&global<ScalerEntry>(params.table))[index]);
  return entry;
}

}  // namespace fp8rt::portable
