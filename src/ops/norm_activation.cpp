// Norms and activations, whose results may be real, FP8 or both.
#include <cmath>

#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

/// The names that errors give to an output and to its members.
struct OutputNames {
  const char* output;
  const char* values;
  const char* scaler;
  const char* quantized;
  const char* transposed;
};

constexpr OutputNames kY{"y", "y->values", "y->scaler", "y->quantized", "y->transposed"};
constexpr OutputNames kGradX{"grad_x", "grad_x->values", "grad_x->scaler", "grad_x->quantized",
                             "grad_x->transposed"};
constexpr OutputNames kGradUp{"grad_up", "grad_up->values", "grad_up->scaler", "grad_up->quantized",
                              "grad_up->transposed"};

/// The dtype and size that a call's real matrices share.
struct Shape {
  Matrix like;
  const char* reason = "the shape of x";
};

Matrix use_x(Call& call, const Tensor& x) {
  check_real("x", x.matrix());
  call.use("x", x, Access::read);
  return x.matrix();
}

std::optional<Matrix> use_like(Call& call, const char* name, const Tensor* tensor,
                               const Shape& shape, Access access) {
  if (tensor == nullptr) return std::nullopt;
  if (tensor->dtype() != shape.like.dtype) {
    invalid(name, " is ", tensor->dtype(), ", but must have x's dtype, ", shape.like.dtype);
  }
  check_size(name, tensor->matrix(), shape.like.rows, shape.like.cols, shape.reason);
  call.use(name, *tensor, access);
  return tensor->matrix();
}

std::optional<Matrix> use_vector(Call& call, const char* name, const Tensor* tensor,
                                 const Matrix& x, Access access) {
  if (tensor == nullptr) return std::nullopt;
  check_real(name, tensor->matrix());
  check_size(name, tensor->matrix(), 1, x.cols, "with a value for each of x's columns");
  call.use(name, *tensor, access);
  return tensor->matrix();
}

Destination use_result(Call& call, const OutputNames& names, const Output& output,
                       const Shape& shape) {
  Destination result{.values = use_like(call, names.values, output.values, shape, Access::write)};
  if (output.quantized == nullptr && output.transposed == nullptr) {
    if (!result.values)
      invalid(names.output, " has no tensor; set values, quantized or transposed");
    if (output.scaler != nullptr) {
      invalid(names.scaler, " is set, but neither quantized nor transposed is");
    }
    return result;
  }
  if (output.scaler == nullptr) invalid(names.scaler, " is NULL, but FP8 needs one for its scales");
  result.scaler = call.use(names.scaler, *output.scaler);
  if (output.quantized != nullptr) {
    result.outs[0] = use_output(call, *output.scaler, names.quantized, *output.quantized,
                                shape.like, shape.reason);
  }
  if (output.transposed != nullptr) {
    const Quantized out = use_output(call, *output.scaler, names.transposed, *output.transposed,
                                     shape.like.transposed(), "the result's shape transposed");
    if (result.outs[0]) {
      check_same_block(names.quantized, result.outs[0]->block, names.transposed, out.block);
    }
    result.outs[1] = out.transposed();
  }
  return result;
}

Destination use_gradient_result(Call& call, const OutputNames& names, const Output& output,
                                const Shape& shape) {
  Destination result = use_result(call, names, output, shape);
  result.scaler.recipe.suit_gradients();
  return result;
}

Norm use_norm(Call& call, const Tensor& x, const NormOptions& options) {
  constexpr float kUsualEpsilon = 1e-5F;
  if (!std::isfinite(options.epsilon) || options.epsilon < 0) {
    invalid("epsilon is ", options.epsilon, ", but must be positive and finite, or 0 for 1e-5");
  }
  if (options.zero_centered && options.weight == nullptr) {
    invalid("zero_centered is set, but there is no weight to add 1 to");
  }
  const Matrix input = use_x(call, x);
  return {.x = input,
          .weight = use_vector(call, "weight", options.weight, input, Access::read),
          .bias = use_vector(call, "bias", options.bias, input, Access::read),
          .epsilon = options.epsilon != 0 ? options.epsilon : kUsualEpsilon,
          .centers = options.centers,
          .zero_centered = options.zero_centered};
}

Activate use_activation(Call& call, const Tensor& x, const Tensor* up,
                        const ActivationOptions& options) {
  if (std::isnan(options.clamp) || options.clamp < 0) {
    invalid("clamp is ", options.clamp, ", but must be positive, or 0 for none");
  }
  Activate step;
  step.kind = options.kind;
  step.clamp = options.clamp;
  step.x = use_x(call, x);
  if (!options.packed) {
    step.up = use_like(call, "up", up, {step.x}, Access::read);
    return step;
  }
  if (up != nullptr) invalid("up is set, but packed says that x holds it");
  if (step.x.cols % 2 != 0) {
    invalid("x is ", step.x, ", but packed needs as many columns for up as for the gate");
  }
  const i64 half = step.x.cols / 2;
  step.up = step.x.col_range(half, half);
  step.x = step.x.col_range(0, half);
  step.packed = true;
  return step;
}

Shape shape_of_y(const Activate& step) {
  return step.packed ? Shape{step.x, "the shape of half of x"} : Shape{step.x};
}

}  // namespace

void norm_forward(const Tensor& x, const Tensor* residual, const Tensor* sum, const Output& y,
                  const NormOptions& options, const Run& run) {
  Call call("norm_forward", x.context(), run);
  if (sum != nullptr && residual == nullptr) invalid("sum is set, but residual is NULL");
  const Shape shape{x.matrix()};
  call.add(NormForward{.norm = use_norm(call, x, options),
                       .residual = use_like(call, "residual", residual, shape, Access::read),
                       .sum = use_like(call, "sum", sum, shape, Access::write),
                       .y = use_result(call, kY, y, shape)});
  call.submit();
}

void norm_backward(const Tensor& grad_y, const Tensor& x, const Tensor* grad_sum,
                   const NormGradients& gradients, const NormOptions& options, const Run& run) {
  Call call("norm_backward", x.context(), run);
  const Shape shape{x.matrix()};
  call.add(NormBackward{
      .norm = use_norm(call, x, options),
      .grad_y = *use_like(call, "grad_y", &grad_y, shape, Access::read),
      .grad_sum = use_like(call, "grad_sum", grad_sum, shape, Access::read),
      .grad_x = use_gradient_result(call, kGradX, gradients.x, shape),
      .sums = {use_vector(call, "grad_weight", gradients.weight, shape.like, Access::write),
               use_vector(call, "grad_bias", gradients.bias, shape.like, Access::write)},
      .accumulate = options.accumulate});
  call.submit();
}

void activation_forward(const Tensor& x, const Tensor* up, const Output& y,
                        const ActivationOptions& options, const Run& run) {
  Call call("activation_forward", x.context(), run);
  Activate step = use_activation(call, x, up, options);
  step.results[Activate::kY] = use_result(call, kY, y, shape_of_y(step));
  call.add(step);
  call.submit();
}

void activation_backward(const Tensor& grad_y, const Tensor& x, const Tensor* up,
                         const ActivationOutputs& outputs, const ActivationOptions& options,
                         const Run& run) {
  Call call("activation_backward", x.context(), run);
  Activate step = use_activation(call, x, up, options);
  if (outputs.grad_up.has_value() != (up != nullptr)) {
    invalid(up != nullptr ? "up is set and grad_up is NULL" : "grad_up is set and up is NULL",
            ", but they go together");
  }
  const Shape shape = shape_of_y(step);
  step.grad_y = use_like(call, "grad_y", &grad_y, shape, Access::read);
  step.results[Activate::kGradX] = use_gradient_result(call, kGradX, outputs.grad_x, {x.matrix()});
  if (outputs.grad_up) {
    step.results[Activate::kGradUp] = use_gradient_result(call, kGradUp, *outputs.grad_up, shape);
  }
  if (outputs.y) step.results[Activate::kY] = use_result(call, kY, *outputs.y, shape);
  call.add(step);
  call.submit();
}

}  // namespace fp8rt::ops
