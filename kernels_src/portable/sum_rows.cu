// Sums ranges of rows, in an order that depends on the shape alone.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr int kGroups = kThreads / kSumLanes;

static_assert(kSumCols == kThreads, "each thread finishes one column");

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    fp8rt_sum_rows(const SumRowsParams params) {
  __shared__ float of_groups[kGroups][kSumCols];
  const int group = threadIdx.x / kSumLanes;
  const int offset = threadIdx.x % kSumLanes * kVectorLength;
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) {
    const i64 first_row = tile.down * params.rows_per_tile;
    const i64 first_col = tile.across * kSumCols;
    View range = params.x;
    range.rows = min(range.rows, first_row + params.rows_per_tile);

    float sums[kVectorLength] = {};
    for (i64 row = first_row + group; row < range.rows; row += kSumRows) {
      Values<kInput> vectors[kVectorsPerThread];
      load_vectors(vectors, range, {row, first_col + offset, kGroups, 0});
#pragma unroll
      for (const Values<kInput>& vector : vectors) {
#pragma unroll
        for (int i = 0; i < kVectorLength; ++i) sums[i] += value_of<kInput>(vector, i);
      }
    }
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) of_groups[group][offset + i] = sums[i];
    sync_block();

    const View& out = params.out;
    const i64 col = first_col + threadIdx.x;
    if (col < out.cols) {
      const Address to = params.out_dtype == DType::float32 ? out.at<4>(tile.down, col)
                                                            : out.at<2>(tile.down, col);
      float sum = 0;
#pragma unroll
      for (const auto& of_group : of_groups) sum += of_group[threadIdx.x];
      if (params.accumulate) sum += load_real(to, params.out_dtype);
      store_real(to, params.out_dtype, sum);
    }
    sync_block();
  });
}

}  // namespace fp8rt::portable
