// Hands out the counters of common/counters.h. Launches on one stream run in order, so they share a
// set. A captured launch may be replayed on any stream, so its set belongs to its graph.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <optional>

#include "gpu/cuda/library.hpp"

namespace fp8rt::gpu::cuda {

class CounterPool : public Pinned {
 public:
  /// The pool of the current context, which stays for good, as its kernels do.
  static CounterPool& of(const Library& cuda, Context context);

  explicit CounterPool(const Library& cuda);

  /// For a launch on `stream`, now, or 0 if other streams have all the sets. The pool's context is
  /// current.
  Address counters_for(StreamHandle stream);

 private:
  static constexpr size_t kSetsPerChunk = 512;

  /// A stream keeps it for good, since nothing tells when another library's stream has ended.
  struct StreamSet {
    std::optional<u64> stream_id;  ///< Unlike a handle, never given to a later stream.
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
  Chunk<StreamSet> streams_;
  std::list<Chunk<GraphSet>> graphs_;
};

}  // namespace fp8rt::gpu::cuda
