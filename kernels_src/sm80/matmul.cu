// The matmul on mma.sync, for sm_80 and every later GPU.
#include "mma/block.cuh"

namespace fp8rt::mma {

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    fp8rt_matmul_sm80(const __grid_constant__ MatmulParams params) {
  extern __shared__ Chunk chunks[];
  run_block(params, reinterpret_cast<u8*>(chunks));
}

}  // namespace fp8rt::mma
