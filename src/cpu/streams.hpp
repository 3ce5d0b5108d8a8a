// Streams, events and graphs. Work on the CPU is finished when its call returns, so a stream is
// only a name under which work can be recorded instead.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "core/backend.hpp"

namespace fp8rt::cpu {

class Streams : public Pinned {
 public:
  Stream create();
  void destroy(Stream stream) noexcept;

  std::unique_ptr<Event> create_event();
  std::unique_ptr<Graph> begin_graph(Stream stream);

  /// The graph that is recording `stream`, or null.
  Graph* recording(Stream stream) const;

  /// Adds `work` to the graph that is recording `stream`, or else does it now.
  void submit(Stream stream, std::function<void()> work);

  /// Invalid for another context's stream, whose graph would miss the work.
  void check_not_foreign(Stream stream) const;

  /// Invalid if `stream` is recording. `action` says what cannot be done then, as "an upload".
  void check_can_wait(Stream stream, const char* action) const;

 private:
  class CpuEvent;
  class CpuGraph;

  CpuGraph* find(Stream stream) const;
  void stop_recording(const CpuGraph& graph);

  // The maps, and the events and graphs of these streams, are guarded by fork_safe_mutex.
  std::map<Stream, CpuGraph*> streams_;  ///< Each with the graph that is recording it, or null.
  std::map<u64, CpuGraph*> recordings_;  ///< By a number that events can safely outlive.
  std::atomic<bool> any_recording_ = false;
};

}  // namespace fp8rt::cpu
