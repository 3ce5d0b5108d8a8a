// Tells when nobody keeps a delayed scaler up. The host counts calls, so that the state stays as it
// is stored. A graph's replays count themselves, as common/replay_counter.h says.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>

#include "common/replay_counter.h"

namespace fp8rt {

class Context;

/// The quantizings that a delayed scaler's state has served since a call last changed it. All of a
/// context's handles over that state share one.
class ScaleAge {
 public:
  ScaleAge(std::shared_ptr<Context> context, Address state)
      : context_(std::move(context)), state_(state) {}
  ~ScaleAge();

  bool is_stale() const { return served_.load(std::memory_order_relaxed) >= kStaleAge; }
  void add_call() { served_.fetch_add(1, std::memory_order_relaxed); }
  void renew() { served_.store(0, std::memory_order_relaxed); }

 private:
  std::shared_ptr<Context> context_;
  Address state_;
  std::atomic<u64> served_ = 0;
};

/// The scalers that a graph updates, and so keeps up for calls outside it.
class Renewals {
 public:
  void add(std::shared_ptr<ScaleAge> age) {
    const std::scoped_lock lock(mutex_);
    ages_.insert(std::move(age));
  }

  /// Follows a launch. `outer` belongs to a graph that has recorded it, or is null.
  void apply(Renewals* outer) {
    const std::scoped_lock lock(mutex_);
    for (const auto& age : ages_) {
      age->renew();
      if (outer != nullptr) outer->add(age);
    }
  }

 private:
  std::mutex mutex_;
  std::set<std::shared_ptr<ScaleAge>> ages_;
};

}  // namespace fp8rt
