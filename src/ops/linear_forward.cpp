#include "ops/checks.hpp"
#include "ops/linear_operands.hpp"

namespace fp8rt::ops {
namespace {

LayerOperands checked_operands(const Tensor& x, const Tensor& weight,
                               const LinearOptions& options) {
  const Matrix& input = x.matrix();
  const Matrix& w = weight.matrix();
  check_real("x", input);
  if (!is_real(w.dtype) && !is_fp8(w.dtype)) {
    invalid("weight is ", w.dtype, ", but must be float32, float16, bfloat16 or FP8");
  }
  if (input.cols != w.cols) {
    invalid("x is ", input, " and weight is ", w,
            ", but their columns must agree: the weight is [N, K]");
  }
  check_product_sizes("x", input, "weight", w);
  if (is_fp8(w.dtype) && weight.quantized().block.across == 1) {
    unsupported("weight has ", weight.quantized().block,
                " blocks, whose scale changes with every step along K; ",
                "quantize it with tensor, row, 1x128 or 128x128 blocks");
  }
  return {x.context(), options, {{"weight", &weight}}};
}

void check_weight_can_be_saved(const Tensor& weight) {
  if (!is_fp8(weight.dtype())) return;
  invalid("saved_weight is set, but weight is already ", weight.dtype(),
          "; give backward the transpose that was quantized with it, or its transposed view");
}

Quantized transposed_layout(const LayerOperand& operand, const Matrix& x) {
  return padded_quantized(operand.format(), x.cols, x.rows, operand.block);
}

/// Returns `saved` in the orientation of x, as the second output of quantizing it.
std::optional<Quantized> use_saved(Call& call, const char* name, const Tensor* saved,
                                   const LayerOperand& operand, const Matrix& x) {
  if (saved == nullptr) return std::nullopt;
  const Quantized& given = saved->quantized();
  if (given.codes.dtype != operand.format() || given.block != operand.block) {
    invalid(name, " is ", given.codes.dtype, " with ", given.block, " blocks, but must be ",
            operand.format(), " with ", operand.block,
            " blocks, as fp8rt_linear_describe_saved says");
  }
  check_size(name, given.codes, x.cols, x.rows, "the transposed shape");
  call.use(name, *saved, Access::write);
  return given.transposed();
}

Quantized add_quantizing(Call& call, const LayerOperand& operand, const Matrix& x,
                         const std::optional<Quantized>& saved, bool has_partner = false) {
  const Quantized out = operand.take_room(call, x);
  call.add(
      Quantize{.scaler = operand.scaler, .x = x, .outs = {out, saved}, .has_partner = has_partner});
  return out;
}

}  // namespace

Quantized saved_input_of(const Tensor& x, const Tensor& weight, const LinearOptions& options) {
  return transposed_layout(checked_operands(x, weight, options).input, x.matrix());
}

Quantized saved_weight_of(const Tensor& x, const Tensor& weight, const LinearOptions& options) {
  check_weight_can_be_saved(weight);
  return transposed_layout(checked_operands(x, weight, options).weight, weight.matrix());
}

void linear_forward(const Tensor& x, const Tensor& weight, const Tensor* bias, const Tensor& y,
                    Saved saved, const LinearOptions& options, const Run& run) {
  Call call("linear_forward", x.context(), run);
  const LayerOperands operands = checked_operands(x, weight, options);
  const Matrix& input = x.matrix();
  const Matrix& w = weight.matrix();
  const bool quantizes_weight = !is_fp8(w.dtype);
  if (saved.weight != nullptr) check_weight_can_be_saved(weight);

  Matmul product{.out = y.matrix(), .fast_accum = options.fast_accum};
  call.use("x", x, Access::read);
  call.use("weight", weight, Access::read);
  if (bias != nullptr) {
    product.bias = bias->matrix();
    check_real("bias", *product.bias);
    check_size("bias", *product.bias, 1, w.rows, "with a value for each of the weight's rows");
    call.use("bias", *bias, Access::read);
  }
  check_real("y", product.out);
  check_size("y", product.out, input.rows, w.rows, "x's rows by the weight's rows");
  call.use("y", y, Access::write);
  const auto saved_input = use_saved(call, "saved_input", saved.input, operands.input, input);
  const auto saved_weight = use_saved(call, "saved_weight", saved.weight, operands.weight, w);
  operands.input.use(call);
  if (quantizes_weight && operands.weight.given != operands.input.given) operands.weight.use(call);

  product.a = add_quantizing(call, operands.input, input, saved_input, quantizes_weight);
  product.b = quantizes_weight ? add_quantizing(call, operands.weight, w, saved_weight)
                               : weight.quantized();
  if (!product.out.empty()) call.add(std::move(product));
  call.submit();
}

}  // namespace fp8rt::ops
