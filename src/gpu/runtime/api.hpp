// Our own declarations of the calls that the CUDA driver and the HIP runtime both have, under other
// names, so that fp8rt builds without a toolkit. The tests check them against the vendors' headers.
#pragma once

#include <array>
#include <cstddef>

#include "common/types.h"
#include "gpu/driver.hpp"

namespace fp8rt::gpu::runtime {

using Result = int;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using StreamHandle = struct OpaqueStream*;
using Pool = struct OpaquePool*;
using Recording = struct OpaqueRecording*;  ///< A graph that is not yet instantiated.
using UserObject = struct OpaqueUserObject*;
using HostFunction = void (*)(void*);

struct PoolProperties {
  int allocation_type = 0;
  int handle_types = 0;
  int location_type = 0;
  int location_id = 0;
  std::array<u64, 9> defaults{};
};

// X(our name, CUDA's name, HIP's name, value)
#define FP8RT_RUNTIME_CONSTANTS(X)                                                               \
  X(kSuccess, CUDA_SUCCESS, hipSuccess, 0)                                                       \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory, 2)                              \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice, 100)                                      \
  X(kEccUncorrectable, CUDA_ERROR_ECC_UNCORRECTABLE, hipErrorECCNotCorrectable, 214)             \
  X(kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS, hipErrorIllegalAddress, 700)                    \
  X(kLaunchTimeout, CUDA_ERROR_LAUNCH_TIMEOUT, hipErrorLaunchTimeOut, 702)                       \
  X(kAssert, CUDA_ERROR_ASSERT, hipErrorAssert, 710)                                             \
  X(kFirstCaptureError, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, hipErrorStreamCaptureUnsupported, \
    900)                                                                                         \
  X(kCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, hipErrorStreamCaptureImplicit, 906)    \
  X(kLastCaptureError, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, hipErrorStreamCaptureWrongThread, \
    908)                                                                                         \
  X(kHostMemory, CU_MEMORYTYPE_HOST, hipMemoryTypeHost, 1)                                       \
  X(kDeviceMemory, CU_MEMORYTYPE_DEVICE, hipMemoryTypeDevice, 2)                                 \
  X(kPinnedAllocation, CU_MEM_ALLOCATION_TYPE_PINNED, hipMemAllocationTypePinned, 1)             \
  X(kDeviceLocation, CU_MEM_LOCATION_TYPE_DEVICE, hipMemLocationTypeDevice, 1)                   \
  X(kReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, hipMemPoolAttrReleaseThreshold, 4)     \
  X(kNonBlocking, CU_STREAM_NON_BLOCKING, hipStreamNonBlocking, 1)                               \
  X(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed, 2)             \
  X(kNoDestructorSync, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, hipUserObjectNoDestructorSync, 1)      \
  X(kMoveUserObject, CU_GRAPH_USER_OBJECT_MOVE, hipGraphUserObjectMove, 1)                       \
  X(kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, hipStreamCaptureStatusNone, 0)                 \
  X(kCapturing, CU_STREAM_CAPTURE_STATUS_ACTIVE, hipStreamCaptureStatusActive, 1)

// X(our name, CUDA's symbol, HIP's symbol, type). HIP spells an Address as a pointer.
#define FP8RT_RUNTIME_FUNCTIONS(X)                                                                \
  X(init, cuInit, hipInit, Result(u32))                                                           \
  X(version, cuDriverGetVersion, hipRuntimeGetVersion, Result(int*))                              \
  X(error_name, cuGetErrorName, hipDrvGetErrorName, Result(Result, const char**))                 \
  X(error_string, cuGetErrorString, hipDrvGetErrorString, Result(Result, const char**))           \
  X(device_count, cuDeviceGetCount, hipGetDeviceCount, Result(int*))                              \
  X(device_get, cuDeviceGet, hipDeviceGet, Result(int*, int))                                     \
  X(device_name, cuDeviceGetName, hipDeviceGetName, Result(char*, int, int))                      \
  X(device_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, Result(size_t*, int))                  \
  X(device_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, Result(int*, int, int))        \
  X(allocate, cuMemAlloc_v2, hipMalloc, Result(Address*, size_t))                                 \
  X(free, cuMemFree_v2, hipFree, Result(Address))                                                 \
  X(pool_create, cuMemPoolCreate, hipMemPoolCreate, Result(Pool*, const PoolProperties*))         \
  X(pool_set, cuMemPoolSetAttribute, hipMemPoolSetAttribute, Result(Pool, int, void*))            \
  X(pool_destroy, cuMemPoolDestroy, hipMemPoolDestroy, Result(Pool))                              \
  X(allocate_async, cuMemAllocFromPoolAsync, hipMallocFromPoolAsync,                              \
    Result(Address*, size_t, Pool, StreamHandle))                                                 \
  X(free_async, cuMemFreeAsync, hipFreeAsync, Result(Address, StreamHandle))                      \
  X(set_bytes, cuMemsetD8Async, hipMemsetD8Async, Result(Address, u8, size_t, StreamHandle))      \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync,                                     \
    Result(Address, const void*, size_t, StreamHandle))                                           \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync,                                       \
    Result(void*, Address, size_t, StreamHandle))                                                 \
  X(stream_create, cuStreamCreate, hipStreamCreateWithFlags, Result(StreamHandle*, u32))          \
  X(stream_destroy, cuStreamDestroy_v2, hipStreamDestroy, Result(StreamHandle))                   \
  X(stream_synchronize, cuStreamSynchronize, hipStreamSynchronize, Result(StreamHandle))          \
  X(stream_wait, cuStreamWaitEvent, hipStreamWaitEvent, Result(StreamHandle, EventHandle, u32))   \
  X(event_create, cuEventCreate, hipEventCreateWithFlags, Result(EventHandle*, u32))              \
  X(event_destroy, cuEventDestroy_v2, hipEventDestroy, Result(EventHandle))                       \
  X(event_record, cuEventRecord, hipEventRecord, Result(EventHandle, StreamHandle))               \
  X(event_synchronize, cuEventSynchronize, hipEventSynchronize, Result(EventHandle))              \
  X(event_elapsed, cuEventElapsedTime, hipEventElapsedTime,                                       \
    Result(float*, EventHandle, EventHandle))                                                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, \
    Result(int*))                                                                                 \
  X(begin_capture, cuStreamBeginCapture_v2, hipStreamBeginCapture, Result(StreamHandle, int))     \
  X(end_capture, cuStreamEndCapture, hipStreamEndCapture, Result(StreamHandle, Recording*))       \
  X(capture_info, cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2,                          \
    Result(StreamHandle, int*, u64*, Recording*, void* const**, size_t*))                         \
  X(recording_destroy, cuGraphDestroy, hipGraphDestroy, Result(Recording))                        \
  X(graph_instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags,                 \
    Result(GraphHandle*, Recording, u64))                                                         \
  X(graph_launch, cuGraphLaunch, hipGraphLaunch, Result(GraphHandle, StreamHandle))               \
  X(graph_destroy, cuGraphExecDestroy, hipGraphExecDestroy, Result(GraphHandle))                  \
  X(user_object_create, cuUserObjectCreate, hipUserObjectCreate,                                  \
    Result(UserObject*, void*, HostFunction, u32, u32))                                           \
  X(user_object_destroy, cuUserObjectRelease, hipUserObjectRelease, Result(UserObject, u32))      \
  X(graph_retain, cuGraphRetainUserObject, hipGraphRetainUserObject,                              \
    Result(Recording, UserObject, u32, u32))                                                      \
  X(module_load, cuModuleLoadData, hipModuleLoadData, Result(Module*, const void*))               \
  X(module_function, cuModuleGetFunction, hipModuleGetFunction,                                   \
    Result(Function*, Module, const char*))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments make up a declaration.
#define FP8RT_DECLARE(name, cuda, hip, value) constexpr int name = value;
FP8RT_RUNTIME_CONSTANTS(FP8RT_DECLARE)
#undef FP8RT_DECLARE

/// The thread's own default stream. It and the values below it name default streams.
constexpr Stream kPerThreadStream = 2;

template <class Signature>
using Pointer = Signature*;

struct Api {
#define FP8RT_DECLARE(name, cuda, hip, type) Pointer<type> name = nullptr;
  FP8RT_RUNTIME_FUNCTIONS(FP8RT_DECLARE)
#undef FP8RT_DECLARE
};

}  // namespace fp8rt::gpu::runtime
