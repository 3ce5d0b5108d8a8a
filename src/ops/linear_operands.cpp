#include "ops/linear_operands.hpp"

#include "core/error.hpp"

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

  DType precise() const { return is_fnuz(first_) ? DType::e4m3fnuz : DType::e4m3fn; }
  DType wide() const { return is_fnuz(first_) ? DType::e5m2fnuz : DType::e5m2; }

 private:
  const char* first_name_ = nullptr;
  DType first_;
};

Block block_of(LayerRecipe recipe, int rows_of_a_block) {
  if (recipe == LayerRecipe::tensor) return {};
  return recipe == LayerRecipe::row ? Block{1, Block::kWhole}
                                    : Block{rows_of_a_block, Block::kLength};
}

}  // namespace

void LayerOperand::use(Call& call) const {
  if (given != nullptr) call.use(scaler_name, *given);
}

Quantized LayerOperand::take_room(Call& call, const Matrix& x) const {
  return call.scratch().take_quantized(format(), x.rows, x.cols, block);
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
      operand->scaler.recipe.format = needs_range ? family.wide() : family.precise();
    }
  }
}

}  // namespace fp8rt::ops
