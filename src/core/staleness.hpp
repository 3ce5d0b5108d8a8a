// Tells when nobody keeps a delayed scaler up. The host counts, so that the state stays as it is
// stored and a warm call needs no driver call for it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "common/types.h"

namespace fp8rt {

class Backend;
class Context;
class Event;
class Graph;

/// The quantizings that a delayed scaler's state has served since a call last changed it. All of a
/// context's handles over that state share one.
class ScaleAge {
 public:
  /// Far more microbatches than a step has.
  static constexpr i64 kLimit = 1024;

  ScaleAge(std::shared_ptr<Context> context, Address state)
      : context_(std::move(context)), state_(state) {}
  ~ScaleAge();

  bool is_stale() const { return served_.load(std::memory_order_relaxed) >= kLimit; }
  void add(i64 quantizings) { served_.fetch_add(quantizings, std::memory_order_relaxed); }
  void renew() { served_.store(0, std::memory_order_relaxed); }

 private:
  std::shared_ptr<Context> context_;
  Address state_;
  std::atomic<i64> served_ = 0;
};

/// What each launch of a graph does to the ages of its scalers.
class GraphAges {
 public:
  /// The ScalerView::stale_flag for a step that is about to be recorded.
  Address stale_flag(Context& context, const std::shared_ptr<ScaleAge>& age);
  void record_quantizing(const std::shared_ptr<ScaleAge>& age);
  void record_renewal(const std::shared_ptr<ScaleAge>& age);
  void record_launch_of(GraphAges& inner);

  /// Once the graph has ended, so that its first launch need not wait.
  void prepare(Backend& backend, u64 stream);
  /// Launches the graph that these belong to. Waits for the stream if a flag has to change.
  void launch(Graph& graph, Backend& backend, u64 stream);

 private:
  struct Flag;
  struct Effect {
    /// Read before the renewal. Inner graphs add theirs.
    std::vector<std::shared_ptr<Flag>> flags;
    bool renews = false;
    i64 quantizings = 0;  ///< After the last renewal.
  };

  void write_flags(Backend& backend, u64 stream);

  std::mutex mutex_;
  std::shared_ptr<Event> last_launch_;
  std::map<std::shared_ptr<ScaleAge>, Effect> effects_;
};

}  // namespace fp8rt
