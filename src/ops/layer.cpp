#include "ops/layer.hpp"

namespace fp8rt::ops {
namespace {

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
  if (recipe == LayerRecipe::mx) return kMxBlock;
  return recipe == LayerRecipe::row ? kRowBlock : Block{rows_of_a_block, Block::kLength};
}

}  // namespace

void LayerOperand::check_describes(const char* name, const Quantized& saved) const {
  if (saved.codes.dtype != format() || saved.block != block) {
    invalid(name, " is ", saved.codes.dtype, " with ", saved.block, " blocks, but must be ",
            format(), " with ", block, " blocks, as fp8rt_linear_describe_saved says");
  }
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
    check_margin_suits(operand->scaler_name, operand->scaler.recipe, operand->block);
  }
  for (LayerOperand* operand : {&input, &weight, &gradient}) {
    // Under one scale, gradients need e5m2's range. Blocks give e4m3 enough of it.
    const bool needs_range = operand == &gradient && options.recipe == LayerRecipe::tensor;
    if (operand->given == nullptr) {
      operand->scaler.recipe.format = needs_range ? family.e5m2() : family.e4m3();
    }
  }
}

void check_real_or_fp8(const char* name, const Tensor& operand) {
  if (!is_real(operand.dtype()) && !is_fp8(operand.dtype())) {
    invalid(name, " is ", operand.dtype(), ", but must be float32, float16, bfloat16 or FP8");
  }
}

void check_operand(const char* name, const Tensor& operand, char sum) {
  check_real_or_fp8(name, operand);
  if (is_fp8(operand.dtype()) && operand.quantized().block.across == 1) {
    unsupported(name, " has ", operand.quantized().block,
                " blocks, whose scale changes with every step along ", sum,
                "; quantize it with tensor, row, 1x32, 1x128 or 128x128 blocks");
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

LayerOperand use_gradient_operand(Call& call, const Tensor& grad_y, Saved saved,
                                  const LinearOptions& options) {
  check_operand("grad_y", grad_y, 'N');
  LayerOperand gradient = LayerOperands(grad_y.context(), options,
                                        {{"saved_input", saved.input},
                                         {"saved_weight", saved.weight},
                                         {"grad_y", &grad_y},
                                         {"grad_y_transposed", options.grad_y_transposed}})
                              .gradient;
  call.use("grad_y", grad_y, Access::read);
  if (is_real(grad_y.dtype())) gradient.use(call);
  gradient.scaler.recipe.suit_gradients();
  return gradient;
}

const Tensor& needed_by(const char* gradient, const char* name, const Tensor* saved) {
  if (saved == nullptr) invalid(gradient, " is set, but ", name, ", which it needs, is NULL");
  return *saved;
}

void check_passes_gradients(const char* name, Block block) {
  if (block.across == 1 && block != kColumnBlock && !block.is_mx()) {
    unsupported(name, " has ", block, " blocks, whose scale changes with every step along N; ",
                "a weight that exists only in FP8 needs tensor, row, 1x32 or 128x128 blocks");
  }
}

void check_gradient_is_real(const Matrix& grad_y, const char* needed_by) {
  if (is_real(grad_y.dtype)) return;
  invalid("grad_y is ", grad_y.dtype, ", but ", needed_by, " needs its real values");
}

}  // namespace fp8rt::ops
