#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "state.hpp"

namespace lanes {
namespace {

const Chip& chip_of(int device) {
  require(device >= 0 && static_cast<size_t>(device) < state().devices.size(),
          hipErrorInvalidDevice);
  return *state().devices[device];
}

State* new_state() {
  auto* created = new State;
  const char* variable = std::getenv("FP8RT_LANES");
  for (std::string_view names = variable != nullptr ? variable : ""; !names.empty();) {
    const size_t length = std::min(names.find(','), names.size());
    if (const Chip* chip = find_chip(names.substr(0, length))) {
      created->queues.push_back(std::make_shared<Queue>(static_cast<int>(created->devices.size())));
      created->devices.push_back(chip);
    }
    names.remove_prefix(std::min(length + 1, names.size()));
  }
  return created;
}

const char* name_of(hipError_t error) {
#define NAMED(error) \
  {                  \
    error, #error    \
  }
  static const std::map<hipError_t, const char*> kNames{NAMED(hipErrorInvalidValue),
                                                        NAMED(hipErrorOutOfMemory),
                                                        NAMED(hipErrorNoDevice),
                                                        NAMED(hipErrorInvalidDevice),
                                                        NAMED(hipErrorInvalidHandle),
                                                        NAMED(hipErrorIllegalAddress),
                                                        NAMED(hipErrorInvalidConfiguration),
                                                        NAMED(hipErrorNoBinaryForGpu),
                                                        NAMED(hipErrorInvalidImage),
                                                        NAMED(hipErrorCooperativeLaunchTooLarge),
                                                        NAMED(hipErrorStreamCaptureUnsupported),
                                                        NAMED(hipErrorStreamCaptureInvalidated)};
  return kNames.contains(error) ? kNames.at(error) : nullptr;
}

}  // namespace

State& state() {
  static State* const kState = new_state();
  return *kState;
}

hipError_t call(const Work& body) {
  const std::scoped_lock lock(state().mutex);
  try {
    require(!state().devices.empty(), hipErrorNoDevice);
    body();
    return hipSuccess;
  } catch (const Refusal& refusal) {
    return this_thread.last_error = refusal.error;
  }
}

}  // namespace lanes

using namespace lanes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
hipError_t hipInit(unsigned) {
  return call([] {});
}
hipError_t hipGetLastError() { return std::exchange(this_thread.last_error, hipSuccess); }

hipError_t hipDeviceSynchronize() {
  return call([&] {
    note_unsafe_call();
    for (const auto& queue : state().queues) queue->run_to(queue->end());
  });
}

hipError_t hipRuntimeGetVersion(int* version) {
  return call([&] { *version = is_rocm_6_1() ? 60'100'000 : 70'000'000; });
}

hipError_t hipDrvGetErrorName(hipError_t error, const char** name) {
  *name = name_of(error);
  return *name != nullptr ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipDrvGetErrorString(hipError_t, const char** text) {
  *text = "from the emulator";
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  return call([&] { *count = static_cast<int>(state().devices.size()); });
}

hipError_t hipGetDevice(int* device) {
  return call([&] { *device = this_thread.device; });
}

hipError_t hipSetDevice(int device) {
  return call([&] {
    chip_of(device);
    this_thread.device = device;
  });
}

hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) {
  return call([&] {
    chip_of(ordinal);
    *device = ordinal;
  });
}

hipError_t hipDeviceGetName(char* name, int capacity, hipDevice_t device) {
  return call([&] {
    std::strncpy(name, ("Emulated " + std::string(chip_of(device).architecture)).c_str(), capacity);
  });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  return call([&] {
    const Chip& chip = chip_of(device);
    *properties = {};
    std::ranges::copy(chip.features,
                      std::ranges::copy(chip.architecture, properties->gcnArchName).out);
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  return call([&] {
    const std::map<hipDeviceAttribute_t, int> values{
        {hipDeviceAttributeCooperativeLaunch, 1},
        {hipDeviceAttributeL2CacheSize, 64 << 10},
        {hipDeviceAttributeMaxSharedMemoryPerBlock, chip_of(device).lds_bytes},
        {hipDeviceAttributeMemoryPoolsSupported, 1},
        {hipDeviceAttributeMultiprocessorCount, kComputeUnits},
        {hipDeviceAttributeWarpSize, chip_of(device).wave_size}};
    require(values.contains(attribute));
    *value = values.at(attribute);
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
