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

}  // namespace

std::unique_ptr<Graph> begin_recording(std::shared_ptr<Driver> driver, Stream stream) {
  return std::make_unique<GpuGraph>(std::move(driver), stream);
}

Graph* find_recording(const Driver& driver, Stream stream) {
  return any_recording ? graph_of(driver.capture_of(stream).id) : nullptr;
}

bool is_our_recording(u64 capture) { return graph_of(capture) != nullptr; }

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
