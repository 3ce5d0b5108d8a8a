// The amaxes of blocks of one or two shapes, such as rows and columns, from one read of x.
#include "common/reduce.cuh"
#include "portable/quantize.h"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};

FP8RT_DEVICE void report(const AmaxTable& table, const Line& line, float amax) {
  if (table.block.down == kTileSide && table.block.across == kTileSide) {
    amax = block_max(amax);
    if (threadIdx.x != 0) return;
  }
  const i64 down = block_index(line.row, table.block.down);
  const i64 across = block_index(line.col, table.block.across);
  if (!line.lies_along(table.block) || !table.amaxes.contains(down, across)) return;
  const Address address = table.amaxes.at<sizeof(float)>(down, across);
  if (table.spans_tiles) {
    atomic_max(address, amax);
  } else {
    global<float>(address) = amax;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_amax_tiles(const AmaxTilesParams params) {
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& in_order) {
    const Tile tile = in_order.mirrored(params.tiles);
    Fragment<size_of(kInput)> fragment;
    load_vectors(fragment, params.x, place_in_tile(tile));
    infinities_to_nan<kInput>(fragment);
    const float amax = line_amax<kInput>(fragment);
    report(params.first, Line(tile), amax);
    report(params.second, Line(tile), amax);
    sync_block();
  });
}

}  // namespace fp8rt::portable
