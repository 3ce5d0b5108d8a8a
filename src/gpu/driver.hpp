// The calls that differ between GPU vendors, for one device. All else in the back end is shared.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/tensor_map.h"
#include "core/backend.hpp"
#include "core/settings.hpp"
#include "gpu/sequence.hpp"
#include "gpu/traits.hpp"
#include "jit/compiler.hpp"

namespace fp8rt::gpu {

// The vendor's handles.
using Function = struct OpaqueFunction*;
using EventHandle = struct OpaqueEvent*;
using GraphHandle = struct OpaqueGraph*;  ///< Ready to launch.

struct Device {
  std::string label;  ///< "cuda:0".
  u64 memory_bytes = 0;
  Traits traits;  ///< Of the whole GPU, before the caller's limit.
};

struct Capture {
  bool active = false;
  u64 id = 0;  ///< Shared by every stream that joined the capture. 0 if it has already failed.
};

struct Counters {
  Address address = 0;
  bool is_scratch = false;  ///< To be released once the launches are queued.
};

/// Each call makes the device current and restores what was there, and disturbs no capture on any
/// stream but the one that it is given. In a child of the process that opened the GPU, the noexcept
/// calls do nothing and the others fail.
class Driver : public Pinned {
 public:
  virtual const Device& device() const = 0;
  virtual std::unique_ptr<jit::Compiler> make_compiler(const Settings& settings) const = 0;
  /// Fails after a fork. Call it before taking a lock that a vanished thread might hold.
  virtual void check_usable() const = 0;

  // As in Backend.
  virtual Address allocate(u64 bytes) = 0;
  virtual void release(Address address) noexcept = 0;
  virtual Address allocate_scratch(u64 bytes, Stream stream) = 0;
  virtual void release_scratch(Address address, Stream stream) noexcept = 0;
  virtual Address allocate_replay_counter(Stream stream) = 0;
  virtual bool can_reach(Extent extent) const = 0;

  /// These only queue the copy.
  virtual void copy_to_device(Address to, const void* from, u64 bytes, Stream stream) = 0;
  virtual void copy_to_host(void* to, Address from, u64 bytes, Stream stream) = 0;

  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;
  virtual void synchronize(Stream stream) = 0;
  /// Whether the value is one of the vendor's names for a default stream.
  virtual bool is_default(Stream stream) const = 0;

  virtual EventHandle create_event() = 0;
  virtual void destroy_event(EventHandle event) noexcept = 0;
  virtual void record_event(EventHandle event, Stream stream) = 0;
  virtual void wait_for_event(EventHandle event, Stream stream) = 0;
  virtual void synchronize_event(EventHandle event) = 0;
  virtual double seconds_between(EventHandle start, EventHandle end) = 0;

  virtual Capture capture_of(Stream stream) const = 0;
  /// Any thread may end or abandon the capture.
  virtual void begin_capture(Stream stream) = 0;
  /// The capture is over even if this fails.
  virtual GraphHandle end_capture(Stream stream) = 0;
  virtual void abandon_capture(Stream stream) noexcept = 0;
  virtual void launch_graph(GraphHandle graph, Stream stream) = 0;
  virtual void destroy_graph(GraphHandle graph) noexcept = 0;

  /// The function may use all the shared memory that a block can have. It stays loaded for good,
  /// since nothing tells when another library's graph is done with it.
  virtual Function load(const std::string& binary, const std::string& entry_point) = 0;
  /// `params` is the kernel's one argument.
  virtual void launch(Function function, const Geometry& geometry, const void* params,
                      Stream stream) = 0;
  /// Calls `work` as the other calls run, for a library that acts on the current device.
  virtual void with_device(const std::function<void()>& work) const = 0;
  /// Those of common/counters.h, for launches on `stream` now. Only where Traits::has_counters.
  virtual Counters counters(Stream stream) = 0;
  /// As in Sequence.
  virtual TensorMap tensor_map(const Matrix& matrix, int box_rows, int box_bytes,
                               int rank) const = 0;
};

}  // namespace fp8rt::gpu
