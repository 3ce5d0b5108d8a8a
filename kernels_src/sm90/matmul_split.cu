// The matmul for few, narrow tiles: a cluster takes one and splits K. It writes any dtype at any
// strides.
#define FP8RT_SCHEDULE Schedule::split
#define FP8RT_EPILOGUE Epilogue::scale_bias

#include "sm90/block.cuh"
#include "sm90/store_split.cuh"

namespace fp8rt::sm90 {

extern "C" __global__ __launch_bounds__(
    kTile.threads(),
    kResidentBlocks) void fp8rt_matmul_sm90_split(const __grid_constant__ MatmulParams params) {
  run_block<SplitStore>(params);
}

}  // namespace fp8rt::sm90
