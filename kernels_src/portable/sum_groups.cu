// Sums the rows of each slot, in an order that depends on their number alone. A second launch takes
// each group's partial sums as one tall slot.
#include "portable/slot_tile.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};

FP8RT_DEVICE void sum_tile(const SumGroupsParams& params, const SlotTile& tile) {
  __shared__ float of_fragments[kFragments][kTileSide];
  __shared__ SlotRows rows;
  const SlotInput& input = params.input;
  float sums[kVectorLength] = {};
  for (RowRange rest = tile.slot.rows; rest.count > 0;
       rest.first += kTileSide, rest.count -= kTileSide) {
    rows.find(rest, input.routes, true, params.weights);
    Fragment<size_of(kInput)> fragment;
    rows.load(fragment, input.x, input.is_aligned, tile);
#pragma unroll
    for (int row = 0; row < kVectorLength; ++row) {
      const float weight = rows.weights[fragment_row() + row];
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        sums[i] = fmaf(weight, value_of<kInput>(fragment[row], i), sums[i]);
      }
    }
    sync_block();
  }
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    of_fragments[fragment_row() / kVectorLength][fragment_col() + i] = sums[i];
  }
  sync_block();
  if (threadIdx.x < tile.width && (tile.slot.rows.count > 0 || !params.accumulate)) {
    const i64 col = tile.col + threadIdx.x;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) sum += of_fragments[i][threadIdx.x];
    if (params.accumulate) sum += real_at(params.out, tile.slot.number, col);
    set_real(params.out, tile.slot.number, col, sum);
  }
  sync_block();
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_sum_groups(const SumGroupsParams params) {
  follow_previous_kernel();
  for_each_slot_tile(
      params.tiling, params.input.x.cols, [](const Slot&) {},
      [&](const SlotTile& tile) { sum_tile(params, tile); });
}

}  // namespace fp8rt::portable
