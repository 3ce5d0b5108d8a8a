// Our own declarations of what fp8rt uses of the HIP runtime beyond gpu/runtime/api.hpp. All of it
// is in ROCm 6.0. tests/amd checks it against hip_runtime_api.h.
#pragma once

#include "gpu/runtime/api.hpp"

namespace fp8rt::gpu::hip {

using namespace runtime;

/// The only place that names a GPU's architecture.
struct alignas(8) DeviceProperties {
  std::array<char, 1160> before{};
  std::array<char, 256> target{};
  std::array<char, 56> after{};
};

struct PointerProperties {
  int type = 0;
  int owner = -1;
  Address on_device = 0;
  Address on_host = 0;
  int managed = 0;
  u32 flags = 0;
};

// X(our name, HIP's name, value)
#define FP8RT_HIP_CONSTANTS(X)                                      \
  X(kInvalidValue, hipErrorInvalidValue, 1)                         \
  X(kInvalidDevice, hipErrorInvalidDevice, 101)                     \
  X(kUntimedEvent, hipEventDisableTiming, 2)                        \
  X(kHasCooperativeLaunch, hipDeviceAttributeCooperativeLaunch, 10) \
  X(kL2Bytes, hipDeviceAttributeL2CacheSize, 19)                    \
  X(kMultiprocessors, hipDeviceAttributeMultiprocessorCount, 63)    \
  X(kSharedPerBlock, hipDeviceAttributeMaxSharedMemoryPerBlock, 74) \
  X(kWarpSize, hipDeviceAttributeWarpSize, 87)                      \
  X(kHasPools, hipDeviceAttributeMemoryPoolsSupported, 88)

// X(our name, symbol, type)
#define FP8RT_HIP_FUNCTIONS(X)                                                         \
  X(take_last_error, hipGetLastError, Result())                                        \
  X(device_synchronize, hipDeviceSynchronize, Result())                                \
  X(current_device, hipGetDevice, Result(int*))                                        \
  X(set_device, hipSetDevice, Result(int))                                             \
  X(device_properties, hipGetDevicePropertiesR0600, Result(DeviceProperties*, int))    \
  X(pointer_properties, hipPointerGetAttributes, Result(PointerProperties*, Address))  \
  X(address_range, hipMemGetAddressRange, Result(Address*, size_t*, Address))          \
  X(launch, hipModuleLaunchKernel,                                                     \
    Result(Function, u32, u32, u32, u32, u32, u32, u32, StreamHandle, void**, void**)) \
  X(launch_cooperative, hipModuleLaunchCooperativeKernel,                              \
    Result(Function, u32, u32, u32, u32, u32, u32, u32, StreamHandle, void**))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments make up a declaration.
#define FP8RT_DECLARE(name, theirs, value) constexpr int name = value;
FP8RT_HIP_CONSTANTS(FP8RT_DECLARE)
#undef FP8RT_DECLARE

}  // namespace fp8rt::gpu::hip
