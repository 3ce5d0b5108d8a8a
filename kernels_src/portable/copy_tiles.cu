// Copies between matrices of opposite orientations. Each thread transposes a patch in registers.
#include "portable/copy.h"
#include "portable/tiles.cuh"

namespace fp8rt::portable {

template <int Size>
FP8RT_DEVICE void transpose_tile(const CopyTilesParams& params, const Cell& cell) {
  const Place place = place_in_tile(cell);
  Patch<Size> patch;
  load_runs(patch, params.x, place);
  if constexpr (Size == 1) {
    __shared__ ByteTile tile;
    tile.put_transposed(patch);
    tile.store(params.out, cell.transposed());
  } else {
    // With wider elements, a warp's columns fill whole sectors as they are.
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      store_run(column_of(patch, i), params.out, {place.col, place.row, 1, 0}, i);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    fp8rt_copy_tiles(const CopyTilesParams params) {
  follow_previous_kernel();
  for_each_cell(params.cells, [&](const Cell& cell) { transpose_tile<FP8RT_SIZE>(params, cell); });
}

}  // namespace fp8rt::portable
