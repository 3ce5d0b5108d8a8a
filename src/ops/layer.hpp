// What the dense, the grouped and the experts layer share: how a recipe and its scalers quantize
// each of the three operands, and the checks of those.
#pragma once

#include <initializer_list>

#include "ops/operations.hpp"

namespace fp8rt::ops {

struct LayerOperand {
  const char* scaler_name;
  const Scaler* given;  ///< Null for the default.
  ScalerView scaler;
  Block block;

  DType format() const { return scaler.recipe.format; }

  void use(Call& call) {
    if (given != nullptr) scaler = call.use(scaler_name, *given);
  }

  /// Invalid unless a tensor to save has this format and block.
  void check_describes(const char* name, const Quantized& saved) const;

  /// Scratch for `x` in FP8.
  Quantized take_scratch(Call& call, const Matrix& x) const {
    return call.scratch().take_quantized(format(), x.rows, x.cols, block);
  }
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

void check_real_or_fp8(const char* name, const Tensor& operand);
/// An operand that is real, or FP8 in blocks that a product along its `sum` can take.
void check_operand(const char* name, const Tensor& operand, char sum);

// Forward

LayerOperands checked_operands(const Tensor& x, const Tensor& weight, const LinearOptions& options);
void check_input_can_be_saved(const Tensor& x);
void check_weight_can_be_saved(const Tensor& weight);

// Backward

/// Checks and declares grad_y and its scaler.
LayerOperand use_gradient_operand(Call& call, const Tensor& grad_y, Saved saved,
                                  const LinearOptions& options);
/// Invalid if the tensor is missing.
const Tensor& needed_by(const char* gradient, const char* name, const Tensor* saved);
/// Of the block of a weight's transpose.
void check_passes_gradients(const char* name, Block block);
void check_gradient_is_real(const Matrix& grad_y, const char* needed_by);

}  // namespace fp8rt::ops
