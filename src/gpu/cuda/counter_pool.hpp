// Hands out the counters of common/counters.h. Launches on one stream run in order, so they share a
// set. A captured launch may be replayed on any stream, so its set belongs to its graph.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include "gpu/cuda/library.hpp"

namespace fp8rt::gpu::cuda {

class CounterPool : public Pinned {
 public:
  /// The pool of the current context, which stays for good, as its kernels do.
  static CounterPool& of(const Library& cuda, Context context);

  explicit CounterPool(const Library& cuda);

  /// For a launch on `stream`, now. The pool's context is current.
  Address counters_for(StreamHandle stream);

 private:
  /// A stream loses its set only once this many others have launched since it last did.
  static constexpr size_t kSetsPerChunk = 512;

  struct StreamSet {
    u64 stream_id = 0;  ///< Unlike a handle, never given to a later stream.
    u64 last_use = 0;   ///< 0 while free.
  };

  struct GraphSet {
    std::atomic<u64> capture = 0;  ///< 0 while free.
    StreamHandle stream = nullptr;
  };

  template <class Set>
  struct Chunk {
    Address memory = 0;
    std::array<Set, kSetsPerChunk> sets{};

    Address counters_of(const Set& set) const;
  };

  Address allocate_zeros(size_t chunks) const;
  Address for_stream(u64 stream_id);
  Address for_graph(Recording graph, u64 capture, StreamHandle stream);
  void free_with(Recording graph, GraphSet& set) const;

  const Library& cuda_;
  std::mutex mutex_;
  u64 uses_ = 0;
  Chunk<StreamSet> streams_;
  std::list<Chunk<GraphSet>> graphs_;
};

}  // namespace fp8rt::gpu::cuda
