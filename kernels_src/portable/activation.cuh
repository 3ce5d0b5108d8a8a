// An activation and its gradients, on the vectors that a thread holds.
#pragma once

#include "portable/result.cuh"

namespace fp8rt::portable {

constexpr int kResults = results_of_activation(kBackward);

/// Returns a bit for each value that was beyond the limit. NaN stays.
template <bool BothSides>
FP8RT_DEVICE u32 clamp_vectors(Inputs& vectors, float limit) {
  u32 clamped = 0;
#pragma unroll
  for (int vector = 0; vector < kVectorsPerThread; ++vector) {
    vectors[vector] = round_values<kInput>([&](int i) {
      const float value = value_of<kInput>(vectors[vector], i);
      const bool is_beyond = (BothSides ? fabsf(value) : value) > limit;
      if (is_beyond) clamped |= 1U << (vector * kVectorLength + i);
      const u32 sign = BothSides ? bits_of(value) & 0x80000000 : 0;
      return is_beyond ? float_of(bits_of(limit) | sign) : value;
    });
  }
  return clamped;
}

FP8RT_DEVICE void zero_where(u32 clamped, Inputs& vectors) {
#pragma unroll
  for (int vector = 0; vector < kVectorsPerThread; ++vector) {
    vectors[vector] = round_values<kInput>([&](int i) {
      const bool is_zero = (clamped >> (vector * kVectorLength + i) & 1) != 0;
      return is_zero ? 0 : value_of<kInput>(vectors[vector], i);
    });
  }
}

/// Each result takes the registers of an input. Zeros give zeros.
template <Activation Kind>
FP8RT_DEVICE void activate_in_place(Input& x_to_y, Input& up_to_grad_up, Input& grad_y_to_grad_x) {
  Floats y;
  Floats grad_x;
  Floats grad_up;
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    const Activated of_x = activate<Kind, DeviceMath>(value_of<kInput>(x_to_y, i));
    const float up = value_of<kInput>(up_to_grad_up, i);
    y[i] = of_x.value * up;
    if constexpr (kBackward) {
      const float grad = value_of<kInput>(grad_y_to_grad_x, i);
      grad_x[i] = grad * up * of_x.slope;
      grad_up[i] = grad * of_x.value;
    }
  }
  x_to_y = pack(y);
  if constexpr (kBackward) {
    grad_y_to_grad_x = pack(grad_x);
    up_to_grad_up = pack(grad_up);
  }
}

/// `load(vectors, view)` reads the thread's part of an input. The results are in the order of
/// `params.results`. `compute(tag, i, x, up, grad_y)` turns each vector of inputs into them.
template <class Params, class Load, class Compute>
FP8RT_DEVICE void compute_results(Inputs (&results)[kResults], const Params& params, Load load,
                                  Compute compute) {
  const bool is_gated = params.up.cols != 0;
  Inputs& x = results[kResults - 1];
  Inputs& grad = results[0];
  Inputs only_read;
  Inputs& up = kBackward ? results[kResults / 2] : only_read;
  load(x, params.x);
  if (kBackward) load(grad, params.grad_y);
  if (is_gated) {
    load(up, params.up);
  } else {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i)
      up[i] = round_values<kInput>([](int) { return 1.0F; });
  }

  // The clamp stands apart, so that it costs nothing where there is none.
  u32 x_clamped = 0;
  u32 up_clamped = 0;
  if (params.clamp != 0) {
    x_clamped = clamp_vectors<false>(x, params.clamp);
    if (is_gated) up_clamped = clamp_vectors<true>(up, params.clamp);
  }
  // A choice for each vector. With one for all, inputs and results would be live together.
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    with_activation(params.kind, [&](auto tag) { compute(tag, i, x[i], up[i], grad[i]); });
  }
  if (kBackward && params.clamp != 0) {
    zero_where(x_clamped, grad);
    zero_where(up_clamped, up);
  }
}

template <class Load>
FP8RT_DEVICE void compute_results(Inputs (&results)[kResults], const ActivationParams& params,
                                  Load load) {
  compute_results(results, params, load, [](auto tag, int, Input& x, Input& up, Input& grad_y) {
    activate_in_place<decltype(tag)::kKind>(x, up, grad_y);
  });
}

/// `ResultScale::begin` for each result, whose scalers are read in one round trip.
FP8RT_DEVICE bool begin_all(ResultScale (&scales)[kResults], const ActivationParams& params,
                            bool measures) {
  const auto result = [&](int i) -> const ResultParams& {
    return params.results[unhoisted_uniform(i)];
  };
  const DelayedState states[] = {DelayedState(result(0).scaler),
                                 DelayedState(result(kResults / 2).scaler),
                                 DelayedState(result(kResults - 1).scaler)};
  bool has_work = false;
#pragma unroll
  for (int i = 0; i < kResults; ++i) has_work |= scales[i].begin(result(i), measures, states[i]);
  return has_work;
}

}  // namespace fp8rt::portable
