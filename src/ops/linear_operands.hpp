// How a layer's recipe and scalers quantize each of its three operands.
#pragma once

#include <initializer_list>

#include "ops/linear.hpp"

namespace fp8rt::ops {

struct LayerOperand {
  const char* scaler_name;
  const Scaler* given;  ///< Null for the default.
  ScalerView scaler;
  Block block;

  DType format() const { return scaler.recipe.format; }

  /// Declares the scaler to the call.
  void use(Call& call) const;
  /// Room for `x` in FP8.
  Quantized take_room(Call& call, const Matrix& x) const;
};

struct LayerOperands {
  struct Named {
    const char* name;
    const Tensor* tensor;
  };

  /// `others` are the call's operands that may already be FP8. Their family must be the scalers'.
  LayerOperands(const Context& context, const LinearOptions& options,
                std::initializer_list<Named> others);

  LayerOperand input;
  LayerOperand weight;
  LayerOperand gradient;
};

}  // namespace fp8rt::ops
