// The activations and their derivatives, for the CPU and for GPUs. `Math` gives each its own `exp2`
// and `reciprocal`, which may be approximate.
#pragma once

#include "common/types.h"

namespace fp8rt {

/// The values are those of fp8rt_activation.
enum class Activation : i32 { silu = 0, gelu = 1, gelu_tanh = 2, relu = 3, relu_squared = 4 };

struct Activated {
  float value;
  float slope;
};

constexpr float kLog2OfE = 1.44269504F;

/// x * sigmoid(u), given -u * log2(e) and du/dx.
template <class Math>
constexpr Activated times_sigmoid(float x, float exponent, float rate) {
  const float sigmoid = Math::reciprocal(1 + Math::exp2(exponent));
  const float value = x * sigmoid;
  return {value, Math::fma(value * (1 - sigmoid), rate, sigmoid)};
}

/// The normal distribution's mass beyond |x|. It is Numerical Recipes' fit of erfc, whose error is
/// relative, so that GELU's negative tail keeps its digits.
template <class Math>
constexpr float normal_tail(float x) {
  const float t = Math::reciprocal(Math::fma(Math::abs(x), 0.353553391F, 1));
  float sum = 0.17087277F;
  sum = Math::fma(sum, t, -0.82215223F);
  sum = Math::fma(sum, t, 1.48851587F);
  sum = Math::fma(sum, t, -1.13520398F);
  sum = Math::fma(sum, t, 0.27886807F);
  sum = Math::fma(sum, t, -0.18628806F);
  sum = Math::fma(sum, t, 0.09678418F);
  sum = Math::fma(sum, t, 0.37409196F);
  sum = Math::fma(sum, t, 1.00002368F);
  sum = Math::fma(sum, t, -1.26551223F);
  return t * Math::exp2(Math::fma(Math::fma(x * x, -0.5F, sum), kLog2OfE, -1));
}

template <Activation Kind, class Math>
constexpr Activated activate(float x) {
  if constexpr (Kind == Activation::silu) {
    return times_sigmoid<Math>(x, x * -kLog2OfE, 1);
  } else if constexpr (Kind == Activation::gelu) {
    const float tail = normal_tail<Math>(x);
    const float below = x < 0 ? tail : 1 - tail;
    const float density = 0.398942280F * Math::exp2(x * x * (-0.5F * kLog2OfE));
    return {x * below, Math::fma(x, density, below)};
  } else if constexpr (Kind == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u). That has long been 0 or 1 where the square is cut off, and
    // an infinite square would make the slope NaN.
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = 0.044715F * kLinear;
    const float square = Math::min(x * x, 1e4F);
    return times_sigmoid<Math>(x, x * Math::fma(square, kCubic * -kLog2OfE, kLinear * -kLog2OfE),
                               Math::fma(square, 3 * kCubic, kLinear));
  } else {
    const float positive = x <= 0 ? 0 : x;  // NaN stays.
    if constexpr (Kind == Activation::relu) return {positive, x > 0 ? 1 : positive};
    return {positive * positive, 2 * positive};
  }
}

template <Activation Kind>
struct ActivationTag {
  static constexpr Activation kKind = Kind;
};

/// Calls `work` with the tag of an activation that is chosen at run time. Testing bits keeps a
/// GPU's compiler from making a jump table, whose first read is slow.
template <class Work>
constexpr void with_activation(Activation kind, Work work) {
  const auto bits = static_cast<u32>(kind);
  if (bits == 0) {
    work(ActivationTag<Activation::silu>{});
  } else if ((bits & 4) != 0) {
    work(ActivationTag<Activation::relu_squared>{});
  } else if ((bits & 2) == 0) {
    work(ActivationTag<Activation::gelu>{});
  } else if ((bits & 1) == 0) {
    work(ActivationTag<Activation::gelu_tanh>{});
  } else {
    work(ActivationTag<Activation::relu>{});
  }
}

}  // namespace fp8rt
