// Counters through which the blocks of one launch share out work or wait for each other.
//
// A launch that asks for them finds kCounterWords words of global memory, all zero, that no other
// running launch uses. It may touch them only after wait_for_previous_kernel(), and must leave them
// all zero. So no call pays for a memset, and a graph needs no node for one.
#pragma once

#include "common/types.h"

namespace fp8rt {

constexpr int kCounterWords = 512;
constexpr u64 kCounterBytes = kCounterWords * sizeof(u32);

}  // namespace fp8rt
