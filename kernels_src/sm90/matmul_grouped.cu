// The persistent matmul for groups: ragged rows, ragged K or a strided batch.
#define FP8RT_GROUPED

#include "sm90/block.cuh"
#include "sm90/store_tile.cuh"

namespace fp8rt::sm90 {

extern "C" __global__ __launch_bounds__(
    kTile.threads(),
    kResidentBlocks) void fp8rt_matmul_sm90_grouped(const __grid_constant__ MatmulParams params) {
  run_block<TileStore>(params);
}

}  // namespace fp8rt::sm90
