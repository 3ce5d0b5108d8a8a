// A linear layer's forward and backward passes, as the steps of quantizing and of matmuls.
#include <initializer_list>

#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

// ---- How the recipe and the scalers quantize each of the three operands

struct LayerOperand {
  const char* scaler_name;
  const Scaler* given;  ///< Null for the default.
  ScalerView scaler;
  Block block;

  DType format() const { return scaler.recipe.format; }

  void use(Call& call) {
    if (given != nullptr) scaler = call.use(scaler_name, *given);
  }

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

/// Holds every format that it is shown to the family of the first.
class Family {
 public:
  /// Until then it is the native one.
  explicit Family(NativeFormats native) : first_(native.fnuz ? DType::e4m3fnuz : DType::e4m3fn) {}

  void admit(const char* name, DType format) {
    if (first_name_ == nullptr) {
      first_name_ = name;
      first_ = format;
    } else if (is_fnuz(format) != is_fnuz(first_)) {
      unsupported(first_name_, " is ", first_, " and ", name, " is ", format,
                  ", but a layer's formats must be all OCP or all fnuz");
    }
  }

  DType e4m3() const { return is_fnuz(first_) ? DType::e4m3fnuz : DType::e4m3fn; }
  DType e5m2() const { return is_fnuz(first_) ? DType::e5m2fnuz : DType::e5m2; }

 private:
  const char* first_name_ = nullptr;
  DType first_;
};

Block block_of(LayerRecipe recipe, int rows_of_a_block) {
  if (recipe == LayerRecipe::tensor) return {};
  return recipe == LayerRecipe::row ? kRowBlock : Block{rows_of_a_block, Block::kLength};
}

LayerOperands::LayerOperands(const Context& context, const LinearOptions& options,
                             std::initializer_list<Named> others)
    : input{"input_scaler", options.input_scaler, {}, block_of(options.recipe, 1)},
      weight{"weight_scaler", options.weight_scaler, {}, block_of(options.recipe, Block::kLength)},
      gradient{"gradient_scaler", options.gradient_scaler, {}, block_of(options.recipe, 1)} {
  Family family(context.backend().native_formats());
  for (const auto& [name, tensor] : others) {
    if (tensor != nullptr && is_fp8(tensor->dtype())) family.admit(name, tensor->dtype());
  }
  for (LayerOperand* operand : {&input, &weight, &gradient}) {
    if (operand->given == nullptr) continue;
    operand->scaler = operand->given->view();
    family.admit(operand->scaler_name, operand->format());
    const Scaling scaling = operand->scaler.recipe.scaling;
    if (scaling != Scaling::dynamic && !operand->block.is_tensor()) {
      unsupported("the recipe has ", operand->block, " blocks, but ", operand->scaler_name, " is ",
                  scaling, " and has one scale for the whole tensor; use the tensor recipe");
    }
  }
  for (LayerOperand* operand : {&input, &weight, &gradient}) {
    // Under one scale, gradients need e5m2's range. Blocks give e4m3 enough of it.
    const bool needs_range = operand == &gradient && options.recipe == LayerRecipe::tensor;
    if (operand->given == nullptr) {
      operand->scaler.recipe.format = needs_range ? family.e5m2() : family.e4m3();
    }
  }
}

// ---- Forward

/// An operand that is real, or FP8 in blocks that a product along its `sum` can take.
void check_operand(const char* name, const Tensor& operand, char sum) {
  if (!is_real(operand.dtype()) && !is_fp8(operand.dtype())) {
    invalid(name, " is ", operand.dtype(), ", but must be float32, float16, bfloat16 or FP8");
  }
  if (is_fp8(operand.dtype()) && operand.quantized().block.across == 1) {
    unsupported(name, " has ", operand.quantized().block,
                " blocks, whose scale changes with every step along ", sum,
                "; quantize it with tensor, row, 1x128 or 128x128 blocks");
  }
}

LayerOperands checked_operands(const Tensor& x, const Tensor& weight,
                               const LinearOptions& options) {
  const Matrix& input = x.matrix();
  const Matrix& w = weight.matrix();
  check_operand("x", x, 'K');
  check_operand("weight", weight, 'K');
  if (input.cols != w.cols) {
    invalid("x is ", input, " and weight is ", w,
            ", but their columns must agree: the weight is [N, K]");
  }
  check_product_sizes("x", input, "weight", w);
  return {x.context(), options, {{"weight", &weight}, {"x", &x}}};
}

void check_input_can_be_saved(const Tensor& x) {
  if (!is_fp8(x.dtype())) return;
  invalid("saved_input is set, but x is already ", x.dtype(),
          "; give backward the transpose that was quantized from x's original");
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
  const Quantized out = operand.take_scratch(call, x);
  call.add(
      Quantize{.scaler = operand.scaler, .x = x, .outs = {out, saved}, .has_partner = has_partner});
  return out;
}

// ---- Backward

/// A saved tensor is [K, `cols`].
const Quantized& use_saved(Call& call, const char* name, const Tensor* saved, const char* needed_by,
                           const Matrix& grad_y, i64 cols, const char* reason) {
  if (saved == nullptr) invalid(needed_by, " is set, but ", name, ", which it needs, is NULL");
  const Quantized& given = saved->quantized();
  check_fp8(name, given.codes);
  check_size(name, given.codes, given.codes.rows, cols, reason);
  check_product_sizes("grad_y", grad_y, name, given.codes);
  call.use(name, *saved, Access::read);
  return given;
}

Matrix use_gradient(Call& call, const char* name, const Tensor& gradient, i64 rows, i64 cols,
                    const char* reason) {
  check_real(name, gradient.matrix());
  check_size(name, gradient.matrix(), rows, cols, reason);
  call.use(name, gradient, Access::write);
  return gradient.matrix();
}

void check_gradient_is_real(const Matrix& grad_y, const char* needed_by) {
  if (is_real(grad_y.dtype)) return;
  invalid("grad_y is ", grad_y.dtype, ", but ", needed_by, " needs its real values");
}

Quantized use_transposed_gradient(Call& call, const Tensor& transposed, const Matrix& grad_y) {
  const char* name = "grad_y_transposed";
  check_fp8(name, transposed.matrix());
  check_operand(name, transposed, 'M');
  check_size(name, transposed.matrix(), grad_y.cols, grad_y.rows, "the shape of grad_y transposed");
  call.use(name, transposed, Access::read);
  return transposed.quantized();
}

/// Its first operand is still to be made.
Matmul input_gradient_matmul(Call& call, const Matrix& grad_y, Saved saved, const Tensor& grad_x) {
  const Quantized& weight = use_saved(call, "saved_weight", saved.weight, "grad_x", grad_y,
                                      grad_y.cols, "with as many columns as grad_y");
  if (weight.block.across == 1 && weight.block != kColumnBlock) {
    unsupported("saved_weight has ", weight.block,
                " blocks, whose scale changes with every step along N; ",
                "a weight that exists only in FP8 needs tensor, row or 128x128 blocks");
  }
  return {.b = weight,
          .out = use_gradient(call, "grad_x", grad_x, grad_y.rows, weight.codes.rows,
                              "grad_y's rows by saved_weight's rows")};
}

Matmul weight_gradient_matmul(Call& call, const Matrix& grad_y, Saved saved,
                              const Tensor& grad_weight, bool accumulate) {
  const Quantized& input = use_saved(call, "saved_input", saved.input, "grad_weight", grad_y,
                                     grad_y.rows, "with a column for each row of grad_y");
  if (input.block.across == 1) {
    unsupported("saved_input has ", input.block,
                " blocks, whose scale changes with every step along M; let forward write it");
  }
  return {.b = input,
          .out = use_gradient(call, "grad_weight", grad_weight, grad_y.cols, input.codes.rows,
                              "grad_y's columns by saved_input's rows"),
          .accumulate = accumulate,
          .batch_is_k = true};
}

/// A weight's row scales change with every step of this product's sum, so they move into the
/// gradient. That changes its magnitude, which a delayed or static scale would no longer suit.
void fold_weight_scales(Call& call, const Matrix& grad_y, const LayerOperand& gradient,
                        Matmul& product) {
  const Matrix folded = call.scratch().take_matrix(DType::float32, grad_y.rows, grad_y.cols);
  // A row of zeros has a scale of 1, usually far above the others, which it would make underflow.
  const Matrix factors = call.scratch().take_matrix(DType::float32, 1, grad_y.cols);
  call.add(LiveScales{product.b, factors});
  call.add(ScaleColumns{grad_y, factors, folded});

  const Recipe& given = gradient.scaler.recipe;
  const Recipe dynamic{
      .format = given.format, .margin = given.margin, .power_of_two = given.power_of_two};
  product.a = gradient.take_scratch(call, folded);
  call.add(Quantize{{dynamic}, folded, {product.a}});

  product.b.block = {};
  product.b.scales = call.scratch().take_matrix(DType::float32, 1, 1);
  call.add(Fill{product.b.scales.address, 1, 1});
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
  LayerOperands operands = checked_operands(x, weight, options);
  const Matrix& input = x.matrix();
  const Matrix& w = weight.matrix();
  const bool quantizes_input = !is_fp8(input.dtype);
  const bool quantizes_weight = !is_fp8(w.dtype);
  if (saved.input != nullptr) check_input_can_be_saved(x);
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
  if (quantizes_input) operands.input.use(call);
  if (quantizes_weight) operands.weight.use(call);

  product.a = quantizes_input
                  ? add_quantizing(call, operands.input, input, saved_input, quantizes_weight)
                  : x.quantized();
  product.b = quantizes_weight ? add_quantizing(call, operands.weight, w, saved_weight)
                               : weight.quantized();
  if (!product.out.empty()) call.add(std::move(product));
  call.submit();
}

void linear_backward(const Tensor& grad_y, Saved saved, Gradients gradients,
                     const LinearOptions& options, const Run& run) {
  Call call("linear_backward", grad_y.context(), run);
  const Matrix& g = grad_y.matrix();
  check_operand("grad_y", grad_y, 'N');
  LayerOperand gradient = LayerOperands(grad_y.context(), options,
                                        {{"saved_input", saved.input},
                                         {"saved_weight", saved.weight},
                                         {"grad_y", &grad_y},
                                         {"grad_y_transposed", options.grad_y_transposed}})
                              .gradient;
  call.use("grad_y", grad_y, Access::read);
  if (is_real(g.dtype)) gradient.use(call);
  gradient.scaler.recipe.suit_gradients();

  std::optional<Matmul> for_x;
  std::optional<Matmul> for_weight;
  std::optional<Matrix> grad_bias;
  if (gradients.x != nullptr) {
    for_x = input_gradient_matmul(call, g, saved, *gradients.x);
    for_x->accumulate = options.accumulate_grad_x;
  }
  if (gradients.weight != nullptr) {
    for_weight = weight_gradient_matmul(call, g, saved, *gradients.weight, options.accumulate);
  }
  if (for_x && for_weight && for_x->n() != for_weight->n()) {
    invalid("saved_input is ", for_weight->b.codes, " and saved_weight is ", for_x->b.codes,
            ", but both must have K rows");
  }
  if (gradients.bias != nullptr) {
    check_gradient_is_real(g, "grad_bias");
    grad_bias = use_gradient(call, "grad_bias", *gradients.bias, 1, g.cols,
                             "with a value for each of grad_y's columns");
  }

  Quantize quantizing{gradient.scaler, g};
  if (for_x && for_x->b.block == kColumnBlock) {
    check_gradient_is_real(g, "a saved_weight with column blocks");
    fold_weight_scales(call, g, gradient, *for_x);
  } else if (for_x && is_fp8(g.dtype)) {
    for_x->a = grad_y.quantized();
  } else if (for_x) {
    quantizing.outs[0] = for_x->a = gradient.take_scratch(call, g);
  }
  if (for_weight && options.grad_y_transposed != nullptr) {
    for_weight->a = use_transposed_gradient(call, *options.grad_y_transposed, g);
  } else if (for_weight) {
    check_gradient_is_real(g, "grad_weight without the option grad_y_transposed");
    for_weight->a = gradient.take_scratch(call, g.transposed());
    quantizing.outs[1] = for_weight->a.transposed();
  }
  if (quantizing.outs[0] || quantizing.outs[1]) call.add(quantizing);
  if (grad_bias) call.add(SumRows{g, *grad_bias, options.accumulate});
  if (for_x && !for_x->out.empty()) call.add(std::move(*for_x));
  if (for_weight && !for_weight->out.empty()) call.add(std::move(*for_weight));
  call.submit();
}

}  // namespace fp8rt::ops
