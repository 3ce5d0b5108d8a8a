// The end of a matmul's epilogue, for values that are scaled and have their bias.
#pragma once

#include "common/convert.cuh"
#include "common/epilogue.h"

namespace fp8rt {

FP8RT_DEVICE float plus_residual(float value, const Residual& residual, DType dtype, i64 row,
                                 i64 col) {
  if (!residual.exists()) return value;
  return fmaf(load_real(residual.at(row, col), dtype), residual.beta, value);
}

template <int Count>
FP8RT_DEVICE void apply_activation(float (&values)[Count], const EpilogueParams& epilogue) {
  if (!epilogue.activates) return;
  with_activation(epilogue.activation, [&](auto tag) {
#pragma unroll
    for (float& value : values) value = activate<decltype(tag)::kKind, DeviceMath>(value).value;
  });
}

}  // namespace fp8rt
