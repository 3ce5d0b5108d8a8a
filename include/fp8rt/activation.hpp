// Activations, plain or gated as in SwiGLU, fused with quantizing.
#pragma once

#include "output.hpp"

namespace fp8rt::inline v1 {

enum class Activation : fp8rt_activation {
  silu = FP8RT_ACTIVATION_SILU,
  gelu = FP8RT_ACTIVATION_GELU,
  gelu_tanh = FP8RT_ACTIVATION_GELU_TANH,
  relu = FP8RT_ACTIVATION_RELU,
  relu_squared = FP8RT_ACTIVATION_RELU_SQUARED,
};

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// One serves forward and backward.
struct ActivationOptions {
  Activation activation = Activation::silu;
  /// If positive, x is first limited to at most this, and `up` to within plus or minus this.
  float clamp = 0;
  /// x and grad_x are [M, 2N], with the gate's columns and then up's.
  bool packed = false;
};

struct ActivationForwardTensors {
  TensorIn x = {};
  TensorIn up = {};
  Output y = {};
};

struct ActivationBackwardTensors {
  TensorIn grad_y = {};
  TensorIn x = {};
  TensorIn up = {};
  Output grad_x = {};
  Output grad_up = {};  ///< Given exactly if `up` is.
  Output y = {};        ///< If given, gets forward's result again, from the same read.
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline fp8rt_activation_options to_c(const ActivationOptions& options) noexcept {
  return {.struct_size = sizeof(fp8rt_activation_options),
          .activation = to_c(options.activation),
          .clamp = options.clamp,
          .packed = options.packed};
}

}  // namespace detail

/// y = activation(x), times `up` if that is given.
inline void activation_forward(const ActivationForwardTensors& tensors,
                               const ActivationOptions& options = {}, const Run& run = {}) {
  const auto& [x, up, y] = tensors;
  detail::call(fp8rt_activation_forward, x.get(), up.get(), detail::to_c(y), detail::to_c(options),
               detail::to_c(run));
}

inline void activation_backward(const ActivationBackwardTensors& tensors,
                                const ActivationOptions& options = {}, const Run& run = {}) {
  const fp8rt_output grad_up = detail::to_c(tensors.grad_up);
  const fp8rt_output y = detail::to_c(tensors.y);
  detail::call(fp8rt_activation_backward, tensors.grad_y.get(), tensors.x.get(), tensors.up.get(),
               detail::to_c(tensors.grad_x), detail::null_if_empty(grad_up),
               detail::null_if_empty(y), detail::to_c(options), detail::to_c(run));
}

}  // namespace fp8rt::inline v1
