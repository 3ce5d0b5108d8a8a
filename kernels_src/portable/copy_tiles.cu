// Copies between matrices of opposite orientations. Each thread transposes a fragment in registers.
#include "portable/elementwise.h"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

template <int Size>
FP8RT_DEVICE void transpose_tile(const CopyTilesParams& params, const Tile& tile) {
  const Place place = place_in_tile(tile);
  Fragment<Size> fragment;
  load_vectors(fragment, params.x, place);
  if constexpr (Size == 1) {
    __shared__ SharedTile staged;
    staged.put_transposed(fragment);
    staged.store(params.out, tile.transposed());
  } else {
    // With wider elements, a warp's columns fill whole sectors as they are.
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      store_vector(column_of(fragment, i), params.out, {place.col, place.row, 1, 0}, i);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    fp8rt_copy_tiles(const CopyTilesParams stack) {
  const CopyTilesParams params = stack.stacks.at(stack, blockIdx.z);
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) { transpose_tile<FP8RT_SIZE>(params, tile); });
}

}  // namespace fp8rt::portable
