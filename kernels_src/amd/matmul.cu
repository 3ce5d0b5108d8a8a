// The matmul on AMD's matrix instructions: MFMA, or WMMA on gfx12.
#include "mma/block.cuh"

#if FP8RT_WAVES_PER_EU == 0
#define FP8RT_OCCUPANCY
#else
#define FP8RT_OCCUPANCY __attribute__((amdgpu_waves_per_eu(FP8RT_WAVES_PER_EU)))
#endif

namespace fp8rt::mma {

extern "C" __global__ void __launch_bounds__(kThreads) FP8RT_OCCUPANCY
    fp8rt_matmul_amd(const MatmulParams params) {
  // Of a fixed size, so that the compiler knows how many waves it leaves room for.
  __shared__ Chunk chunks[kSharedBytes / kChunkBytes];
  run_block(params, reinterpret_cast<u8*>(chunks));
}

}  // namespace fp8rt::mma
