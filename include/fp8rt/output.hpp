// Where a norm or an activation writes one of its results.
#pragma once

#include "scaler.hpp"

namespace fp8rt::inline v1 {

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// Any of three tensors. The FP8 ones get exactly what quantize would make of `values`.
struct Output {
  TensorOut values = {};
  /// Required with either FP8 tensor.
  ScalerRef scaler = {};
  TensorOut quantized = {};
  TensorOut transposed = {};
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline fp8rt_output to_c(const Output& output) noexcept {
  return {.struct_size = sizeof(fp8rt_output),
          .reserved = 0,
          .values = output.values.get(),
          .scaler = output.scaler.get(),
          .quantized = output.quantized.get(),
          .transposed = output.transposed.get()};
}

inline const fp8rt_output* null_if_empty(const fp8rt_output& output) noexcept {
  return output.values || output.scaler || output.quantized || output.transposed ? &output
                                                                                 : nullptr;
}

}  // namespace detail
}  // namespace fp8rt::inline v1
