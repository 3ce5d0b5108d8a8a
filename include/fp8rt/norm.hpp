// RMSNorm and LayerNorm of each row of x[M, N], fused with a residual and with quantizing.
#pragma once

#include "output.hpp"

namespace fp8rt::inline v1 {

enum class Norm : fp8rt_norm {
  rms = FP8RT_NORM_RMS,
  layer = FP8RT_NORM_LAYER,
};

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// One serves forward and backward.
struct NormOptions {
  Norm norm = Norm::rms;
  /// Each is 1 x N.
  TensorIn weight = {};
  TensorIn bias = {};
  float epsilon = 1e-5F;
  /// Multiplies by 1 + weight, as Gemma does.
  bool zero_centered = false;
  /// Adds to what grad_weight and grad_bias hold.
  bool accumulate = false;
};

struct NormForwardTensors {
  TensorIn x = {};
  TensorIn residual = {};  ///< Added to x first.
  TensorOut sum = {};      ///< Gets x + residual.
  Output y = {};
};

struct NormBackwardTensors {
  TensorIn grad_y = {};
  TensorIn x = {};         ///< What was normalized: forward's sum, if it had a residual.
  TensorIn grad_sum = {};  ///< What reaches x by the residual path, which is added to grad_x.
  Output grad_x = {};
  TensorOut grad_weight = {};
  TensorOut grad_bias = {};
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

/// C would take 0 for its default.
inline float nonzero_epsilon(float epsilon) {
  if (epsilon == 0) throw Error(Status::invalid, "epsilon is 0, but must be positive");
  return epsilon;
}

inline fp8rt_norm_options to_c(const NormOptions& options) {
  return {.struct_size = sizeof(fp8rt_norm_options),
          .norm = to_c(options.norm),
          .epsilon = nonzero_epsilon(options.epsilon),
          .zero_centered = options.zero_centered,
          .accumulate = options.accumulate,
          .reserved = 0,
          .weight = options.weight.get(),
          .bias = options.bias.get()};
}

}  // namespace detail

/// y = norm(x + residual) * weight + bias.
inline void norm_forward(const NormForwardTensors& tensors, const NormOptions& options = {},
                         const Run& run = {}) {
  const auto& [x, residual, sum, y] = tensors;
  detail::call(fp8rt_norm_forward, x.get(), residual.get(), sum.get(), detail::to_c(y),
               detail::to_c(options), detail::to_c(run));
}

inline void norm_backward(const NormBackwardTensors& tensors, const NormOptions& options = {},
                          const Run& run = {}) {
  const auto& [grad_y, x, grad_sum, grad_x, grad_weight, grad_bias] = tensors;
  detail::call(fp8rt_norm_backward, grad_y.get(), x.get(), grad_sum.get(), detail::to_c(grad_x),
               grad_weight.get(), grad_bias.get(), detail::to_c(options), detail::to_c(run));
}

}  // namespace fp8rt::inline v1
