// Measures how far a matrix is from a float32 reference. Each block writes one error_sum.
#include "common/convert.cuh"
#include "portable/compare.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

FP8RT_DEVICE void merge(ErrorSum& total, const ErrorSum& part) {
  total.compared += part.compared;
  total.error_squares += part.error_squares;
  total.exact_squares += part.exact_squares;
  if (part.worst.error > total.worst.error) total.worst = part.worst;
}

FP8RT_DEVICE ErrorSum error_of(const CompareParams& params, i64 row, i64 col) {
  const View& view = params.got;
  const i64 index = row * view.row_stride + col * view.col_stride;
  const float got = load_real(view.address + index * size_of(params.dtype), params.dtype);
  const float exact = global<float>(params.exact.at<sizeof(float)>(row, col));
  const float distance = fabsf(got - exact);
  const float error = distance < float_of(kInfinityBits)
                          ? fmaxf(distance - params.rounding * fabsf(got), 0.0F)
                          : float_of(kInfinityBits);
  const Mismatch mismatch{error, got, exact, static_cast<i32>(params.flipped ? col : row),
                          static_cast<i32>(params.flipped ? row : col)};
  return {1, error * error, exact * exact, mismatch};
}

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_compare(const CompareParams params) {
  follow_previous_kernel();
  ErrorSum mine{};
  for_each_tile(params.tiles, [&](const Tile& tile) {
    const i64 col = tile.across * kThreads + threadIdx.x;
    if (col < params.got.cols) merge(mine, error_of(params, tile.down, col));
  });

  __shared__ ErrorSum of_thread[kThreads];
  for (u32 half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) of_thread[threadIdx.x] = mine;
    sync_block();
    if (threadIdx.x < half) merge(mine, of_thread[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) {
    global<ErrorSum>(params.error_sums + (blockIdx.y * gridDim.x + blockIdx.x) * sizeof(ErrorSum)) =
        mine;
  }
}

}  // namespace fp8rt::portable
