// Shares a tensor's tiles among the blocks of a launch that first reduces them and then casts them.
//
// Blocks draw tickets for tiles from a counter as they become free, and wait only for tiles that a
// running block has. So one block can finish the launch alone, however few are running and
// whatever the others decide to do.
//
// Tickets run from the last tile to the first, since the end of x was written last and is likeliest
// to be in L2. A block casts the tiles that it reduced, as far as it can from its registers and its
// shared memory. What no block has room for is a range of tickets that are "streamed": they are
// drawn again for the cast, beginning with those that L2 still holds.
//
// In a launch of one wave each block takes one tile, and waiting blocks steal what is left. Its
// ticket may even be reserved, so that the block can load the tile while it claims it.
//
// The blocks of a cluster or a cooperative launch all run at once, so they take tickets in turn.
#pragma once

#include "common/counters.h"
#include "common/reduce.cuh"
#include "portable/quantize.h"

#if __CUDA_ARCH__ >= 900
#include "sm90/cluster_max.cuh"
#endif

namespace fp8rt::portable {

/// Every thread of the block makes each call. The order is `start`, then `request` and `advance`
/// for each tile to reduce, `reduce`, `next_to_cast` for each further tile, and `finish`. With
/// `block_per_tile`, any block may instead make no call at all.
class TileScheduler {
 public:
  /// `owned` is shared memory, with room for each ticket that is not streamed.
  FP8RT_DEVICE TileScheduler(const Schedule& schedule, u32 block, Address counters, int job = 0,
                             u16* owned = nullptr)
      : schedule_(schedule),
        counters_(counters + job * kJobBytes),
        owned_(owned),
        block_(block),
        ticket_(block) {}

  FP8RT_DEVICE u32 ticket() const { return ticket_; }
  FP8RT_DEVICE u32 tile() const { return schedule_.tiles - 1 - ticket_; }
  FP8RT_DEVICE bool is_streamed() const {
    return ticket_ - schedule_.first_streamed < schedule_.streamed;
  }

  /// Whether `start` will leave `tile` as it is.
  FP8RT_DEVICE bool knows_first_tile() const { return !draws() || schedule_.reserves; }

  /// False if no tile is left for this block, which has then finished.
  FP8RT_DEVICE bool start() {
#if __CUDA_ARCH__ >= 900
    if (is_cluster()) cluster().open();
#endif
    if (!draws()) return true;
    if (schedule_.block_per_tile && !join()) return false;
    if (schedule_.reserves) {
      if (threadIdx.x == 0) drawn_ = claim(block_);
      return true;
    }
    draw(kToReduce);
    ticket_ = broadcast(drawn_);
    drawn_ = 0;
    if (ticket_ < schedule_.tiles) return true;
    leave();
    finish();
    return false;
  }

  /// Comes before the tile's loads, which hide the time that it takes.
  FP8RT_DEVICE void request() {
    if (schedule_.one_wave) return;
    drawn_ = ticket_ + schedule_.blocks;
    draw(kToReduce);
  }

  /// Moves on to the requested tile, or returns false and stays if there is none.
  FP8RT_DEVICE bool advance() {
    // A reserved tile that was stolen is counted by its thief.
    reduced_ += !schedule_.reserves || (drawn_ & bit_of(block_)) == 0;
    const u32 next = schedule_.one_wave ? schedule_.tiles : receive();
    if (next < schedule_.tiles) move_to(next);
    return next < schedule_.tiles;
  }

  /// Whether the tile that the block has just left while reducing, or come to while casting,
  /// belongs in shared memory.
  FP8RT_DEVICE bool is_cached() const { return slot_ < schedule_.cached; }
  FP8RT_DEVICE u32 slot() const { return slot_; }

  /// Waits until every tile is reduced, and raises `magnitude` to the largest of all threads'. If
  /// blocks `publish` instead, each then sees what the others have written. Returns false if it has
  /// moved on to a stolen tile, which must be reduced first.
  FP8RT_DEVICE bool reduce(float& magnitude, bool publish = false) {
    magnitude = block_max(magnitude);
    streaming_ = schedule_.streamed != 0;
    drawn_ = block_;
#if __CUDA_ARCH__ >= 900
    if (is_cluster()) magnitude = cluster().of(magnitude);
#endif
    if (!is_grid()) return true;

    u32 outcome = 0;
    if (threadIdx.x == 0) {
      // The sum covers the amax's half of the word too, so it cannot overtake the maximum, and
      // whoever reads the full count has read the final amax. A fence would cost a round trip.
      if (publish) {
        fence_device();
      } else {
        atomic_max(counters_ + kProgress + sizeof(u32), magnitude);
      }
      atomic_add(counters_ + kProgress, reduced_);
      if (streaming_) draw(kToCast);
      outcome = wait_or_steal();
    }
    outcome = broadcast(outcome);
    if (outcome >= kStolen) {
      drawn_ = reduced_ = 0;
      move_to(outcome - kStolen);
      return false;
    }
    if (!streaming_) leave();
    magnitude = float_of(outcome);
    return true;
  }

  /// The block's last tile needs no such call, since it is still in hand.
  FP8RT_DEVICE bool next_to_cast() {
    slot_ = kNoSlot;
    // Ending on drawn tiles evens out a long launch. In a shorter one it matters more that the
    // streamed tiles are read before stores push them out of L2.
    const bool is_long = schedule_.streamed > schedule_.tiles / 5 * 3;
    if (streaming_ && (owned_count_ == 0 || !is_long)) {
      const u32 drawn = receive();
      if (drawn < schedule_.streamed) {
        drawn_ = drawn + schedule_.blocks;
        ticket_ = schedule_.first_streamed + schedule_.streamed - 1 - drawn;
        draw(kToCast);
        return true;
      }
      streaming_ = false;
      leave();
    }
    if (owned_count_ == 0) return false;
    slot_ = --owned_count_;
    ticket_ = owned_[slot_];
    ticket_ += skipped(ticket_);
    return true;
  }

  /// For what the block with the first ticket sets up, and every block needs before it reduces.
  FP8RT_DEVICE void publish_setup() const {
    sync_block();
    if (threadIdx.x != 0) return;
    fence_device();
    atomic_increment(counters_ + kSetUp);
  }

  FP8RT_DEVICE void wait_for_setup() const {
    if (reduced_ != 0) return;
    while (threadIdx.x == 0 && load_acquire(counters_ + kSetUp) == 0) pause();
    sync_block();
  }

  /// The last block to be done with the counters clears them.
  FP8RT_DEVICE void finish() const {
    if (!is_grid() || threadIdx.x != 0) return;
    if (schedule_.block_per_tile ? !close() : drawn_ != schedule_.blocks - 1) return;
    global<u64>(counters_ + kProgress) = 0;
    global<u32>(counters_ + kToReduce) = global<u32>(counters_ + kToCast) = 0;
    global<u32>(counters_ + kSetUp) = global<u32>(counters_ + kLeft) = 0;
    if (schedule_.block_per_tile) {
      fence_device();
      global<u32>(counters_ + kJoined) = 0;
    }
    if (!schedule_.one_wave) return;
#pragma unroll 1
    for (u32 block = 0; block < schedule_.blocks; block += 64) global<u64>(word_of(block)) = 0;
  }

 private:
  /// Offsets in bytes. Counters in use at the same time have different cache lines.
  enum Counter : u32 {
    kToReduce = 0,
    kToCast = 128,
    kProgress = 256,  ///< The tiles that are reduced, and in the upper half their amax.
    kSetUp = 384,
    kLeft = 512,
    kJoined = 516,
    kClaims = 640,  ///< A bit for each reserved tile.
    kJobBytes = kClaims + kMostReserved / 8,
  };
  static_assert(2 * kJobBytes <= kCounterBytes);
  static constexpr u32 kNoSlot = ~0U;
  static constexpr u32 kClosed = 1U << 30;
  static constexpr u32 kStolen = 1U << 31;  ///< No magnitude has this bit.

  FP8RT_DEVICE bool is_grid() const { return schedule_.scope >= Scope::grid; }
  FP8RT_DEVICE bool draws() const { return schedule_.scope == Scope::grid; }
  FP8RT_DEVICE bool is_cluster() const { return !is_grid() && schedule_.blocks > 1; }

  FP8RT_DEVICE void draw(Counter counter) {
    if (draws() && threadIdx.x == 0) drawn_ = atomic_increment(counters_ + counter);
  }

  FP8RT_DEVICE u32 receive() const { return draws() ? broadcast(drawn_) : drawn_; }

  /// Asks early whether the block is the last, so that the answer comes while it casts.
  FP8RT_DEVICE void leave() {
    if (is_grid() && !schedule_.block_per_tile && threadIdx.x == 0) {
      drawn_ = atomic_increment(counters_ + kLeft);
    }
  }

  // With `block_per_tile`, a block that knows the scale must not pay for an atomic, so only those
  // that join are counted. Whenever none is left the work is done, and the counters are closed and
  // cleared. A block that comes later still finds them zero, and merely does the work again.

  FP8RT_DEVICE bool join() const {
    if (block_ >= schedule_.blocks) return false;
    u32 joined = 0;
    if (threadIdx.x == 0) {
      joined = atomic_increment(counters_ + kJoined);
      fence_device();
    }
    return broadcast(joined) < kClosed;
  }

  FP8RT_DEVICE bool close() const {
    fence_device();
    return atomic_decrement(counters_ + kJoined) == 1 &&
           compare_and_swap(counters_ + kJoined, 0, kClosed);
  }

  FP8RT_DEVICE void move_to(u32 next) {
    slot_ = kNoSlot;
    if (!is_streamed()) {
      if (threadIdx.x == 0) owned_[owned_count_] = ticket_ - skipped(ticket_);
      slot_ = owned_count_++;
    }
    ticket_ = next;
  }

  static FP8RT_DEVICE u32 bit_of(u32 ticket) { return 1U << ticket % 32; }
  FP8RT_DEVICE Address word_of(u32 ticket) const {
    return counters_ + kClaims + ticket / 32 * sizeof(u32);
  }

  /// Gives the earlier claims of the ticket's word.
  FP8RT_DEVICE u32 claim(u32 ticket) const { return atomic_or(word_of(ticket), bit_of(ticket)); }

  /// Gives the amax's bits, or kStolen plus a ticket.
  FP8RT_DEVICE u32 wait_or_steal() const {
    // Blocks that are running mostly arrive within so many round trips.
    constexpr u32 kPatience = 8;
    bool may_steal = schedule_.one_wave;
#pragma unroll 1
    for (u32 polls = 0;; ++polls, pause()) {
      const u64 progress = load_acquire(counters_ + kProgress);
      if (static_cast<u32>(progress) == schedule_.tiles) return progress >> 32;
      if (!may_steal || polls < kPatience) continue;
      const u32 ticket = atomic_increment(counters_ + kToReduce);
      may_steal = ticket < schedule_.blocks;
      if (may_steal && (claim(ticket) & bit_of(ticket)) == 0) return kStolen + ticket;
    }
  }

  /// The list of a block's tiles numbers them without the streamed ones.
  FP8RT_DEVICE u32 skipped(u32 ticket) const {
    return ticket < schedule_.first_streamed ? 0 : schedule_.streamed;
  }

#if __CUDA_ARCH__ >= 900
  static FP8RT_DEVICE sm90::ClusterMax& cluster() {
    __shared__ sm90::ClusterMax shared;
    return shared;
  }
#endif

  const Schedule& schedule_;
  Address counters_;
  u16* owned_;
  u32 block_;
  u32 ticket_;
  u32 drawn_ = 0;  ///< The latest answer of a counter or a claim. Only the first thread has those.
  u32 reduced_ = 0;
  u32 owned_count_ = 0;
  u32 slot_ = kNoSlot;
  bool streaming_ = false;
};

}  // namespace fp8rt::portable
