// Streams, events and graphs, for programs that have no other GPU binding. The CPU has them too.
#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <utility>

#include "context.hpp"

namespace fp8rt::inline v1 {

/// It does not synchronize with the default stream.
class Stream : public detail::Owner<fp8rt_stream> {
 public:
  Stream() = default;
  using Owner::Owner;

  explicit Stream(const Context& context) { create_from(context, fp8rt_stream_create); }

  /// The integer that names it to C, and to the vendor's runtime.
  [[nodiscard]] std::uint64_t value() const { return StreamRef(*this).value(); }
};

class Event : public detail::Owner<fp8rt_event> {
 public:
  Event() = default;
  using Owner::Owner;

  explicit Event(const Context& context) { create_from(context, fp8rt_event_create); }

  void record(StreamRef stream = {}) {
    detail::call(fp8rt_event_record, checked(*this), stream.value());
  }

  /// Makes later work on `stream` wait for the event.
  void make_wait(StreamRef stream) const {
    detail::call(fp8rt_event_wait, checked(*this), stream.value());
  }

  /// Makes the calling thread wait for the event.
  void synchronize() const { detail::call(fp8rt_event_synchronize, checked(*this)); }

  /// Waits for both events.
  [[nodiscard]] std::chrono::duration<double> since(const Event& start) const {
    double seconds = 0;
    detail::call(fp8rt_event_elapsed, checked(start), checked(*this), &seconds);
    return std::chrono::duration<double>(seconds);
  }
};

/// Calls recorded with their addresses. It keeps alive the memory of theirs that the library owns.
class Graph : public detail::Owner<fp8rt_graph> {
 public:
  Graph() = default;
  using Owner::Owner;

  /// Records, instead of running, what `calls` puts on `stream`, which is not the default one. If
  /// `calls` throws, the recording is abandoned and the stream is usable again.
  template <std::invocable Calls>
  [[nodiscard]] static Graph record(const Context& context, StreamRef stream, Calls&& calls) {
    Graph graph = begin_recording(context, stream);
    std::forward<Calls>(calls)();
    graph.end_recording();
    return graph;
  }

  /// The halves of record, for calls that do not fit in one scope or one thread.
  [[nodiscard]] static Graph begin_recording(const Context& context, StreamRef stream) {
    Graph graph;
    graph.create_from(context, fp8rt_graph_begin, stream.value());
    return graph;
  }
  void end_recording() { detail::call(fp8rt_graph_end, checked(*this)); }

  void launch(StreamRef stream = {}) {
    detail::call(fp8rt_graph_launch, checked(*this), stream.value());
  }
};

}  // namespace fp8rt::inline v1
