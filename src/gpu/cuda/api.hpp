// Our own declarations of what fp8rt uses of the CUDA driver beyond gpu/runtime/api.hpp. All of it
// is in driver 525 (CUDA 12.0). tests/jit checks it against cuda.h.
#pragma once

#include "common/tensor_map.h"
#include "gpu/runtime/api.hpp"

namespace fp8rt::gpu::cuda {

using namespace runtime;

struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<u32, 16> value{};
};

struct LaunchConfig {
  std::array<u32, 3> grid{};
  std::array<u32, 3> block{};
  u32 shared_bytes = 0;
  StreamHandle stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  u32 attribute_count = 0;
};

// X(our name, CUDA's name, value)
#define FP8RT_CUDA_CONSTANTS(X)                                                             \
  X(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED, 3)                                         \
  X(kStubLibrary, CUDA_ERROR_STUB_LIBRARY, 34)                                              \
  X(kContained, CUDA_ERROR_CONTAINED, 226)                                                  \
  X(kHardwareStackError, CUDA_ERROR_HARDWARE_STACK_ERROR, 714)                              \
  X(kIllegalInstruction, CUDA_ERROR_ILLEGAL_INSTRUCTION, 715)                               \
  X(kMisalignedAddress, CUDA_ERROR_MISALIGNED_ADDRESS, 716)                                 \
  X(kInvalidAddressSpace, CUDA_ERROR_INVALID_ADDRESS_SPACE, 717)                            \
  X(kInvalidProgramCounter, CUDA_ERROR_INVALID_PC, 718)                                     \
  X(kLaunchFailed, CUDA_ERROR_LAUNCH_FAILED, 719)                                           \
  X(kTensorMemoryLeak, CUDA_ERROR_TENSOR_MEMORY_LEAK, 721)                                  \
  X(kClientTerminated, CUDA_ERROR_MPS_CLIENT_TERMINATED, 810)                               \
  X(kWarpSize, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 10)                                           \
  X(kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                         \
  X(kL2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                        \
  X(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                     \
  X(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                     \
  X(kSharedPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81) \
  X(kHasCooperativeLaunch, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 95)                      \
  X(kSharedPerBlock, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)             \
  X(kHasPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)                             \
  X(kHasClusters, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 120)                                  \
  X(kStaticSharedBytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                             \
  X(kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)             \
  X(kCooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)                                       \
  X(kClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                            \
  X(kDependent, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                   \
  X(kMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                       \
  X(kDevicePointer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                                 \
  X(kIsManaged, CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                         \
  X(kDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                 \
  X(kRangeStart, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                                 \
  X(kRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                        \
  X(kMapUint8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                            \
  X(kMapUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                          \
  X(kMapUint32, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                          \
  X(kNoInterleave, CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                        \
  X(kNoSwizzle, CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                              \
  X(kSwizzle32, CU_TENSOR_MAP_SWIZZLE_32B, 1)                                               \
  X(kSwizzle64, CU_TENSOR_MAP_SWIZZLE_64B, 2)                                               \
  X(kSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B, 3)                                             \
  X(kPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                     \
  X(kFillZeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

// X(our name, symbol, whether fp8rt can do without it, type)
#define FP8RT_CUDA_FUNCTIONS(X)                                                                   \
  X(retain_primary, cuDevicePrimaryCtxRetain, required, Result(Context*, int))                    \
  X(context_id, cuCtxGetId, required, Result(Context, u64*))                                      \
  X(current_context, cuCtxGetCurrent, required, Result(Context*))                                 \
  X(push_context, cuCtxPushCurrent_v2, required, Result(Context))                                 \
  X(pop_context, cuCtxPopCurrent_v2, required, Result(Context*))                                  \
  X(pointer_attributes, cuPointerGetAttributes, required, Result(u32, int*, void**, Address))     \
  X(stream_id, cuStreamGetId, required, Result(StreamHandle, u64*))                               \
  X(function_get, cuFuncGetAttribute, required, Result(int*, int, Function))                      \
  X(function_set, cuFuncSetAttribute, required, Result(Function, int, int))                       \
  X(launch, cuLaunchKernelEx, required, Result(const LaunchConfig*, Function, void**, void**))    \
  X(active_clusters, cuOccupancyMaxActiveClusters, optional,                                      \
    Result(int*, Function, const LaunchConfig*))                                                  \
  X(encode_tensor_map, cuTensorMapEncodeTiled, required,                                          \
    Result(TensorMap*, int, u32, void*, const u64*, const u64*, const u32*, const u32*, int, int, \
           int, int))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments make up a declaration.
#define FP8RT_DECLARE(name, theirs, value) constexpr int name = value;
FP8RT_CUDA_CONSTANTS(FP8RT_DECLARE)
#undef FP8RT_DECLARE

}  // namespace fp8rt::gpu::cuda
