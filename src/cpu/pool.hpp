#pragma once

#include <memory>

#include "core/backend.hpp"

namespace fp8rt::cpu {

/// Threads that help callers with their loops. They start when first needed, and sleep in between.
/// A caller always works on its own loop, so it finishes even if every helper is busy or absent.
class Pool : public Pinned {
 public:
  /// `threads` counts the caller.
  explicit Pool(int threads);
  ~Pool() override;

  int threads() const { return threads_; }

  /// How many threads are worth waking for work that takes one about this many processor cycles.
  int workers_for(double cycles) const;

  /// Calls `body(task, worker)` for each task in [0, tasks), in the contract's floating-point mode
  /// if the caller is in it. Calls that overlap in time have different workers, each less than
  /// `workers`. The body must not throw.
  template <class Body>
  void run(i64 tasks, int workers, const Body& body) {
    if (workers <= 1 || tasks <= 1) {
      for (i64 task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    share(tasks, workers, &body, [](const void* erased, i64 task, int worker) {
      (*static_cast<const Body*>(erased))(task, worker);
    });
  }

 private:
  using Call = void (*)(const void* body, i64 task, int worker);
  struct Loop;
  class Workers;

  void share(i64 tasks, int workers, const void* body, Call call);
  Workers* workers() noexcept;

  int threads_;
  std::unique_ptr<Workers> workers_;
  u64 generation_;  ///< Of the process in which `workers_` has its threads.
};

}  // namespace fp8rt::cpu
