// Collects the pending amaxes of a group of scalers.
#include "portable/group.cuh"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_gather(const GroupParams params) {
  follow_previous_kernel();
  const i64 step = i64{gridDim.x} * kThreads;
  for (i64 i = i64{blockIdx.x} * kThreads + threadIdx.x; i < params.count; i += step) {
    const ScalerEntry scaler = entry_of(params, i);
    // Only a delayed scaler records, and a dynamic one may have no state.
    global<float>(params.amaxes.at<sizeof(float)>(0, i)) =
        scaler.history == 0 ? 0 : (&global<float>(scaler.state))[kStatePending];
  }
}

}  // namespace fp8rt::portable
