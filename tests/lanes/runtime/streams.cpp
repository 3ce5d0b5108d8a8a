// Streams, events and graphs. A graph is its work in the order of recording, which keeps every
// dependency.
#include <cstdlib>

#include "state.hpp"

struct ihipEvent_t {
  std::shared_ptr<lanes::Queue> queue;
  size_t position = 0;
  std::shared_ptr<double> milliseconds;
  std::shared_ptr<lanes::Capture> capture;
};

struct ihipGraph {
  std::vector<lanes::Work> work;
};

struct hipGraphExec {
  std::shared_ptr<std::vector<lanes::Work>> work;
};

struct hipUserObject {
  std::shared_ptr<void> owned;
};

namespace lanes {
namespace {

[[noreturn]] void ruin(Capture& capture, hipError_t error) {
  capture.is_ruined = true;
  throw Refusal(error);
}

void wait_for(Queue& queue, size_t position) {
  note_unsafe_call();
  queue.run_to(position);
  require(!state().has_faulted, hipErrorIllegalAddress);
}

}  // namespace

void Queue::run_to(size_t position) {
  while (done < position) {
    const Work next = std::move(work.front());
    work.pop_front();
    ++done;
    next();
  }
}

void Queue::add(Work more) {
  if (capture) {
    require(!capture->is_ruined, hipErrorStreamCaptureInvalidated);
    capture->work.push_back(std::move(more));
  } else {
    work.push_back(std::move(more));
  }
}

const std::shared_ptr<Queue>& queue_of(hipStream_t stream) {
  const auto& queues = state().queues;
  if (stream <= hipStreamPerThread) return queues[this_thread.device];
  const auto found =
      std::ranges::find(queues, reinterpret_cast<Queue*>(stream), &std::shared_ptr<Queue>::get);
  require(found != queues.end() && (*found)->device == this_thread.device, hipErrorInvalidHandle);
  return *found;
}

void note_unsafe_call() {
  if (this_thread.mode == hipStreamCaptureModeRelaxed) return;
  for (const auto& queue : state().queues) {
    if (queue->capture && queue->capture->mode == hipStreamCaptureModeGlobal) {
      ruin(*queue->capture, hipErrorStreamCaptureUnsupported);
    }
  }
}

}  // namespace lanes

using namespace lanes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return call([&] {
    require(flags == hipStreamNonBlocking);
    state().queues.push_back(std::make_shared<Queue>(this_thread.device));
    *stream = reinterpret_cast<hipStream_t>(state().queues.back().get());
  });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return call([&] {
    const std::shared_ptr<Queue> queue = queue_of(stream);
    queue->run_to(queue->end());
    std::erase(state().queues, queue);
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return call([&] {
    Queue& queue = *queue_of(stream);
    if (queue.capture) ruin(*queue.capture, hipErrorStreamCaptureUnsupported);
    wait_for(queue, queue.end());
  });
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  return call([&] { *event = new ihipEvent_t; });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return call([&] { delete event; });
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return call([&] {
    const std::shared_ptr<Queue>& queue = queue_of(stream);
    const auto time = std::make_shared<double>();
    queue->add([time] { *time = state().milliseconds; });
    *event = {queue, queue->end(), time, queue->capture};
  });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  return call([&] {
    Queue& queue = *queue_of(stream);
    if (event->capture) {
      require(event->capture->origin != nullptr, hipErrorCapturedEvent);
      require(!queue.capture || queue.capture == event->capture, hipErrorStreamCaptureMerge);
      queue.capture = event->capture;
    } else if (event->queue) {
      if (queue.capture) ruin(*queue.capture, hipErrorStreamCaptureIsolation);
      queue.add([mark = *event] { mark.queue->run_to(mark.position); });
    }
  });
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  return call([&] {
    if (event->capture) ruin(*event->capture, hipErrorCapturedEvent);
    if (event->queue && event->queue->capture) ruin(*event->queue->capture, hipErrorCapturedEvent);
    if (event->queue) wait_for(*event->queue, event->position);
  });
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  return call([&] {
    for (const ihipEvent_t* event : {start, end}) {
      require(event->queue && !event->capture, hipErrorInvalidHandle);
      require(event->queue->done >= event->position, hipErrorNotReady);
    }
    *milliseconds = static_cast<float>(*end->milliseconds - *start->milliseconds);
  });
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, this_thread.mode); });
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return call([&] {
    static unsigned long long last_id = 0;
    require(stream != nullptr, hipErrorStreamCaptureUnsupported);
    Queue& queue = *queue_of(stream);
    require(!queue.capture, hipErrorIllegalState);
    queue.capture = std::make_shared<Capture>(++last_id, mode, &queue);
  });
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return call([&] {
    const std::shared_ptr<Capture> capture = queue_of(stream)->capture;
    require(capture && capture->origin == queue_of(stream).get(), hipErrorIllegalState);
    for (const auto& queue : state().queues) {
      if (queue->capture == capture) queue->capture = nullptr;
    }
    capture->origin = nullptr;
    require(!capture->is_ruined, hipErrorStreamCaptureInvalidated);
    *graph = new ihipGraph{std::move(capture->work)};
  });
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t**, size_t*) {
  return call([&] {
    Capture* capture = queue_of(stream)->capture.get();
    *status = hipStreamCaptureStatusNone;
    if (capture == nullptr) return;
    *status = capture->is_ruined ? hipStreamCaptureStatusInvalidated : hipStreamCaptureStatusActive;
    *id = capture->id;
    if (graph != nullptr) *graph = reinterpret_cast<hipGraph_t>(capture);
  });
}

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* pointer, hipHostFn_t destroy,
                               unsigned count, unsigned flags) {
  return call([&] {
    require(count == 1 && flags == hipUserObjectNoDestructorSync);
    *object = new hipUserObject{{pointer, destroy}};
  });
}

hipError_t hipUserObjectRelease(hipUserObject_t object, unsigned) {
  return call([&] { delete object; });
}

// Only for a graph that is recording. As a part of its work, the object lasts while that can run.
hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags) {
  return call([&] {
    require(count == 1 && flags == hipGraphUserObjectMove);
    reinterpret_cast<Capture*>(graph)->work.emplace_back([owned = object->owned] {});
    delete object;
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  return call([&] { delete graph; });
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* ready, hipGraph_t graph,
                                        unsigned long long) {
  return call([&] { *ready = new hipGraphExec{std::make_shared<std::vector<Work>>(graph->work)}; });
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  return call([&] {
    queue_of(stream)->add([all = graph->work] {
      state().only_keeps_time = std::getenv("FP8RT_LANES_SKIP_REPLAYS") != nullptr;
      for (const Work& work : *all) work();
      state().only_keeps_time = false;
    });
  });
}

hipError_t hipGraphExecDestroy(hipGraphExec_t graph) {
  return call([&] {
    if (is_rocm_6_1()) graph->work->clear();
    delete graph;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
