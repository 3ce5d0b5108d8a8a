// Our own declarations of the part of the CUDA driver that fp8rt uses, so that it builds without a
// toolkit. All of it is in driver 525 (CUDA 12.0). tests/jit checks it against cuda.h.
#pragma once

#include <array>
#include <cstddef>

#include "common/tensor_map.h"
#include "common/types.h"
#include "gpu/driver.hpp"

namespace fp8rt::gpu::cuda {

using Result = int;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using StreamHandle = struct OpaqueStream*;
using Pool = struct OpaquePool*;
using Recording = struct OpaqueRecording*;  ///< A graph that is not yet instantiated.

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

struct PoolProperties {
  int allocation_type = 0;
  int handle_types = 0;
  int location_type = 0;
  int location_id = 0;
  std::array<u64, 9> defaults{};
};

// X(our name, CUDA's name, value)
#define FP8RT_CUDA_CONSTANTS(X)                                                             \
  X(kSuccess, CUDA_SUCCESS, 0)                                                              \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                                              \
  X(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED, 3)                                         \
  X(kStubLibrary, CUDA_ERROR_STUB_LIBRARY, 34)                                              \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, 100)                                                   \
  X(kEccUncorrectable, CUDA_ERROR_ECC_UNCORRECTABLE, 214)                                   \
  X(kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                       \
  X(kLaunchTimeout, CUDA_ERROR_LAUNCH_TIMEOUT, 702)                                         \
  X(kAssert, CUDA_ERROR_ASSERT, 710)                                                        \
  X(kHardwareStackError, CUDA_ERROR_HARDWARE_STACK_ERROR, 714)                              \
  X(kIllegalInstruction, CUDA_ERROR_ILLEGAL_INSTRUCTION, 715)                               \
  X(kMisalignedAddress, CUDA_ERROR_MISALIGNED_ADDRESS, 716)                                 \
  X(kInvalidAddressSpace, CUDA_ERROR_INVALID_ADDRESS_SPACE, 717)                            \
  X(kInvalidProgramCounter, CUDA_ERROR_INVALID_PC, 718)                                     \
  X(kLaunchFailed, CUDA_ERROR_LAUNCH_FAILED, 719)                                           \
  X(kFirstCaptureError, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                         \
  X(kCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                              \
  X(kLastCaptureError, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, 908)                         \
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
  X(kHostMemory, CU_MEMORYTYPE_HOST, 1)                                                     \
  X(kDeviceMemory, CU_MEMORYTYPE_DEVICE, 2)                                                 \
  X(kPinnedAllocation, CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                    \
  X(kDeviceLocation, CU_MEM_LOCATION_TYPE_DEVICE, 1)                                        \
  X(kReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4)                                \
  X(kNonBlocking, CU_STREAM_NON_BLOCKING, 1)                                                \
  X(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                     \
  X(kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                        \
  X(kCapturing, CU_STREAM_CAPTURE_STATUS_ACTIVE, 1)                                         \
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
  X(init, cuInit, required, Result(u32))                                                          \
  X(version, cuDriverGetVersion, required, Result(int*))                                          \
  X(error_name, cuGetErrorName, required, Result(Result, const char**))                           \
  X(error_string, cuGetErrorString, required, Result(Result, const char**))                       \
  X(device_count, cuDeviceGetCount, required, Result(int*))                                       \
  X(device_get, cuDeviceGet, required, Result(int*, int))                                         \
  X(device_name, cuDeviceGetName, required, Result(char*, int, int))                              \
  X(device_memory, cuDeviceTotalMem_v2, required, Result(size_t*, int))                           \
  X(device_attribute, cuDeviceGetAttribute, required, Result(int*, int, int))                     \
  X(retain_primary, cuDevicePrimaryCtxRetain, required, Result(Context*, int))                    \
  X(context_id, cuCtxGetId, required, Result(Context, u64*))                                      \
  X(current_context, cuCtxGetCurrent, required, Result(Context*))                                 \
  X(push_context, cuCtxPushCurrent_v2, required, Result(Context))                                 \
  X(pop_context, cuCtxPopCurrent_v2, required, Result(Context*))                                  \
  X(allocate, cuMemAlloc_v2, required, Result(Address*, size_t))                                  \
  X(free, cuMemFree_v2, required, Result(Address))                                                \
  X(pool_create, cuMemPoolCreate, required, Result(Pool*, const PoolProperties*))                 \
  X(pool_set, cuMemPoolSetAttribute, required, Result(Pool, int, void*))                          \
  X(pool_destroy, cuMemPoolDestroy, required, Result(Pool))                                       \
  X(allocate_async, cuMemAllocFromPoolAsync, required,                                            \
    Result(Address*, size_t, Pool, StreamHandle))                                                 \
  X(free_async, cuMemFreeAsync, required, Result(Address, StreamHandle))                          \
  X(pointer_attributes, cuPointerGetAttributes, required, Result(u32, int*, void**, Address))     \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, required,                                               \
    Result(Address, const void*, size_t, StreamHandle))                                           \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, required, Result(void*, Address, size_t, StreamHandle))   \
  X(stream_create, cuStreamCreate, required, Result(StreamHandle*, u32))                          \
  X(stream_destroy, cuStreamDestroy_v2, required, Result(StreamHandle))                           \
  X(stream_synchronize, cuStreamSynchronize, required, Result(StreamHandle))                      \
  X(stream_wait, cuStreamWaitEvent, required, Result(StreamHandle, EventHandle, u32))             \
  X(event_create, cuEventCreate, required, Result(EventHandle*, u32))                             \
  X(event_destroy, cuEventDestroy_v2, required, Result(EventHandle))                              \
  X(event_record, cuEventRecord, required, Result(EventHandle, StreamHandle))                     \
  X(event_synchronize, cuEventSynchronize, required, Result(EventHandle))                         \
  X(event_elapsed, cuEventElapsedTime, required, Result(float*, EventHandle, EventHandle))        \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, required, Result(int*))             \
  X(begin_capture, cuStreamBeginCapture_v2, required, Result(StreamHandle, int))                  \
  X(end_capture, cuStreamEndCapture, required, Result(StreamHandle, Recording*))                  \
  X(capture_info, cuStreamGetCaptureInfo_v2, required,                                            \
    Result(StreamHandle, int*, u64*, Recording*, void* const**, size_t*))                         \
  X(recording_destroy, cuGraphDestroy, required, Result(Recording))                               \
  X(graph_instantiate, cuGraphInstantiateWithFlags, required,                                     \
    Result(GraphHandle*, Recording, u64))                                                         \
  X(graph_launch, cuGraphLaunch, required, Result(GraphHandle, StreamHandle))                     \
  X(graph_destroy, cuGraphExecDestroy, required, Result(GraphHandle))                             \
  X(module_load, cuModuleLoadData, required, Result(Module*, const void*))                        \
  X(module_function, cuModuleGetFunction, required, Result(Function*, Module, const char*))       \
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

/// CU_STREAM_PER_THREAD. It and the values below it name default streams.
constexpr Stream kPerThreadStream = 2;

template <class Signature>
using Pointer = Signature*;

struct Api {
#define FP8RT_DECLARE(name, symbol, need, type) Pointer<type> name = nullptr;
  FP8RT_CUDA_FUNCTIONS(FP8RT_DECLARE)
#undef FP8RT_DECLARE
};

}  // namespace fp8rt::gpu::cuda
