// Multiplies the columns of each group by its own factors, into float32.
#include "portable/slot_tile.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Output = Values<DType::float32>;

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_scale_groups(const ScaleGroupsParams params) {
  follow_previous_kernel();
  __shared__ SlotRows rows;
  const SlotInput& input = params.input;
  const auto begin = [&](const Slot& slot) { rows.find(slot.rows, input.routes, true); };
  for_each_slot_tile(params.tiling, input.x.cols, begin, [&](const SlotTile& tile) {
    const i64 col = tile.col + fragment_col();
    Fragment<size_of(kInput)> fragment;
    rows.load(fragment, input.x, input.is_aligned, tile);
    Output factors[1];
    gather_vectors(factors, params.factors, false, col, [&](int) { return tile.slot.group; });
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      const int row = fragment_row() + i;
      if (row >= tile.slot.rows.count) continue;
      const Output products = round_values<DType::float32>([&](int at) {
        return value_of<kInput>(fragment[i], at) * value_of<DType::float32>(factors[0], at);
      });
      store_vector(products, params.out, {tile.slot.rows.first + row, col, 0, 0}, 0);
    }
    sync_block();
  });
}

}  // namespace fp8rt::portable
