// Streams, events and graphs. In each handle the context comes first, so that it is released last.
#include "api/handles.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

struct fp8rt_stream : Pinned {
  explicit fp8rt_stream(std::shared_ptr<Context> owner)
      : context(std::move(owner)), value(context->backend().create_stream()) {}
  ~fp8rt_stream() override { context->backend().destroy_stream(value); }

  std::shared_ptr<Context> context;
  Stream value;
};

struct fp8rt_event {
  std::shared_ptr<Context> context;
  std::unique_ptr<Event> event;
};

struct fp8rt_graph {
  std::shared_ptr<Context> context;
  std::unique_ptr<Graph> graph;
};

FP8RT_EXPORT fp8rt_status fp8rt_stream_create(fp8rt_context* context, fp8rt_stream** stream,
                                              fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("stream", stream, [&] { return fp8rt_stream(context_of(context)); });
  });
}

FP8RT_EXPORT uint64_t fp8rt_stream_value(const fp8rt_stream* stream) {
  return stream != nullptr ? stream->value : 0;
}

FP8RT_EXPORT void fp8rt_stream_destroy(fp8rt_stream* stream) { delete stream; }

FP8RT_EXPORT fp8rt_status fp8rt_synchronize(fp8rt_context* context, uint64_t stream,
                                            fp8rt_error* error) {
  return guard(__func__, error, [&] { context_of(context)->backend().synchronize(stream); });
}

FP8RT_EXPORT fp8rt_status fp8rt_event_create(fp8rt_context* context, fp8rt_event** event,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("event", event, [&] {
      const auto& owner = context_of(context);
      return fp8rt_event{owner, owner->backend().create_event()};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_event_record(fp8rt_event* event, uint64_t stream,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] { required("event", event).event->record(stream); });
}

FP8RT_EXPORT fp8rt_status fp8rt_event_wait(const fp8rt_event* event, uint64_t stream,
                                           fp8rt_error* error) {
  return guard(__func__, error, [&] { required("event", event).event->make_wait(stream); });
}

FP8RT_EXPORT fp8rt_status fp8rt_event_synchronize(const fp8rt_event* event, fp8rt_error* error) {
  return guard(__func__, error, [&] { required("event", event).event->synchronize(); });
}

FP8RT_EXPORT fp8rt_status fp8rt_event_elapsed(const fp8rt_event* start, const fp8rt_event* end,
                                              double* seconds, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    if (required("start", start).context != required("end", end).context) {
      invalid("end belongs to another context than start");
    }
    double& elapsed = required("seconds", seconds);
    elapsed = end->event->seconds_since(*start->event);
  });
}

FP8RT_EXPORT void fp8rt_event_destroy(fp8rt_event* event) { delete event; }

FP8RT_EXPORT fp8rt_status fp8rt_graph_begin(fp8rt_context* context, uint64_t stream,
                                            fp8rt_graph** graph, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("graph", graph, [&] {
      const auto& owner = context_of(context);
      return fp8rt_graph{owner, owner->backend().begin_graph(stream)};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_graph_end(fp8rt_graph* graph, fp8rt_error* error) {
  return guard(__func__, error, [&] { required("graph", graph).graph->end(); });
}

FP8RT_EXPORT fp8rt_status fp8rt_graph_launch(fp8rt_graph* graph, uint64_t stream,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] {
    Graph& self = *required("graph", graph).graph;
    Graph* outer = graph->context->backend().recording_graph(stream);
    self.launch(stream);
    self.renewals().apply(outer != nullptr ? &outer->renewals() : nullptr);
  });
}

FP8RT_EXPORT void fp8rt_graph_destroy(fp8rt_graph* graph) { delete graph; }
