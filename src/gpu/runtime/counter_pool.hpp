// Hands out the counters of common/counters.h. Launches on one stream run in order, so they share a
// set. A captured launch may be replayed on any stream, so its set belongs to its graph. Replay
// counters are cut from further sets of the graph.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <optional>

#include "gpu/runtime/library.hpp"

namespace fp8rt::gpu::runtime {

class CounterPool : public Pinned {
 public:
  /// The pool of the current context, which `owner` identifies. It stays for good, as kernels do.
  static CounterPool& of(const Library& library, u64 owner);

  explicit CounterPool(const Library& library);

  // The pool's context is current.

  /// 0 if other streams have all the sets.
  Address for_stream(u64 stream_id);
  /// These give 0 unless a graph is recording the stream.
  Address for_graph(StreamHandle stream);
  Address new_replay_counter(StreamHandle stream);

 private:
  static constexpr size_t kSetsPerChunk = 512;

  /// A stream keeps it for good, since nothing tells when another library's stream has ended.
  struct StreamSet {
    std::optional<u64> stream_id;  ///< Unlike a handle, never given to a later stream.
  };

  struct GraphSet {
    std::atomic<u64> capture = 0;   ///< 0 while free.
    StreamHandle stream = nullptr;  ///< Null if the set holds replay counters.
    u64 replay_counters = 0;        ///< Those handed out, which launches do not leave at zero.
  };

  template <class Set>
  struct Chunk {
    Address memory = 0;
    std::array<Set, kSetsPerChunk> sets{};

    Address counters_of(const Set& set) const;
  };

  struct Lease {
    GraphSet& set;
    Address address;
  };

  void clear(Address memory, u64 bytes) const;
  Address allocate_zeros(size_t chunks) const;
  /// The set with room that the graph recording `stream` has for `user`, or else a new one.
  std::optional<Lease> lease(StreamHandle stream, StreamHandle user);
  void free_with(Recording graph, GraphSet& set) const;

  const Library& library_;
  std::mutex mutex_;
  Chunk<StreamSet> streams_;
  std::list<Chunk<GraphSet>> graphs_;
};

}  // namespace fp8rt::gpu::runtime
