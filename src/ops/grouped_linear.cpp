// A linear layer whose rows are grouped, and whose weight is a stack.
#include "ops/grouped.hpp"

namespace fp8rt::ops {
namespace {

void check_one_for_each_group(const char* name, const Matrix& stack, const Groups& groups) {
  if (stack.matrices == groups.count) return;
  invalid(name, " is ", stack, ", but must be a stack with a matrix for each of ends' ",
          groups.count, " groups");
}

Matrix use_real_output(Call& call, const char* name, const Tensor& out, const Matrix& shape,
                       const char* reason) {
  check_real(name, out.matrix());
  check_shape_is(name, out.matrix(), shape, reason);
  call.use(name, out, Access::write, Form::stack);
  return out.matrix();
}

/// Its first operand is still to be made.
Matmul grouped_input_gradient(Call& call, const Matrix& grad_y, Saved saved, const Tensor& grad_x,
                              const Groups& groups) {
  const Quantized& weight = needed_by("grad_x", "saved_weight", saved.weight).quantized();
  check_fp8("saved_weight", weight.codes);
  check_one_for_each_group("saved_weight", weight.codes, groups);
  check_size("saved_weight", weight.codes, weight.codes.rows, grad_y.cols,
             "with as many columns as grad_y");
  check_product_sizes("grad_y", grad_y, "saved_weight", weight.codes);
  check_not_mx("saved_weight", weight.block);
  check_passes_gradients("saved_weight", weight.block);
  call.use("saved_weight", *saved.weight, Access::read, Form::stack);
  return {.b = weight,
          .out = use_real_output(call, "grad_x", grad_x,
                                 {.rows = grad_y.rows, .cols = weight.codes.rows},
                                 "grad_y's rows by saved_weight's rows")};
}

}  // namespace

Quantized saved_input_of(const Tensor& x, const Tensor& weight, const LinearOptions& options,
                         const Grouping& grouping) {
  check_not_mx(options.recipe);
  const LayerOperand input = checked_operands(x, weight, options).input;
  const Groups groups = groups_of(grouping, x.matrix().rows);
  check_one_for_each_group("weight", weight.matrix(), groups);
  return padded_transpose(input.format(), input.block, x.matrix().cols, groups);
}

void grouped_linear_forward(const Tensor& x, const Tensor& weight, const Tensor* bias,
                            const Tensor& y, Saved saved, const LinearOptions& options,
                            const Grouping& grouping, const Run& run) {
  Call call("linear_forward", x.context(), run);
  if (options.residual != nullptr) unsupported("residual is set, but a grouped layer takes none");
  check_not_mx(options.recipe);
  check_not_mx("weight", weight.quantized().block);
  LayerOperands operands = checked_operands(x, weight, options);
  const Matrix& input = x.matrix();
  const Matrix& w = weight.matrix();
  const Groups groups = use_groups(call, grouping, input.rows);
  check_one_for_each_group("weight", w, groups);
  check_grouped_block("x", x.quantized().block);
  call.use("x", x, Access::read);
  call.use("weight", weight, Access::read, Form::stack);

  Matmul product{.a = x.quantized(), .fast_accum = options.fast_accum};
  if (bias != nullptr) {
    product.bias = use_row_for_each_group(call, "bias", *bias, groups.count, w.rows, Access::read);
  }
  product.out = use_real_output(call, "y", y, {.rows = input.rows, .cols = w.rows},
                                "x's rows by the weight's rows");
  std::optional<Quantized> saved_input;
  std::optional<Quantized> saved_weight;
  if (saved.input != nullptr) {
    check_input_can_be_saved(x);
    operands.input.check_describes("saved_input", saved.input->quantized());
    saved_input =
        use_padded_transpose(call, "saved_input", *saved.input, input.cols, groups, Access::write);
  }
  if (saved.weight != nullptr) {
    check_weight_can_be_saved(weight);
    operands.weight.check_describes("saved_weight", saved.weight->quantized());
    check_shape_is("saved_weight", saved.weight->matrix(), w.transposed(), "the transposed shape");
    call.use("saved_weight", *saved.weight, Access::write, Form::stack);
    saved_weight = saved.weight->quantized().transposed();
  }
  if (is_real(input.dtype)) operands.input.use(call);
  if (is_real(w.dtype)) operands.weight.use(call);

  GroupedPass::add_to(call, groups, [&](GroupedPass& pass) {
    if (is_real(input.dtype)) {
      product.a = pass.take_rows(operands.input, input.cols);
      pass.add(QuantizeGroups{operands.input.scaler, input, groups, {}, {product.a, saved_input}});
    }
    product.b = pass.quantize_stack(operands.weight, weight.quantized(), saved_weight);
    pass.multiply_rows(product, true);
  });
  call.submit();
}

void grouped_linear_backward(const Tensor& grad_y, Saved saved, Gradients gradients,
                             const LinearOptions& options, const Grouping& grouping,
                             const Run& run) {
  Call call("linear_backward", grad_y.context(), run);
  check_not_mx(options.recipe);
  const Matrix& g = grad_y.matrix();
  const LayerOperand gradient = use_gradient_operand(call, grad_y, saved, options);
  check_grouped_block("grad_y", grad_y.quantized().block);
  const Groups groups = use_groups(call, grouping, g.rows);

  std::optional<Matmul> for_x;
  if (gradients.x != nullptr) {
    for_x = grouped_input_gradient(call, g, saved, *gradients.x, groups);
    for_x->accumulate = options.accumulate_grad_x;
  }
  const bool folds = for_x && for_x->b.block == kColumnBlock;
  if (folds) check_gradient_is_real(g, "a saved_weight with column blocks");

  std::optional<Quantized> input;
  std::optional<Quantized> given_transpose;
  Matrix grad_weight;
  if (gradients.weight != nullptr) {
    const Tensor& saved_input = needed_by("grad_weight", "saved_input", saved.input);
    const i64 k = for_x ? for_x->n() : saved_input.matrix().rows;
    input = use_padded_transpose(call, "saved_input", saved_input, k, groups, Access::read);
    check_product_sizes("grad_y", g, "saved_input", saved_input.matrix());
    grad_weight = use_real_output(call, "grad_weight", *gradients.weight,
                                  {.rows = g.cols, .cols = k, .matrices = groups.count},
                                  "grad_y's columns by saved_input's rows for each group");
    if (options.grad_y_transposed != nullptr) {
      given_transpose = use_padded_transpose(call, "grad_y_transposed", *options.grad_y_transposed,
                                             g.cols, groups, Access::read);
    } else {
      check_gradient_is_real(g, "grad_weight without the option grad_y_transposed");
    }
  }
  std::optional<Matrix> grad_bias;
  if (gradients.bias != nullptr) {
    check_gradient_is_real(g, "grad_bias");
    grad_bias = use_row_for_each_group(call, "grad_bias", *gradients.bias, groups.count, g.cols,
                                       Access::write);
  }

  GroupedPass::add_to(call, groups, [&](GroupedPass& pass) {
    std::optional<Matmul> product = for_x;
    QuantizeGroups quantizing{gradient.scaler, g, groups};
    if (folds) {
      product->a = pass.fold_weight_scales(gradient, g, {}, product->b);
    } else if (product && is_fp8(g.dtype)) {
      product->a = grad_y.quantized();
    } else if (product) {
      quantizing.outs[0] = product->a = pass.take_rows(gradient, g.cols);
    }
    if (input && !given_transpose) quantizing.outs[1] = pass.take_padded(gradient, g.cols);
    if (quantizing.outs[0] || quantizing.outs[1]) pass.add(quantizing);
    if (grad_bias) pass.add(SumGroups{g, groups, *grad_bias, options.accumulate});
    if (product) pass.multiply_rows(*product, !product->accumulate);
    if (input) {
      pass.multiply_padded(given_transpose ? *given_transpose : *quantizing.outs[1], *input,
                           grad_weight, options.accumulate);
    }
  });
  call.submit();
}

}  // namespace fp8rt::ops
