#include "gpu/cuda/counter_pool.hpp"

#include <algorithm>
#include <map>

#include "common/counters.h"
#include "gpu/runtime/scope.hpp"

namespace fp8rt::gpu::cuda {
namespace {

constexpr u64 kSetBytes = kCounterWords * sizeof(u32);

}  // namespace

CounterPool& CounterPool::of(const Library& cuda, Context context) {
  u64 id = 0;
  cuda.check(cuda.context_id(context, &id), "identify the GPU's context");
  static std::mutex mutex;
  // Never destroyed, since the driver may release a graph during exit.
  static auto* const kPools = new std::map<u64, CounterPool>;
  const std::scoped_lock lock(mutex);
  return kPools->try_emplace(id, cuda).first->second;
}

CounterPool::CounterPool(const Library& cuda) : cuda_(cuda), graphs_(1) {
  streams_.memory = allocate_zeros(2);
  graphs_.front().memory = streams_.memory + kSetsPerChunk * kSetBytes;
}

Address CounterPool::counters_for(StreamHandle stream) {
  int status = kNotCapturing;
  u64 id = 0;
  Recording graph = nullptr;
  cuda_.check(cuda_.capture_info(stream, &status, &id, &graph, nullptr, nullptr),
              "examine the stream");
  if (status == kCapturing) return for_graph(graph, id, stream);
  cuda_.check(cuda_.stream_id(stream, &id), "identify the stream");
  return for_stream(id);
}

template <class Set>
Address CounterPool::Chunk<Set>::counters_of(const Set& set) const {
  return memory + static_cast<u64>(&set - sets.data()) * kSetBytes;
}

/// On a stream of its own, since the caller's may be recording or have hours of work queued.
Address CounterPool::allocate_zeros(size_t chunks) const {
  const RelaxedCapture relaxed(cuda_);
  const u64 bytes = chunks * kSetsPerChunk * kSetBytes;
  Address memory = 0;
  cuda_.check(cuda_.allocate(&memory, bytes), "allocate the kernels' counters");
  StreamHandle stream = nullptr;
  Result result = cuda_.stream_create(&stream, kNonBlocking);
  if (result == kSuccess) {
    result = cuda_.set_bytes(memory, 0, bytes, stream);
    if (result == kSuccess) result = cuda_.stream_synchronize(stream);
    cuda_.stream_destroy(stream);
  }
  if (result != kSuccess) cuda_.free(memory);
  cuda_.check(result, "clear the kernels' counters");
  return memory;
}

Address CounterPool::for_stream(u64 stream_id) {
  const std::scoped_lock lock(mutex_);
  auto& sets = streams_.sets;
  // Sets are taken in order, so the search ends at the first free one.
  auto* set = std::ranges::find_if(
      sets, [&](const StreamSet& each) { return each.stream_id.value_or(stream_id) == stream_id; });
  if (set == sets.end()) return 0;
  set->stream_id = stream_id;
  return streams_.counters_of(*set);
}

Address CounterPool::for_graph(Recording graph, u64 capture, StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  for (const Chunk<GraphSet>& chunk : graphs_) {
    for (const GraphSet& set : chunk.sets) {
      if (set.capture == capture && set.stream == stream) return chunk.counters_of(set);
    }
  }
  while (true) {
    for (Chunk<GraphSet>& chunk : graphs_) {
      for (GraphSet& set : chunk.sets) {
        if (set.capture != 0) continue;
        free_with(graph, set);
        set.capture = capture;
        set.stream = stream;
        return chunk.counters_of(set);
      }
    }
    std::list<Chunk<GraphSet>> more(1);
    more.front().memory = allocate_zeros(1);
    graphs_.splice(graphs_.begin(), more);
  }
}

/// The driver calls back once the graph, its copies and their replays are all gone.
void CounterPool::free_with(Recording graph, GraphSet& set) const {
  struct Lease {
    GraphSet* set = nullptr;  ///< Null unless the graph took it.
  };
  const HostFunction end = [](void* pointer) {
    const std::unique_ptr<Lease> ended(static_cast<Lease*>(pointer));
    if (ended->set != nullptr) ended->set->capture = 0;
  };
  auto owned = std::make_unique<Lease>();
  UserObject object = nullptr;
  cuda_.check(cuda_.user_object_create(&object, owned.get(), end, 1, kNoDestructorSync),
              "tie counters to the graph");
  Lease* lease = owned.release();
  const Result result = cuda_.graph_retain(graph, object, 1, kMoveUserObject);
  if (result != kSuccess) cuda_.user_object_destroy(object, 1);
  cuda_.check(result, "tie counters to the graph");
  lease->set = &set;
}

}  // namespace fp8rt::gpu::cuda
