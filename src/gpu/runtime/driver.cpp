#include "gpu/runtime/driver.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "gpu/runtime/scope.hpp"

namespace fp8rt::gpu::runtime {

template <class... Parameters, class... Arguments>
void RuntimeDriver::call(const char* action, Result (*function)(Parameters...),
                         Arguments... arguments) const {
  const RelaxedContext scope(library_, context_);
  library_.check(function(arguments...), action);
}

/// For destructors. They fail only after a fork, a fatal error or the driver's own exit, and in
/// each case there is nothing left to free. Making the GPU current can also fail for want of
/// memory, which may pass, so that gets a second try.
template <class... Parameters, class... Arguments>
void RuntimeDriver::quietly(Result (*function)(Parameters...),
                            Arguments... arguments) const noexcept {
  for (int attempt = 0; attempt < 2 && !is_forked(); ++attempt) {
    try {
      const RelaxedContext scope(library_, context_);
      if (function(arguments...) != kSuccess) library_.forget_failure();
      return;
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

/// The default pool belongs to the whole process, and gives all its memory back at every wait.
void RuntimeDriver::create_pool(int has_pools) {
  const RelaxedContext scope(library_, context_);
  if (library_.attribute_of(library_.handle_of_device(ordinal_), has_pools) == 0) return;
  const PoolProperties properties{.allocation_type = kPinnedAllocation,
                                  .location_type = kDeviceLocation,
                                  .location_id = ordinal_};
  library_.check(library_.pool_create(&pool_, &properties), "create a memory pool");
  u64 threshold = kept_scratch_bytes();
  library_.check(library_.pool_set(pool_, kReleaseThreshold, &threshold), "set up the memory pool");
}

RuntimeDriver::RuntimeDriver(const Library& library, int ordinal, Context context, const Log& log)
    : ordinal_(ordinal),
      context_(context),
      device_(library.describe_device(ordinal)),
      library_(library) {
  log.write(FP8RT_LOG_INFO, "found ", library.release, ", with ", device_.label, ", ",
            device_.traits.name);
}

RuntimeDriver::~RuntimeDriver() {
  if (pool_ != nullptr) quietly(library_.pool_destroy, pool_);
}

Address RuntimeDriver::allocate(u64 bytes) {
  const RelaxedContext scope(library_, context_);
  Address address = 0;
  const Result result = library_.allocate(&address, std::max<u64>(bytes, 1));
  if (result != kSuccess) {
    library_.report(result, concat("allocate ", bytes, " bytes on ", device_.label));
  }
  return address;
}

// Freeing waits for queued work itself. Waiting for the device would ruin a capture in any mode.
void RuntimeDriver::release(Address address) noexcept { quietly(library_.free, address); }

Address RuntimeDriver::allocate_scratch(u64 bytes, Stream stream) {
  if (pool_ == nullptr) {
    unsupported(device_.label, " has no stream-ordered memory, so this call needs a workspace; ",
                "fp8rt_plan_workspace gives its size");
  }
  const RelaxedContext scope(library_, context_);
  Address address = 0;
  const Result result = library_.allocate_async(&address, bytes, pool_, handle_of(stream));
  // Early releases of HIP report success for a pool that is out of memory.
  if (result != kSuccess || address == 0) {
    library_.report(result != kSuccess ? result : kOutOfMemory,
                    concat("allocate ", bytes, " bytes of scratch on ", device_.label));
  }
  return address;
}

void RuntimeDriver::release_scratch(Address address, Stream stream) noexcept {
  quietly(library_.free_async, address, handle_of(stream));
}

Address RuntimeDriver::allocate_replay_counter(Stream stream) {
  if (capture_of(stream).id == 0) return 0;
  const CurrentContext scope(library_, context_);
  return counter_pool().new_replay_counter(handle_of(stream));
}

bool RuntimeDriver::can_reach(Extent extent) const {
  if (extent.first == extent.end) return true;
  const RelaxedContext scope(library_, context_);
  for (Address next = extent.first; next < extent.end;) {
    const std::optional<Address> end = end_of_reachable_range(next);
    if (!end) return false;
    if (*end <= next) break;
    next = *end;
  }
  // A range may be reserved and only partly mapped.
  return end_of_reachable_range(extent.end - 1).has_value();
}

void RuntimeDriver::copy_to_device(Address to, const void* from, u64 bytes, Stream stream) {
  call("copy to the GPU", library_.copy_to_device, to, from, bytes, handle_of(stream));
}

void RuntimeDriver::copy_to_host(void* to, Address from, u64 bytes, Stream stream) {
  call("copy from the GPU", library_.copy_to_host, to, from, bytes, handle_of(stream));
}

Stream RuntimeDriver::create_stream() {
  StreamHandle stream = nullptr;
  call("create a stream", library_.stream_create, &stream, u32{kNonBlocking});
  return reinterpret_cast<Stream>(stream);
}

void RuntimeDriver::destroy_stream(Stream stream) noexcept {
  quietly(library_.stream_destroy, handle_of(stream));
}

void RuntimeDriver::synchronize(Stream stream) {
  call("wait for the stream", library_.stream_synchronize, handle_of(stream));
}

EventHandle RuntimeDriver::create_event() {
  EventHandle event = nullptr;
  call("create an event", library_.event_create, &event, 0U);
  return event;
}

void RuntimeDriver::destroy_event(EventHandle event) noexcept {
  quietly(library_.event_destroy, event);
}

void RuntimeDriver::record_event(EventHandle event, Stream stream) {
  call("record the event", library_.event_record, event, handle_of(stream));
}

void RuntimeDriver::wait_for_event(EventHandle event, Stream stream) {
  call("make the stream wait", library_.stream_wait, handle_of(stream), event, 0U);
}

void RuntimeDriver::synchronize_event(EventHandle event) {
  call("wait for the event", library_.event_synchronize, event);
}

double RuntimeDriver::seconds_between(EventHandle start, EventHandle end) {
  float milliseconds = 0;
  call("time the events", library_.event_elapsed, &milliseconds, start, end);
  return static_cast<double>(milliseconds) / 1000;
}

Capture RuntimeDriver::capture_of(Stream stream) const {
  const CurrentContext scope(library_, context_);
  int status = kNotCapturing;
  u64 id = 0;
  const Result result =
      library_.capture_info(handle_of(stream), &status, &id, nullptr, nullptr, nullptr);
  // Using the default stream now would join, and ruin, the capture of a blocking stream.
  if (result == kCaptureImplicit) {
    library_.forget_failure();
    return {true, 0};
  }
  library_.check(result, "examine the stream");
  return {status != kNotCapturing, status == kCapturing ? id : 0};
}

void RuntimeDriver::begin_capture(Stream stream) {
  call("begin recording", library_.begin_capture, handle_of(stream), kRelaxedCapture);
}

GraphHandle RuntimeDriver::end_capture(Stream stream) {
  const RelaxedContext scope(library_, context_);
  Recording recording = nullptr;
  library_.check(library_.end_capture(handle_of(stream), &recording), "end the recording");
  GraphHandle graph = nullptr;
  const Result result = library_.graph_instantiate(&graph, recording, 0);
  library_.recording_destroy(recording);
  library_.check(result, "make a graph of the recording");
  return graph;
}

void RuntimeDriver::abandon_capture(Stream stream) noexcept {
  Recording recording = nullptr;
  quietly(library_.end_capture, handle_of(stream), &recording);
  if (recording != nullptr) quietly(library_.recording_destroy, recording);
}

void RuntimeDriver::launch_graph(GraphHandle graph, Stream stream) {
  call("launch the graph", library_.graph_launch, graph, handle_of(stream));
}

void RuntimeDriver::destroy_graph(GraphHandle graph) noexcept {
  if (const auto wait = library_.wait_for_graphs()) quietly(wait);
  quietly(library_.graph_destroy, graph);
}

void RuntimeDriver::with_device(const std::function<void()>& work) const {
  const RelaxedContext scope(library_, context_);
  work();
}

}  // namespace fp8rt::gpu::runtime
