// What the parts of the stand-in for libamdhip64 share. It is written against AMD's header, so it
// reads fp8rt's arguments as the real one would.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "../machine/chip.hpp"

namespace lanes {

using Work = std::function<void()>;

struct Capture;

/// Work runs as late as it may, when something waits for it, so that a missing wait shows.
struct Queue {
  int device = 0;
  std::deque<Work> work;
  size_t done = 0;
  std::shared_ptr<Capture> capture;

  size_t end() const { return done + work.size(); }
  void run_to(size_t position);
  /// Into the capture, if there is one.
  void add(Work more);
};

struct Capture {
  unsigned long long id = 0;
  hipStreamCaptureMode mode{};
  Queue* origin = nullptr;
  bool is_ruined = false;
  std::vector<Work> work;
};

struct State {
  std::mutex mutex;
  std::vector<const Chip*> devices;            ///< From $FP8RT_LANES.
  std::vector<std::shared_ptr<Queue>> queues;  ///< The first are the devices' default streams.
  bool has_faulted = false;
  bool only_keeps_time = false;  ///< Kernels move the clock and do not run.
  double milliseconds = 0;
};

State& state();

struct Thread {
  int device = 0;
  hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
  hipError_t last_error = hipSuccess;
};

inline thread_local Thread this_thread;

struct Refusal : std::exception {
  explicit Refusal(hipError_t reason) : error(reason) {}
  hipError_t error;
};

/// Runs the body of a call, which may throw a Refusal.
hipError_t call(const Work& body);

inline void require(bool condition, hipError_t otherwise = hipErrorInvalidValue) {
  if (!condition) throw Refusal(otherwise);
}

/// It must belong to the current device.
const std::shared_ptr<Queue>& queue_of(hipStream_t stream);

/// For a call that allocates, frees, loads or waits: it ruins any capture in global mode, unless
/// its own thread is in relaxed mode.
void note_unsafe_call();

/// That release frees a graph under its queued launches.
inline bool is_rocm_6_1() { return std::getenv("FP8RT_LANES_ROCM_6_1") != nullptr; }

}  // namespace lanes
