// The experts of an MoE layer: sort, gather, multiply, activate, multiply and combine.
#include <cmath>

#include "ops/grouped.hpp"

namespace fp8rt::ops {
namespace {

/// The inputs that both passes have, checked and declared.
struct Experts {
  Experts(Call& call, const ExpertsInputs& inputs, const ExpertsOptions& options);

  i64 hidden() const { return x.cols; }
  i64 inner() const { return down.codes.cols; }

  /// The activation of the first product's result, with nothing to write yet.
  Activate activation_of(const Matrix& projected) const {
    Activate step;
    step.kind = kind;
    step.clamp = clamp;
    step.x = projected.col_range(0, inner());
    step.packed = projected.cols != inner();
    if (step.packed) step.up = projected.col_range(inner(), inner());
    return step;
  }

  Matrix use_like_x(Call& call, const char* name, const Tensor& tensor, const Matrix& shape,
                    const char* reason, Access access) const {
    if (tensor.dtype() != x.dtype) {
      invalid(name, " is ", tensor.dtype(), ", but must have x's dtype, ", x.dtype);
    }
    check_size(name, tensor.matrix(), shape.rows, shape.cols, reason);
    call.use(name, tensor, access);
    return tensor.matrix();
  }

  Matrix use_saved(Call& call, const Tensor& saved, Access access) const {
    return use_like_x(call, "saved", saved, {.rows = groups.rows, .cols = up.codes.rows},
                      "with a row for each id and a column for each of up's rows", access);
  }

  Matrix x;
  Matrix ids;
  Matrix weights;
  Quantized up;
  Quantized down;
  std::optional<Matrix> up_bias;
  std::optional<Matrix> down_bias;
  Activation kind;
  float clamp;
  LayerOperands operands;
  Groups groups;
};

Experts::Experts(Call& call, const ExpertsInputs& inputs, const ExpertsOptions& options)
    : x(inputs.x.matrix()),
      ids(inputs.ids.matrix()),
      weights(inputs.weights.matrix()),
      up(inputs.up.quantized()),
      down(inputs.down.quantized()),
      kind(options.activation),
      clamp(options.clamp),
      operands(inputs.x.context(), {.recipe = options.recipe},
               {{"up", &inputs.up}, {"down", &inputs.down}}) {
  if (std::isnan(clamp) || clamp < 0) {
    invalid("clamp is ", clamp, ", but must be positive, or 0 for none");
  }
  check_real("x", x);
  if (!is_index(ids.dtype)) invalid("ids is ", ids.dtype, ", but must be int32 or int64");
  check_size("ids", ids, x.rows, ids.cols, "with a row for each of x's");
  check_real("weights", weights);
  check_size("weights", weights, ids.rows, ids.cols, "the shape of ids");
  check_real_or_fp8("up", inputs.up);
  check_real_or_fp8("down", inputs.down);
  check_not_mx(options.recipe);
  check_not_mx("up", up.block);
  check_not_mx("down", down.block);
  const i64 count = up.codes.matrices;
  const i64 wide = up.codes.rows;
  if (up.codes.cols != hidden() || down.codes.rows != hidden() || down.codes.matrices != count ||
      (wide != inner() && wide != 2 * inner())) {
    invalid("x is ", x, ", up is ", up.codes, " and down is ", down.codes,
            ", but for x [M, H], up must be [G, I, H] or [G, 2I, H], and down [G, H, I]");
  }
  check_product_sizes("x", x, "up", up.codes);
  groups = checked_groups(count, ids.elements(), options.expected_rows);
  check_shape(groups.padded_rows(), std::max(wide, hidden()));

  call.use("x", inputs.x, Access::read);
  call.use("ids", inputs.ids, Access::read);
  call.use("weights", inputs.weights, Access::read);
  call.use("up", inputs.up, Access::read, Form::stack);
  call.use("down", inputs.down, Access::read, Form::stack);
  if (options.up_bias != nullptr) {
    up_bias = use_row_for_each_group(call, "up_bias", *options.up_bias, count, wide, Access::read);
  }
  if (options.down_bias != nullptr) {
    down_bias = use_row_for_each_group(call, "down_bias", *options.down_bias, count, hidden(),
                                       Access::read);
  }
}

/// The backward pass. Each gradient is empty unless it is wanted.
class ExpertsBackward {
 public:
  ExpertsBackward(Call& call, const Experts& layer, const Tensor& grad_y, const Tensor& saved,
                  const ExpertsGradients& gradients, bool accumulate);

  void add_steps(GroupedPass& pass) const;

 private:
  /// Whether anything is wanted that needs the gradient of the first product's result.
  bool reaches_up() const { return x_ || up_ || up_bias_; }
  static bool has_row_scales(const Quantized& stack) { return stack.block == kRowBlock; }

  void add_down(GroupedPass& pass, const Routing& routing, const Destination& grad_projected) const;
  void add_up(GroupedPass& pass, const Routing& routing, const Destination& grad_projected) const;

  const Experts& layer_;
  Matrix grad_y_;
  Matrix projected_;
  bool accumulate_;
  std::optional<Matrix> x_;
  std::optional<Matrix> weights_;
  std::optional<Matrix> up_;
  std::optional<Matrix> down_;
  std::optional<Matrix> up_bias_;
  std::optional<Matrix> down_bias_;
};

ExpertsBackward::ExpertsBackward(Call& call, const Experts& layer, const Tensor& grad_y,
                                 const Tensor& saved, const ExpertsGradients& gradients,
                                 bool accumulate)
    : layer_(layer),
      grad_y_(layer.use_like_x(call, "grad_y", grad_y, layer.x, "the shape of x", Access::read)),
      projected_(layer.use_saved(call, saved, Access::read)),
      accumulate_(accumulate) {
  const auto use = [&](const char* name, const Tensor* gradient,
                       const Matrix& shape) -> std::optional<Matrix> {
    if (gradient == nullptr) return std::nullopt;
    check_real(name, gradient->matrix());
    check_shape_is(name, gradient->matrix(), shape, "the shape of what it is the gradient of");
    call.use(name, *gradient, Access::write, Form::stack);
    return gradient->matrix();
  };
  if (gradients.x != nullptr) {
    x_ = layer.use_like_x(call, "gradients->x", *gradients.x, layer.x, "the shape of x",
                          Access::write);
  }
  const i64 count = layer.groups.count;
  weights_ = use("gradients->weights", gradients.weights, layer.weights);
  up_ = use("gradients->up", gradients.up, layer.up.codes);
  down_ = use("gradients->down", gradients.down, layer.down.codes);
  up_bias_ = use("gradients->up_bias", gradients.up_bias, {.rows = count, .cols = projected_.cols});
  down_bias_ =
      use("gradients->down_bias", gradients.down_bias, {.rows = count, .cols = layer.hidden()});
  if (x_) check_passes_gradients("up's transpose", layer.up.block.transposed());
  if (reaches_up() || weights_ || down_) {
    check_passes_gradients("down's transpose", layer.down.block.transposed());
  }
}

void ExpertsBackward::add_steps(GroupedPass& pass) const {
  const LayerOperand& gradient = layer_.operands.gradient;
  const Routing routing = pass.route(layer_.ids);
  if (down_bias_) {
    pass.add(SumGroups{grad_y_, pass.groups(), *down_bias_, accumulate_, routing, layer_.weights});
  }
  if (!reaches_up() && !weights_ && !down_) return;

  Destination grad_projected{.scaler = gradient.scaler};
  const bool folds = x_ && has_row_scales(layer_.up);
  if (folds || up_bias_) grad_projected.values = pass.take_rows(grad_y_.dtype, projected_.cols);
  if (x_ && !folds) grad_projected.outs[0] = pass.take_rows(gradient, projected_.cols);
  if (up_) grad_projected.outs[1] = pass.take_padded(gradient, projected_.cols);
  const u64 shared = pass.mark();
  add_down(pass, routing, grad_projected);
  pass.rewind(shared);
  add_up(pass, routing, grad_projected);
}

/// The routing weights join after the product with `down`, so that one quantizing of grad_y serves
/// their gradient too, and forward need not keep the experts' outputs.
void ExpertsBackward::add_down(GroupedPass& pass, const Routing& routing,
                               const Destination& grad_projected) const {
  const auto& [input, weight, gradient] = layer_.operands;
  Matmul product{.b = pass.quantize_transposed_stack(weight, layer_.down),
                 .out = pass.take_rows(grad_y_.dtype, layer_.inner())};
  QuantizeGroups gathering{gradient.scaler, grad_y_, pass.groups(), routing};
  if (has_row_scales(layer_.down)) {
    product.a = pass.fold_weight_scales(gradient, grad_y_, routing, product.b);
  } else {
    gathering.outs[0] = product.a = pass.take_rows(gradient, layer_.hidden());
  }
  if (down_) gathering.outs[1] = pass.take_padded(gradient, layer_.hidden());
  if (gathering.outs[0] || gathering.outs[1]) pass.add(gathering);
  pass.multiply_rows(product);

  ActivateGroups step{layer_.activation_of(projected_), pass.groups(), routing, layer_.weights,
                      weights_};
  step.activate.grad_y = product.out;
  step.activate.results[Activate::kGradX] = grad_projected;
  Destination& activated = step.activate.results[Activate::kY];
  activated.scaler = input.scaler;
  if (down_) activated.outs[1] = pass.take_padded(input, layer_.inner());
  if (weights_ && layer_.down_bias) step.bias_term = {grad_y_, *layer_.down_bias};
  pass.add(step);
  if (down_) pass.multiply_padded(*gathering.outs[1], *activated.outs[1], *down_, accumulate_);
}

void ExpertsBackward::add_up(GroupedPass& pass, const Routing& routing,
                             const Destination& grad_projected) const {
  const auto& [input, weight, gradient] = layer_.operands;
  if (up_bias_) pass.add(SumGroups{*grad_projected.values, pass.groups(), *up_bias_, accumulate_});
  const u64 shared = pass.mark();
  if (x_) {
    Matmul product{.b = pass.quantize_transposed_stack(weight, layer_.up),
                   .out = pass.take_rows(grad_y_.dtype, layer_.hidden())};
    product.a = has_row_scales(layer_.up)
                    ? pass.fold_weight_scales(gradient, *grad_projected.values, {}, product.b)
                    : *grad_projected.outs[0];
    pass.multiply_rows(product);
    pass.add(Combine{product.out, routing, {}, *x_});
  }
  pass.rewind(shared);
  if (up_) {
    const Quantized gathered = pass.take_padded(input, layer_.hidden());
    pass.add(
        QuantizeGroups{input.scaler, layer_.x, pass.groups(), routing, {std::nullopt, gathered}});
    pass.multiply_padded(*grad_projected.outs[1], gathered, *up_, accumulate_);
  }
}

}  // namespace

void experts_forward(const ExpertsInputs& inputs, const Tensor& y, const Tensor* saved,
                     const ExpertsOptions& options, const Run& run) {
  Call call("experts_forward", inputs.x.context(), run);
  const Experts layer(call, inputs, options);
  check_operand("up", inputs.up, 'H');
  check_operand("down", inputs.down, 'I');
  const Matrix& x = layer.x;
  const Matrix out = layer.use_like_x(call, "y", y, x, "the shape of x", Access::write);
  std::optional<Matrix> kept;
  if (saved != nullptr) kept = layer.use_saved(call, *saved, Access::write);

  GroupedPass::add_to(call, layer.groups, [&](GroupedPass& pass) {
    const auto& [input, weight, gradient] = layer.operands;
    const Routing routing = pass.route(layer.ids);
    const Quantized activated = pass.take_rows(input, layer.inner());
    const u64 shared = pass.mark();

    const Quantized gathered = pass.take_rows(input, layer.hidden());
    pass.add(QuantizeGroups{input.scaler, x, pass.groups(), routing, {gathered}});
    const Matrix projected = kept ? *kept : pass.take_rows(x.dtype, layer.up.codes.rows);
    pass.multiply_rows({.a = gathered,
                        .b = pass.quantize_stack(weight, layer.up),
                        .out = projected,
                        .bias = layer.up_bias,
                        .fast_accum = options.fast_accum});
    ActivateGroups step{layer.activation_of(projected), pass.groups(), routing};
    step.activate.results[Activate::kY] = {.scaler = input.scaler, .outs = {activated}};
    pass.add(step);

    pass.rewind(shared);
    const Matrix outputs = pass.take_rows(x.dtype, layer.hidden());
    pass.multiply_rows({.a = activated,
                        .b = pass.quantize_stack(weight, layer.down),
                        .out = outputs,
                        .bias = layer.down_bias,
                        .fast_accum = options.fast_accum});
    pass.add(Combine{outputs, routing, layer.weights, out});
  });
  call.submit();
}

void experts_backward(const Tensor& grad_y, const ExpertsInputs& inputs, const Tensor& saved,
                      const ExpertsGradients& gradients, const ExpertsOptions& options,
                      const Run& run) {
  Call call("experts_backward", inputs.x.context(), run);
  const Experts layer(call, inputs, options);
  const ExpertsBackward backward(call, layer, grad_y, saved, gradients, options.accumulate);
  GroupedPass::add_to(call, layer.groups, [&](GroupedPass& pass) { backward.add_steps(pass); });
  call.submit();
}

}  // namespace fp8rt::ops
