// Sets a row of float32 values.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_fill(const FillParams params) {
  follow_previous_kernel();
  const i64 step = i64{gridDim.x} * kThreads;
  for (i64 i = i64{blockIdx.x} * kThreads + threadIdx.x; i < params.out.cols; i += step) {
    if (i != params.kept) global<float>(params.out.at<sizeof(float)>(0, i)) = params.value;
  }
}

}  // namespace fp8rt::portable
