// Finishes the gradient of the routing weights.
#include "portable/ragged.cuh"

namespace fp8rt::portable {

/// What the second product's bias adds. The whole warp calls it.
FP8RT_DEVICE float bias_term(const SumDotsParams& params, u32 token, i32 row) {
  i32 expert = 0;
  for (auto last = static_cast<i32>(params.bias.view.rows - 1); expert < last;) {
    const i32 middle = (expert + last) / 2;
    if (row < entry_of(params.ends, middle)) {
      last = middle;
    } else {
      expert = middle + 1;
    }
  }
  float sum = 0;
#pragma unroll 4
  for (i64 col = threadIdx.x % kWarpSize; col < params.bias.view.cols; col += kWarpSize) {
    sum = fmaf(real_at(params.grad_out, token, col), real_at(params.bias, expert, col), sum);
  }
#pragma unroll
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_sum_dots(const SumDotsParams params) {
  const Routes& routes = params.routes;
  const bool has_bias = params.bias.view.rows != 0;
  const u32 lanes = has_bias ? kWarpSize : 1;
  const u32 pairs = routes.tokens * routes.top_k;
  follow_previous_kernel();
  for (u32 pair = (blockIdx.x * kThreads + threadIdx.x) / lanes; pair < pairs;
       pair += gridDim.x * kThreads / lanes) {
    const u32 token = pair / routes.top_k;
    const i32 row = entry_of(routes.rows, pair);
    float sum = 0;
    if (row >= 0) {
#pragma unroll 8
      for (i64 part = 0; part < params.dots.cols; ++part) {
        sum += global<float>(params.dots.at<sizeof(float)>(row, part));
      }
      if (has_bias) sum += bias_term(params, token, row);
    }
    if (threadIdx.x % lanes == 0) set_real(params.out, token, pair % routes.top_k, sum);
  }
}

}  // namespace fp8rt::portable
