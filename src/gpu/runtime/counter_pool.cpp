#include "gpu/runtime/counter_pool.hpp"

#include <algorithm>
#include <map>

#include "common/counters.h"
#include "common/replay_counter.h"
#include "gpu/runtime/scope.hpp"

namespace fp8rt::gpu::runtime {

CounterPool& CounterPool::of(const Library& library, u64 owner) {
  static std::mutex mutex;
  // Never destroyed, since the driver may release a graph during exit.
  static auto* const kPools = new std::map<std::pair<const Library*, u64>, CounterPool>;
  const std::scoped_lock lock(mutex);
  return kPools->try_emplace({&library, owner}, library).first->second;
}

CounterPool::CounterPool(const Library& library) : library_(library), graphs_(1) {
  streams_.memory = allocate_zeros(2);
  graphs_.front().memory = streams_.memory + kSetsPerChunk * kCounterBytes;
}

template <class Set>
Address CounterPool::Chunk<Set>::counters_of(const Set& set) const {
  return memory + static_cast<u64>(&set - sets.data()) * kCounterBytes;
}

/// On a stream of its own, since the caller's may be recording or have hours of work queued.
void CounterPool::clear(Address memory, u64 bytes) const {
  const RelaxedCapture relaxed(library_);
  StreamHandle stream = nullptr;
  Result result = library_.stream_create(&stream, kNonBlocking);
  if (result == kSuccess) {
    result = library_.set_bytes(memory, 0, bytes, stream);
    if (result == kSuccess) result = library_.stream_synchronize(stream);
    library_.stream_destroy(stream);
  }
  library_.check(result, "clear the kernels' counters");
}

Address CounterPool::allocate_zeros(size_t chunks) const {
  const RelaxedCapture relaxed(library_);
  const u64 bytes = chunks * kSetsPerChunk * kCounterBytes;
  Address memory = 0;
  library_.check(library_.allocate(&memory, bytes), "allocate the kernels' counters");
  try {
    clear(memory, bytes);
  } catch (...) {
    library_.free(memory);
    throw;
  }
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

Address CounterPool::for_graph(StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Lease> leased = lease(stream, stream);
  return leased ? leased->address : 0;
}

Address CounterPool::new_replay_counter(StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Lease> leased = lease(stream, nullptr);
  return leased ? leased->address + leased->set.replay_counters++ * sizeof(ReplayCounter) : 0;
}

std::optional<CounterPool::Lease> CounterPool::lease(StreamHandle stream, StreamHandle user) {
  int status = kNotCapturing;
  u64 capture = 0;
  Recording graph = nullptr;
  library_.check(library_.capture_info(stream, &status, &capture, &graph, nullptr, nullptr),
                 "examine the stream");
  if (status != kCapturing) return std::nullopt;
  for (Chunk<GraphSet>& chunk : graphs_) {
    for (GraphSet& set : chunk.sets) {
      if (set.capture == capture && set.stream == user &&
          set.replay_counters < kCounterBytes / sizeof(ReplayCounter)) {
        return Lease{set, chunk.counters_of(set)};
      }
    }
  }
  while (true) {
    for (Chunk<GraphSet>& chunk : graphs_) {
      for (GraphSet& set : chunk.sets) {
        if (set.capture != 0) continue;
        if (set.replay_counters != 0) clear(chunk.counters_of(set), kCounterBytes);
        free_with(graph, set);
        set.capture = capture;
        set.stream = user;
        set.replay_counters = 0;
        return Lease{set, chunk.counters_of(set)};
      }
    }
    std::list<Chunk<GraphSet>> more(1);
    more.front().memory = allocate_zeros(1);
    graphs_.splice(graphs_.begin(), more);
  }
}

/// The driver calls back once the graph, its copies and their replays are all gone.
void CounterPool::free_with(Recording graph, GraphSet& set) const {
  struct Tie {
    GraphSet* set = nullptr;  ///< Null unless the graph took it.
  };
  const HostFunction end = [](void* pointer) {
    const std::unique_ptr<Tie> ended(static_cast<Tie*>(pointer));
    if (ended->set != nullptr) ended->set->capture = 0;
  };
  auto owned = std::make_unique<Tie>();
  UserObject object = nullptr;
  library_.check(library_.user_object_create(&object, owned.get(), end, 1, kNoDestructorSync),
                 "tie counters to the graph");
  Tie* tie = owned.release();
  const Result result = library_.graph_retain(graph, object, 1, kMoveUserObject);
  if (result != kSuccess) library_.user_object_destroy(object, 1);
  library_.check(result, "tie counters to the graph");
  tie->set = &set;
}

}  // namespace fp8rt::gpu::runtime
