#include "ops/checks.hpp"
#include "ops/linear_operands.hpp"

namespace fp8rt::ops {
namespace {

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

/// Its first operand is still to be made.
Matmul input_product(Call& call, const Matrix& grad_y, Saved saved, const Tensor& grad_x) {
  const Quantized& weight = use_saved(call, "saved_weight", saved.weight, "grad_x", grad_y,
                                      grad_y.cols, "with as many columns as grad_y");
  if (weight.block == Block{Block::kLength, 1}) {
    unsupported("saved_weight has 128x1 blocks, whose scale changes with every step along N; ",
                "a weight that exists only in FP8 needs tensor, row or 128x128 blocks");
  }
  return {.b = weight,
          .out = use_gradient(call, "grad_x", grad_x, grad_y.rows, weight.codes.rows,
                              "grad_y's rows by saved_weight's rows")};
}

Matmul weight_product(Call& call, const Matrix& grad_y, Saved saved, const Tensor& grad_weight,
                      bool accumulate) {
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
  product.a = gradient.take_room(call, folded);
  call.add(Quantize{{dynamic}, folded, {product.a}});

  product.b.block = {};
  product.b.scales = call.scratch().take_matrix(DType::float32, 1, 1);
  call.add(Fill{product.b.scales.address, 1, 1});
}

}  // namespace

void linear_backward(const Tensor& grad_y, Saved saved, Gradients gradients,
                     const LinearOptions& options, const Run& run) {
  Call call("linear_backward", grad_y.context(), run);
  const Matrix& g = grad_y.matrix();
  check_real("grad_y", g);
  const LayerOperand gradient =
      LayerOperands(grad_y.context(), options,
                    {{"saved_input", saved.input}, {"saved_weight", saved.weight}})
          .gradient;
  call.use("grad_y", grad_y, Access::read);
  gradient.use(call);

  std::optional<Matmul> for_x;
  std::optional<Matmul> for_weight;
  std::optional<Matrix> grad_bias;
  if (gradients.x != nullptr) for_x = input_product(call, g, saved, *gradients.x);
  if (gradients.weight != nullptr) {
    for_weight = weight_product(call, g, saved, *gradients.weight, options.accumulate);
  }
  if (for_x && for_weight && for_x->n() != for_weight->n()) {
    invalid("saved_input is ", for_weight->b.codes, " and saved_weight is ", for_x->b.codes,
            ", but both must have K rows");
  }
  if (gradients.bias != nullptr) {
    grad_bias = use_gradient(call, "grad_bias", *gradients.bias, 1, g.cols,
                             "with a value for each of grad_y's columns");
  }

  Quantize quantizing{gradient.scaler, g};
  if (for_x && for_x->b.block == kColumnBlock) {
    fold_weight_scales(call, g, gradient, *for_x);
  } else if (for_x) {
    quantizing.outs[0] = for_x->a = gradient.take_room(call, g);
  }
  if (for_weight) {
    for_weight->a = gradient.take_room(call, g.transposed());
    quantizing.outs[1] = for_weight->a.transposed();
  }
  if (quantizing.outs[0] || quantizing.outs[1]) call.add(quantizing);
  if (grad_bias) call.add(SumRows{g, *grad_bias, options.accumulate});
  if (for_x && !for_x->out.empty()) call.add(std::move(*for_x));
  if (for_weight && !for_weight->out.empty()) call.add(std::move(*for_weight));
  call.submit();
}

}  // namespace fp8rt::ops
