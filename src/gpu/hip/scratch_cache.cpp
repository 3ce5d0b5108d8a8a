#include "gpu/hip/scratch_cache.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "core/error.hpp"

namespace fp8rt::gpu::hip {
namespace {

/// Nothing tells when another library's stream has ended, so the blocks idle for longest go.
constexpr int kMostIdleBlocks = 64;
/// Small blocks are all of one size, so that each serves many calls.
constexpr u64 kSmallestBlock = u64{64} << 10;

}  // namespace

ScratchCache& ScratchCache::of(const Library& hip, int ordinal, u64 kept_bytes) {
  static std::mutex mutex;
  static auto* const kCaches = new std::map<int, ScratchCache>;
  const std::scoped_lock lock(mutex);
  return kCaches->try_emplace(ordinal, hip, kept_bytes).first->second;
}

template <class Test>
void ScratchCache::free_if(Test test) noexcept {
  std::list<Block> freed;
  {
    const std::scoped_lock lock(mutex_);
    for (auto next = blocks_.begin(); next != blocks_.end();) {
      const auto block = next++;
      if (test(*block)) freed.splice(freed.end(), blocks_, block);
    }
  }
  // Freeing waits for the queued work, which must not hold up other threads.
  for (const Block& block : freed) {
    if (hip_.free(block.address) != kSuccess) hip_.forget_failure();
    if (block.used != nullptr && hip_.event_destroy(block.used) != kSuccess) hip_.forget_failure();
  }
}

Address ScratchCache::take(u64 bytes, StreamHandle stream) {
  int status = kNotCapturing;
  u64 capture = 0;
  Recording graph = nullptr;
  hip_.check(hip_.capture_info(stream, &status, &capture, &graph, nullptr, nullptr),
             "examine the stream");
  if (status == kNotCapturing) {
    capture = 0;
  } else if (status != kCapturing) {
    hip_.report(kFirstCaptureError, "take scratch for a recording that has failed");
  }
  if (const Address address = reuse(bytes, stream, capture)) return address;

  // Each of this stream's is too small.
  if (capture == 0) trim(stream);
  free_if([idle = 0](const Block& block) mutable {
    return block.is_orphan() || (block.is_idle() && ++idle > kMostIdleBlocks);
  });
  std::list<Block> fresh{{.bytes = round_up(bytes, kSmallestBlock),
                          .stream = stream,
                          .capture = capture,
                          .graph = capture != 0 ? tie_to(graph) : std::weak_ptr<void>()}};
  Block& block = fresh.front();
  Result result = hip_.allocate(&block.address, block.bytes);
  if (result == kOutOfMemory) {
    hip_.forget_failure();
    clear();
    result = hip_.allocate(&block.address, block.bytes);
  }
  if (result == kOutOfMemory) return 0;
  hip_.check(result, "allocate scratch");
  if (capture == 0) result = hip_.event_create(&block.used, kUntimedEvent);
  if (result != kSuccess) hip_.free(block.address);
  hip_.check(result, "create an event for scratch");
  const std::scoped_lock lock(mutex_);
  blocks_.splice(blocks_.begin(), fresh);
  return block.address;
}

Address ScratchCache::reuse(u64 bytes, StreamHandle stream, u64 capture) {
  const std::scoped_lock lock(mutex_);
  auto best = blocks_.end();
  for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
    const bool fits = !block->is_taken && block->stream == stream && block->capture == capture &&
                      block->bytes >= bytes;
    if (fits && (best == blocks_.end() || block->bytes < best->bytes)) best = block;
  }
  if (best == blocks_.end()) return 0;
  if (capture == 0) hip_.check(hip_.stream_wait(stream, best->used, 0), "reuse scratch");
  best->is_taken = true;
  blocks_.splice(blocks_.begin(), blocks_, best);
  return best->address;
}

void ScratchCache::give_back(Address address) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    const auto block = std::ranges::find(blocks_, address, &Block::address);
    if (block == blocks_.end()) return;
    if (block->capture != 0 || hip_.event_record(block->used, block->stream) == kSuccess) {
      block->is_taken = false;
      return;
    }
  }
  hip_.forget_failure();
  free_if([&](const Block& block) { return block.address == address; });
}

void ScratchCache::trim(StreamHandle stream) noexcept {
  const auto is_own = [&](const Block& block) { return block.is_idle() && block.stream == stream; };
  u64 bytes = 0;
  {
    const std::scoped_lock lock(mutex_);
    for (const Block& block : blocks_) bytes += is_own(block) ? block.bytes : 0;
  }
  if (bytes > kept_bytes_) free_if(is_own);
}

void ScratchCache::clear() noexcept {
  free_if([](const Block& block) { return block.is_idle() || block.is_orphan(); });
}

/// The runtime's callback may not call HIP, so it only lets go of what the block watches.
std::weak_ptr<void> ScratchCache::tie_to(Recording graph) const {
  using Tie = std::shared_ptr<int>;
  const Tie watched = std::make_shared<int>();
  auto held = std::make_unique<Tie>(watched);
  const HostFunction end = [](void* tie) { delete static_cast<Tie*>(tie); };
  UserObject object = nullptr;
  hip_.check(hip_.user_object_create(&object, held.get(), end, 1, kNoDestructorSync),
             "tie scratch to the graph");
  std::ignore = held.release();
  const Result result = hip_.graph_retain(graph, object, 1, kMoveUserObject);
  if (result != kSuccess) hip_.user_object_destroy(object, 1);
  hip_.check(result, "tie scratch to the graph");
  return watched;
}

}  // namespace fp8rt::gpu::hip
