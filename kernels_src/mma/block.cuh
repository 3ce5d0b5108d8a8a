// What a block of the matmul does: it takes tiles in turn with the other blocks, sums each over K,
// and stores it.
#pragma once

#include "common/dependent_launch.cuh"
#include "mma/store.cuh"
#include "mma/sum.cuh"

namespace fp8rt::mma {

FP8RT_DEVICE Corner corner_of(const MatmulParams& params, u32 tile) {
  const u32 band_tiles = params.band * params.tiles_across;
  const u32 top = tile / band_tiles * params.band;
  const u32 height = min(params.band, params.tiles_down - top);
  const u32 within = tile % band_tiles;
  return {(top + within % height) * kRows, within / height * kCols};
}

/// `shared` has kSharedBytes, aligned to a chunk.
FP8RT_DEVICE void run_block(const MatmulParams& params, u8* shared) {
  wait_for_previous_kernel();
  allow_next_kernel();
  for (u32 tile = blockIdx.x; tile < params.tiles_down * params.tiles_across; tile += gridDim.x) {
    const Corner corner = corner_of(params, tile);
    Totals totals{};
    sum_tile(params, corner, shared, totals);
    store_tile(params, corner, shared, totals);
  }
}

}  // namespace fp8rt::mma
