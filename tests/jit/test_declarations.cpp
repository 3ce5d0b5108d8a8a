// Our declarations of the CUDA driver and of NVRTC, against the vendor's headers.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <nvrtc.h>

#include "declarations.hpp"
#include "gpu/cuda/api.hpp"
#include "jit/rtc_api.hpp"

// Newer headers keep these two only as the types of entry points that drivers go on exporting. We
// use them because driver 525 lacks their successors.
#undef cuEventElapsedTime
#undef cuStreamGetCaptureInfo_v2
extern "C" std::remove_pointer_t<PFN_cuEventElapsedTime_v2000> cuEventElapsedTime;
extern "C" std::remove_pointer_t<PFN_cuStreamGetCaptureInfo_v11030> cuStreamGetCaptureInfo_v2;

namespace fp8rt::test {

namespace cuda = gpu::cuda;
namespace nvrtc = jit::rtc;

SPELL(CUcontext, cuda::Context);
SPELL(CUmodule, cuda::Module);
SPELL(CUstream, cuda::StreamHandle);
SPELL(CUmemoryPool, cuda::Pool);
SPELL(CUgraph, cuda::Recording);
SPELL(CUgraphNode, void*);
SPELL(CUgraphExec, gpu::GraphHandle);
SPELL(CUuserObject, cuda::UserObject);
SPELL(CUevent, gpu::EventHandle);
SPELL(CUfunction, gpu::Function);
SPELL(CUlaunchConfig, cuda::LaunchConfig);
SPELL(CUmemPoolProps, cuda::PoolProperties);
SPELL(CUtensorMap, TensorMap);
SPELL(nvrtcProgram, nvrtc::Handle);

namespace {

void the_comparison_tells_types_and_names_apart(void** /*state*/) {
  assert_true((kAgrees<decltype(cuMemFree), int(u64)>));
  assert_false((kAgrees<decltype(cuMemFree), int(u32)>));
  assert_false((kAgrees<decltype(cuEventRecord), int(cuda::StreamHandle, gpu::EventHandle)>));
#define EXPAND_AGAIN(symbol) EXPANDED(symbol)
  assert_string_equal(EXPAND_AGAIN(cuMemFree), "cuMemFree_v2");
}

void cuda_functions_and_constants_agree(void** /*state*/) {
  using namespace cuda;
  using cuda::Context, gpu::EventHandle, gpu::Function, gpu::GraphHandle;
#define CHECK_CUDA(name, symbol, need, type) CHECK_FUNCTION(symbol, #symbol, type)
#define CHECK_SHARED(name, symbol, hip, type) CHECK_FUNCTION(symbol, #symbol, type)
  FP8RT_RUNTIME_FUNCTIONS(CHECK_SHARED)
  FP8RT_RUNTIME_CONSTANTS(CHECK_SHARED_CONSTANT)
  FP8RT_CUDA_FUNCTIONS(CHECK_CUDA)
  FP8RT_CUDA_CONSTANTS(CHECK_CONSTANT)
  assert_int_equal(kPerThreadStream, reinterpret_cast<uintptr_t>(CU_STREAM_PER_THREAD));
}

void cuda_structs_agree(void** /*state*/) {
  using cuda::LaunchAttribute, cuda::LaunchConfig, cuda::PoolProperties;
  assert_int_equal(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  CHECK_OFFSET(LaunchAttribute, id, CUlaunchAttribute, id);
  CHECK_OFFSET(LaunchAttribute, value, CUlaunchAttribute, value.clusterDim.x);

  assert_int_equal(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  CHECK_OFFSET(LaunchConfig, grid, CUlaunchConfig, gridDimX);
  CHECK_OFFSET(LaunchConfig, block, CUlaunchConfig, blockDimX);
  CHECK_OFFSET(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
  CHECK_OFFSET(LaunchConfig, stream, CUlaunchConfig, hStream);
  CHECK_OFFSET(LaunchConfig, attributes, CUlaunchConfig, attrs);
  CHECK_OFFSET(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);

  assert_int_equal(sizeof(PoolProperties), sizeof(CUmemPoolProps));
  CHECK_OFFSET(PoolProperties, allocation_type, CUmemPoolProps, allocType);
  CHECK_OFFSET(PoolProperties, handle_types, CUmemPoolProps, handleTypes);
  CHECK_OFFSET(PoolProperties, location_type, CUmemPoolProps, location.type);
  CHECK_OFFSET(PoolProperties, location_id, CUmemPoolProps, location.id);

  assert_int_equal(sizeof(TensorMap), sizeof(CUtensorMap));
}

void nvrtc_functions_and_constants_agree(void** /*state*/) {
  using namespace nvrtc;
#define CHECK_NVRTC(name, symbol, type) CHECK_FUNCTION(symbol, #symbol, type)
  FP8RT_NVRTC_FUNCTIONS(CHECK_NVRTC)
  FP8RT_RTC_FUNCTIONS(CHECK_SHARED)
  FP8RT_RTC_CONSTANTS(CHECK_SHARED_CONSTANT)
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      cmocka_unit_test(the_comparison_tells_types_and_names_apart),
      cmocka_unit_test(cuda_functions_and_constants_agree),
      cmocka_unit_test(cuda_structs_agree),
      cmocka_unit_test(nvrtc_functions_and_constants_agree),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
