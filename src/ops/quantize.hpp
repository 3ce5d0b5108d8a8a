// Operations that convert or move one matrix.
#pragma once

#include "ops/call.hpp"

namespace fp8rt::ops {

/// Any of these may be null.
struct QuantizeArguments {
  const Tensor* out = nullptr;
  const Tensor* out_transposed = nullptr;
  const Tensor* amax = nullptr;
  const Tensor* amax_transposed = nullptr;
  std::string_view config;
};

void quantize(const Scaler& scaler, const Tensor& x, const QuantizeArguments& arguments,
              const Run& run);
void dequantize(const Tensor& x, const Tensor& out, const Run& run);
void amax(const Tensor& x, Block block, const Tensor& out, const Run& run);
void copy(const Tensor& x, const Tensor& out, const Run& run);

/// Invalid unless the scaler writes this tensor's format and block.
void check_scaler_serves(const Scaler& scaler, const char* name, const Quantized& out);

}  // namespace fp8rt::ops
