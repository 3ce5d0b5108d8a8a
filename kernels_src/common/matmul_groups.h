// The groups of a grouped matmul, as its kernels get them. core/groups.hpp defines their bounds.
#pragma once

#include "common/types.h"

namespace fp8rt {

/// What the groups divide.
enum class Ragged : u8 {
  none,  ///< A strided batched matmul: `out` is a stack, and `a` and `b` may be.
  rows,  ///< `a` is [T, K], with tensor, row or 1x128 blocks, and `out` [T, N]. `b` may be a stack.
  k,     ///< `a` and `b` are padded transposes with tensor, row or 1x128 blocks. `out` is a stack.
};

struct MatmulGroups {
  Address ends;
  Address counts;  ///< 0 for none.
  i32 count;
  i32 rows;
  Ragged ragged;
  bool clears;  ///< The kernel writes 0 to unused rows, or over ragged K to empty groups' matrices.
};

}  // namespace fp8rt
