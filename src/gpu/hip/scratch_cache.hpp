// Stream-ordered scratch made of plain allocations, for GPUs on which HIP's pools lose stores. A
// block serves one stream, whose order keeps its users apart, or one stream of one graph.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "gpu/hip/library.hpp"

namespace fp8rt::gpu::hip {

/// In every call the GPU is current, and the capture mode is relaxed.
class ScratchCache : public Pinned {
 public:
  /// It stays for good, since another library's graph may outlive every context.
  static ScratchCache& of(const Library& hip, int ordinal, u64 kept_bytes);

  /// Freeing waits for the whole GPU, so a stream's idle blocks stay until they pass `kept_bytes`.
  ScratchCache(const Library& hip, u64 kept_bytes) : hip_(hip), kept_bytes_(kept_bytes) {}

  /// 0 if there is no memory.
  Address take(u64 bytes, StreamHandle stream);
  void give_back(Address address) noexcept;
  /// Frees the stream's idle blocks, if they are too many bytes.
  void trim(StreamHandle stream) noexcept;
  /// Frees all that neither a call nor a graph holds.
  void clear() noexcept;

 private:
  struct Block {
    Address address = 0;
    u64 bytes = 0;
    StreamHandle stream = nullptr;
    bool is_taken = true;
    /// Outside graphs, it follows the last use. One handle can name several streams: each thread's
    /// default one, or a new stream and a destroyed one.
    EventHandle used = nullptr;
    u64 capture = 0;
    std::weak_ptr<void> graph;  ///< Expires with the graph, its copies and their replays.

    bool is_idle() const { return !is_taken && capture == 0; }
    bool is_orphan() const { return !is_taken && capture != 0 && graph.expired(); }
  };

  Address reuse(u64 bytes, StreamHandle stream, u64 capture);
  std::weak_ptr<void> tie_to(Recording graph) const;
  template <class Test>
  void free_if(Test test) noexcept;

  const Library& hip_;
  u64 kept_bytes_;
  std::mutex mutex_;
  std::list<Block> blocks_;  ///< The one that was taken last comes first.
};

}  // namespace fp8rt::gpu::hip
