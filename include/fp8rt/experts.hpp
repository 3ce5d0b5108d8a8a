// The whole of a mixture-of-experts (MoE) layer but its router. Token m goes to the experts ids[m,
// :]:
//
//     y[m] = sum over j of weights[m, j] * down[e] @ activation(up[e] @ x[m]),  with e = ids[m, j]
#pragma once

#include "activation.hpp"
#include "linear.hpp"

namespace fp8rt::inline v1 {

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// What both passes read. Either stack is real, or already FP8.
struct ExpertsInputs {
  TensorIn x = {};        ///< M x H.
  TensorIn ids = {};      ///< M x k, of int32 or int64. One outside [0, G) adds nothing.
  TensorIn weights = {};  ///< M x k.
  TensorIn up = {};       ///< [G, I, H], or [G, 2I, H] with the gate's rows first.
  TensorIn down = {};     ///< [G, H, I].
};

/// One serves forward and backward.
struct ExpertsOptions {
  Recipe recipe = Recipe::tensor;
  Activation activation = Activation::silu;
  /// As in ActivationOptions.
  float clamp = 0;
  /// A row for each expert.
  TensorIn up_bias = {};
  TensorIn down_bias = {};
  /// For forward alone.
  bool fast_accum = false;
  /// Adds to what the gradients of the stacks and of the biases hold.
  bool accumulate = false;
  /// How many ids are expected to be in range. Default: all.
  std::int64_t expected_rows = 0;
};

/// Each is optional, and shaped like its namesake.
struct ExpertsGradients {
  TensorOut x = {};
  TensorOut weights = {};
  TensorOut up = {};
  TensorOut down = {};
  TensorOut up_bias = {};
  TensorOut down_bias = {};
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline fp8rt_experts_options to_c(const ExpertsOptions& options) noexcept {
  return {.struct_size = sizeof(fp8rt_experts_options),
          .recipe = to_c(options.recipe),
          .activation = to_c(options.activation),
          .clamp = options.clamp,
          .fast_accum = options.fast_accum,
          .accumulate = options.accumulate,
          .expected_rows = options.expected_rows,
          .up_bias = options.up_bias.get(),
          .down_bias = options.down_bias.get()};
}

inline fp8rt_experts_gradients to_c(const ExpertsGradients& gradients) noexcept {
  return {.struct_size = sizeof(fp8rt_experts_gradients),
          .reserved = 0,
          .x = gradients.x.get(),
          .weights = gradients.weights.get(),
          .up = gradients.up.get(),
          .down = gradients.down.get(),
          .up_bias = gradients.up_bias.get(),
          .down_bias = gradients.down_bias.get()};
}

}  // namespace detail

/// y and `saved` have x's dtype. `saved` is [M * k, up's rows], or {} if there will be no backward.
inline void experts_forward(const ExpertsInputs& inputs, TensorOut y, TensorOut saved = {},
                            const ExpertsOptions& options = {}, const Run& run = {}) {
  const auto& [x, ids, weights, up, down] = inputs;
  detail::call(fp8rt_experts_forward, x.get(), ids.get(), weights.get(), up.get(), down.get(),
               y.get(), saved.get(), detail::to_c(options), detail::to_c(run));
}

inline void experts_backward(TensorIn grad_y, const ExpertsInputs& inputs, TensorIn saved,
                             const ExpertsGradients& gradients, const ExpertsOptions& options = {},
                             const Run& run = {}) {
  const auto& [x, ids, weights, up, down] = inputs;
  detail::call(fp8rt_experts_backward, grad_y.get(), x.get(), ids.get(), weights.get(), up.get(),
               down.get(), saved.get(), detail::to_c(gradients), detail::to_c(options),
               detail::to_c(run));
}

}  // namespace fp8rt::inline v1
