// Sums ranges of rows, in an order that depends on the shape alone.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};

extern "C" __global__ void __launch_bounds__(kThreads, size_of(kInput) == 2 ? 4 : 3)
    fp8rt_sum_rows(const SumRowsParams params) {
  __shared__ float of_groups[kThreads * kVectorLength];
  const int groups = kThreads >> params.log2_lanes;
  const int width = kVectorLength << params.log2_lanes;
  const int group = threadIdx.x >> params.log2_lanes;
  const int offset = threadIdx.x * kVectorLength - group * width;
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) {
    const i64 first_row = tile.down * params.rows_per_tile;
    const i64 first_col = tile.across * width;
    View range = params.x;
    range.rows = min(range.rows, first_row + params.rows_per_tile);

    float sums[kVectorLength] = {};
    for (i64 row = first_row + group; row < range.rows; row += groups * kVectorsPerThread) {
      Values<kInput> vectors[kVectorsPerThread];
      load_vectors(vectors, range, {row, first_col + offset, groups, 0});
#pragma unroll
      for (const Values<kInput>& vector : vectors) {
#pragma unroll
        for (int i = 0; i < kVectorLength; ++i) sums[i] += value_of<kInput>(vector, i);
      }
    }
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) of_groups[threadIdx.x * kVectorLength + i] = sums[i];
    sync_block();

    const View& out = params.out;
    const i64 col = first_col + threadIdx.x;
    if (threadIdx.x < width && col < out.cols) {
      const Address to = params.out_dtype == DType::float32 ? out.at<4>(tile.down, col)
                                                            : out.at<2>(tile.down, col);
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < groups; ++i) sum += of_groups[i * width + threadIdx.x];
      if (params.accumulate) sum += load_real(to, params.out_dtype);
      store_real(to, params.out_dtype, sum);
    }
    sync_block();
  });
}

}  // namespace fp8rt::portable
