// The run-time arguments that every GPU matmul's epilogue shares:
//
//     out = activation(alpha * product + bias + beta * residual)
#pragma once

#include "common/activation.h"

namespace fp8rt {

/// It has the output's dtype and shape, and may be the output.
struct Residual {
  Address address;  ///< 0 for none.
  i64 row_bytes;
  i64 col_bytes;
  i32 aligned;  ///< Rows are contiguous, and each starts at a multiple of the kernel's vectors.
  float beta;

  constexpr bool exists() const { return address != 0; }
  constexpr Address at(i64 row, i64 col) const {
    return address + static_cast<u64>(row * row_bytes + col * col_bytes);
  }
};

struct EpilogueParams {
  Residual residual;
  float alpha;
  i32 activates;
  Activation activation;
};

}  // namespace fp8rt
