// The state of a stand-in for libcuda. It enforces the driver's documented rules on contexts and
// captures, and fails on request, which a real GPU cannot be made to do.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace fp8rt::test {

struct FakeLaunch {
  CUlaunchConfig config;
  std::map<CUlaunchAttributeID, CUlaunchAttributeValue> attributes;
};

/// Plays the kernels, each of which it knows by its image up to the first zero byte.
class FakeDevice {
 public:
  virtual ~FakeDevice() = default;

  virtual CUresult run(const std::string& image, const CUlaunchConfig& config,
                       const void* params) = 0;
  /// A graph's kernels are not run. They only take this long.
  virtual double seconds_of(const std::string& image) = 0;
};

struct FakeThread {
  std::vector<CUcontext> context_stack;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

/// The thread is the one that loaded the library. Others may only load modules.
struct FakeCuda : FakeThread {
  // Set by tests.
  CUresult init_result = CUDA_SUCCESS;
  int version = 13000;
  int major = 9;  ///< Of the compute capability.
  bool compiles_ptx = true;
  bool refuses_grids = false;
  bool poisons = true;
  CUresult sticky_error = CUDA_SUCCESS;
  bool global_capture = false;   ///< Another library is capturing in global mode.
  FakeDevice* device = nullptr;  ///< With one, memory is real and events tell its time.

  // Read by tests.
  std::atomic<int> calls = 0;
  int ruined_captures = 0;
  int live_objects = 0;  ///< Allocations, pools, streams, events and graphs.
  int modules_loaded = 0;
  int queued_replays = 0;  ///< Launches of graphs since a stream was last synchronized.
  int most_queued_replays = 0;
  std::vector<FakeLaunch> launches;
  std::set<CUdeviceptr> tensor_map_addresses;
  std::map<CUstream, uint64_t> captures;
  std::map<CUdeviceptr, size_t> allocations;
  std::map<CUdeviceptr, size_t> counters;  ///< Not among the allocations or the live objects.
};

extern "C" FakeCuda* fake_cuda();

}  // namespace fp8rt::test
