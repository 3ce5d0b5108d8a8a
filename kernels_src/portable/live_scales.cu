// Copies a matrix's column scales, with 0 for each column whose codes are all zero.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

/// A warp looks down a column until it meets a code that is not zero, which is nearly always at
/// once.
FP8RT_DEVICE bool is_live(const LiveScalesParams& params, i64 col) {
  const View& codes = params.codes;
  for (i64 first = 0; first < codes.rows; first += kVectorLength * kWarpSize) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      const i64 row = first + i * kWarpSize + threadIdx.x % kWarpSize;
      if (row < codes.rows) bits |= global<u8>(codes.at<1>(row, col));
    }
    if (warp_max((bits & params.value_bits) != 0 ? 1.0F : 0.0F) != 0) return true;
  }
  return false;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    fp8rt_live_scales(const LiveScalesParams params) {
  constexpr int kWarps = kThreads / kWarpSize;
  follow_previous_kernel();
  for (i64 col = i64{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; col < params.out.cols;
       col += i64{gridDim.x} * kWarps) {
    const float scale = load_scale(params.scales, 0, col);
    const float live = is_live(params, col) ? scale : 0;
    if (threadIdx.x % kWarpSize == 0) global<float>(params.out.at<sizeof(float)>(0, col)) = live;
  }
}

}  // namespace fp8rt::portable
