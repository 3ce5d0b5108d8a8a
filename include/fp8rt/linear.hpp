// The three products of a layer with input x[M, K] and weight[N, K]:
//
//     y = x @ weight^T + bias      grad_x = grad_y @ weight      grad_weight = grad_y^T @ x
//
// Each pass has many tensors, most of them optional, so they are given by name.
#pragma once

#include "scaler.hpp"

namespace fp8rt::inline v1 {

enum class Recipe : fp8rt_recipe {
  tensor = FP8RT_RECIPE_TENSOR,
  row = FP8RT_RECIPE_ROW,
  block = FP8RT_RECIPE_BLOCK,
  mx = FP8RT_RECIPE_MX,
};

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// One can serve every call of a layer. A scaler left out is a dynamic one.
struct LinearOptions {
  Recipe recipe = Recipe::tensor;
  ScalerRef input_scaler = {};
  ScalerRef weight_scaler = {};
  ScalerRef gradient_scaler = {};
  /// For the forward product alone.
  bool fast_accum = false;
  /// Adds to what grad_weight and grad_bias hold.
  bool accumulate = false;
  /// Adds to what grad_x holds, as layers that read one input need.
  bool accumulate_grad_x = false;
  /// As in MatmulOptions, and the same in both passes. The weight is then a stack [G, N, K].
  TensorIn ends = {};
  TensorIn counts = {};
  std::int64_t expected_rows = 0;
};

struct ForwardTensors {
  /// If either is already FP8, it is used as it is, and its saved tensor must be left out.
  TensorIn x = {};
  TensorIn weight = {};
  TensorIn bias = {};
  TensorOut y = {};
  TensorOut saved_input = {};   ///< Needed for grad_weight.
  TensorOut saved_weight = {};  ///< Needed for grad_x.
  TensorIn residual = {};       ///< Added to y. It has y's dtype, and may be y.
};

/// Each gradient is optional.
struct BackwardTensors {
  TensorIn grad_y = {};
  TensorIn saved_input = {};
  TensorIn saved_weight = {};
  TensorOut grad_x = {};
  TensorOut grad_weight = {};
  TensorOut grad_bias = {};
  TensorIn grad_y_transposed = {};  ///< In FP8. If grad_y is FP8, grad_weight needs it.
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline fp8rt_linear_options to_c(const LinearOptions& options, TensorIn grad_y_transposed = {},
                                 TensorIn residual = {}) noexcept {
  return {.struct_size = sizeof(fp8rt_linear_options),
          .recipe = to_c(options.recipe),
          .fast_accum = options.fast_accum,
          .accumulate = options.accumulate,
          .input_scaler = options.input_scaler.get(),
          .weight_scaler = options.weight_scaler.get(),
          .gradient_scaler = options.gradient_scaler.get(),
          .grad_y_transposed = grad_y_transposed.get(),
          .accumulate_grad_x = options.accumulate_grad_x,
          .reserved = 0,
          .ends = options.ends.get(),
          .counts = options.counts.get(),
          .expected_rows = options.expected_rows,
          .residual = residual.get()};
}

}  // namespace detail

/// Describes, for Tensor's constructor or lay_out, the FP8 x^T that forward saves.
[[nodiscard]] inline TensorDesc saved_input_desc(TensorIn x, TensorIn weight,
                                                 const LinearOptions& options = {}) {
  auto desc = detail::blank<fp8rt_tensor_desc>();
  detail::call(fp8rt_linear_describe_saved, x.get(), weight.get(), &desc, nullptr,
               detail::to_c(options));
  return detail::from_c(desc);
}

/// The same for weight^T.
[[nodiscard]] inline TensorDesc saved_weight_desc(TensorIn x, TensorIn weight,
                                                  const LinearOptions& options = {}) {
  auto desc = detail::blank<fp8rt_tensor_desc>();
  detail::call(fp8rt_linear_describe_saved, x.get(), weight.get(), nullptr, &desc,
               detail::to_c(options));
  return detail::from_c(desc);
}

inline void linear_forward(const ForwardTensors& tensors, const LinearOptions& options = {},
                           const Run& run = {}) {
  const auto& [x, weight, bias, y, saved_input, saved_weight, residual] = tensors;
  detail::call(fp8rt_linear_forward, x.get(), weight.get(), bias.get(), y.get(), saved_input.get(),
               saved_weight.get(), detail::to_c(options, {}, residual), detail::to_c(run));
}

inline void linear_backward(const BackwardTensors& tensors, const LinearOptions& options = {},
                            const Run& run = {}) {
  const auto& [grad_y, saved_input, saved_weight, grad_x, grad_weight, grad_bias, transposed] =
      tensors;
  detail::call(fp8rt_linear_backward, grad_y.get(), saved_input.get(), saved_weight.get(),
               grad_x.get(), grad_weight.get(), grad_bias.get(), detail::to_c(options, transposed),
               detail::to_c(run));
}

}  // namespace fp8rt::inline v1
