#include "gpu/graph.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "core/error.hpp"

namespace fp8rt::gpu {
namespace {

class GpuGraph;

/// Apart from `recordings()`, whose first use allocates, so that destroying a stream never does.
constinit std::atomic<bool> any_recording = false;

/// Whoever removes a graph from here is the one to end its capture.
struct Recordings {
  struct Entry {
    GpuGraph* graph;
    Driver* driver;
    Stream origin;
    u64 capture;
  };

  std::mutex mutex;
  std::vector<Entry> entries;

  template <class Predicate>
  bool remove(Predicate predicate) {
    const bool removed = std::erase_if(entries, predicate) != 0;
    any_recording = !entries.empty();
    return removed;
  }
};

/// Never destroyed, since a handle may be destroyed during exit.
Recordings& recordings() {
  static auto* const kAll = new Recordings;
  return *kAll;
}

class GpuGraph final : public Graph {
 public:
  GpuGraph(std::shared_ptr<Driver> driver, Stream stream)
      : driver_(std::move(driver)), origin_(stream) {
    driver_->check_usable();
    if (driver_->is_default(stream)) {
      invalid("stream is ", stream, ", but a graph cannot record the default stream");
    }
    Recordings& all = recordings();
    const std::scoped_lock lock(all.mutex);
    if (driver_->capture_of(stream).active) {
      invalid("stream ", Hex{stream}, " is already recording a graph");
    }
    driver_->begin_capture(stream);
    try {
      all.entries.push_back({this, driver_.get(), stream, driver_->capture_of(stream).id});
    } catch (...) {
      driver_->abandon_capture(stream);
      throw;
    }
    any_recording = true;
  }

  ~GpuGraph() override {
    if (stop_recording()) driver_->abandon_capture(origin_);
    if (handle_ != nullptr) driver_->destroy_graph(handle_);
  }

  void end() override {
    driver_->check_usable();
    const std::scoped_lock lock(mutex_);
    if (handle_ != nullptr) invalid("the graph has already ended");
    if (!stop_recording()) invalid("the graph's recording failed, or its stream was destroyed");
    try {
      handle_ = driver_->end_capture(origin_);
    } catch (...) {
      driver_->abandon_capture(origin_);  // It may have failed before it reached the stream.
      throw;
    }
  }

  void launch(Stream stream) override {
    if (driver_->capture_of(stream).active) {
      invalid("stream ", Hex{stream}, " is recording, and a graph cannot be launched into one");
    }
    // The vendors' graphs are not safe to launch from two threads at once.
    const std::scoped_lock lock(mutex_);
    if (handle_ == nullptr) invalid("the graph cannot be launched before its recording has ended");
    driver_->launch_graph(handle_, stream);
  }

  void retain(std::shared_ptr<const void> resource) override {
    const std::scoped_lock lock(mutex_);
    resources_.push_back(std::move(resource));
  }

 private:
  bool stop_recording() {
    Recordings& all = recordings();
    const std::scoped_lock lock(all.mutex);
    return all.remove([&](const Recordings::Entry& entry) { return entry.graph == this; });
  }

  std::shared_ptr<Driver> driver_;
  Stream origin_;
  std::mutex mutex_;
  GraphHandle handle_ = nullptr;
  std::vector<std::shared_ptr<const void>> resources_;
};

Graph* graph_of(u64 capture) {
  if (capture == 0) return nullptr;
  Recordings& all = recordings();
  const std::scoped_lock lock(all.mutex);
  const auto found = std::ranges::find(all.entries, capture, &Recordings::Entry::capture);
  return found != all.entries.end() ? found->graph : nullptr;
}

bool is_origin_of_recording(Stream stream) {
  Recordings& all = recordings();
  const std::scoped_lock lock(all.mutex);
  return std::ranges::count(all.entries, stream, &Recordings::Entry::origin) != 0;
}

class GpuEvent final : public Event {
 public:
  explicit GpuEvent(std::shared_ptr<Driver> driver)
      : driver_(std::move(driver)), handle_(driver_->create_event()) {}
  ~GpuEvent() override { driver_->destroy_event(handle_); }

  void record(Stream stream) override {
    const Capture capture = driver_->capture_of(stream);
    driver_->record_event(handle_, stream);
    stream_ = stream;
    our_capture_ = graph_of(capture.id) != nullptr ? capture.id : 0;
    state_ = capture.active ? State::captured : State::recorded;
  }

  void make_wait(Stream stream) const override {
    if (state() != State::fresh) driver_->wait_for_event(handle_, stream);
  }

  void synchronize() const override {
    const State now = state();
    // The driver would refuse too, but it would also ruin the capture.
    if (now == State::captured) {
      invalid("the event was last recorded into a graph, where only a stream can wait for it");
    }
    if (now != State::recorded) return;
    if (driver_->device().traits.is_amd() && is_origin_of_recording(stream_)) {
      unsupported(
          "the event's stream is now recording a graph, which HIP would abandon; wait "
          "before the recording begins or after it ends");
    }
    driver_->synchronize_event(handle_);
  }

  double seconds_since(const Event& start) const override {
    const auto& first = dynamic_cast<const GpuEvent&>(start);
    if (first.state_ != State::recorded || state_ != State::recorded) {
      invalid(first.state_ != State::recorded ? "start" : "end",
              " has no time: it was never recorded, or only in a graph");
    }
    first.synchronize();
    synchronize();
    return driver_->seconds_between(first.handle_, handle_);
  }

 private:
  enum class State : u8 { fresh, recorded, captured };

  /// Once its recording has ended, a captured event marks no work, and the driver rejects it.
  State state() const {
    const u64 capture = our_capture_;
    return capture != 0 && graph_of(capture) == nullptr ? State::fresh : state_.load();
  }

  std::shared_ptr<Driver> driver_;
  EventHandle handle_;
  std::atomic<State> state_ = State::fresh;
  std::atomic<Stream> stream_ = 0;
  std::atomic<u64> our_capture_ = 0;
};

}  // namespace

std::unique_ptr<Event> make_event(std::shared_ptr<Driver> driver) {
  return std::make_unique<GpuEvent>(std::move(driver));
}

std::unique_ptr<Graph> begin_recording(std::shared_ptr<Driver> driver, Stream stream) {
  return std::make_unique<GpuGraph>(std::move(driver), stream);
}

Graph* find_recording(const Driver& driver, Stream stream) {
  return any_recording ? graph_of(driver.capture_of(stream).id) : nullptr;
}

void abandon_recording(Stream stream) noexcept {
  if (!any_recording) return;
  Recordings& all = recordings();
  const std::scoped_lock lock(all.mutex);
  const auto found = std::ranges::find(all.entries, stream, &Recordings::Entry::origin);
  if (found == all.entries.end()) return;
  found->driver->abandon_capture(stream);
  all.remove([&](const Recordings::Entry& entry) { return entry.origin == stream; });
}

}  // namespace fp8rt::gpu
