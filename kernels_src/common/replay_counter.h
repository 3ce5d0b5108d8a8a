// Tells a quantizing that a graph replays when nobody keeps its delayed scaler up. The host cannot
// count those replays, since the graph may be another library's. So each recorded quantizing has a
// counter of its own in the device's memory, which lasts as long as its graph.
#pragma once

#include "common/types.h"

namespace fp8rt {

/// The quantizings after which a delayed scale is stale: far more microbatches than a step has.
constexpr u32 kStaleAge = 1024;

/// It starts as zeros.
struct ReplayCounter {
  static constexpr u64 kOneReplay = u64{1} << 32;

  /// The upper half numbers the replay. The shares that its blocks add, each when it has read this
  /// for the last time, sum to kOneReplay. So they all read the same number.
  u64 progress;
  /// A fingerprint of the scaler's state, and in the upper half the replay that its age counts
  /// from.
  u64 mark;
};

/// Changes with nearly every update. The arguments are the bits of the state's values.
constexpr u32 fingerprint_of(u32 multiplier, u32 frozen, u32 newest_amax) {
  return (multiplier * 0x9E3779B1U + newest_amax) ^ frozen;
}

/// What one replay makes of its counter. No mark that it gives changes `is_stale` for that same
/// replay, so one block may store it while others have yet to read.
class Replay {
 public:
  /// `began_stale` is what the host knew when it recorded the call.
  constexpr Replay(const ReplayCounter& counter, u32 fingerprint, bool began_stale)
      : number_(static_cast<u32>(counter.progress >> 32)),
        fingerprint_(fingerprint),
        since_(static_cast<u32>(counter.mark >> 32)) {
    if (static_cast<u32>(counter.mark) == fingerprint) return;
    since_ = number_ == 0 && began_stale ? number_ - kStaleAge : number_;
  }

  constexpr bool is_stale() const { return number_ - since_ >= kStaleAge; }

  /// The mark to store. An update that repeats an amax leaves the fingerprint as it was, so other
  /// signs may show that the scale `is_current`: a pending amax that has been cleared, or a tensor
  /// whose amax is the history's newest. A stale replay then has an age of -1, which wraps.
  constexpr u64 mark(bool is_current) const {
    const u32 since = is_current ? number_ + (is_stale() ? 1 : 0) : since_;
    return u64{since} << 32 | fingerprint_;
  }

 private:
  u32 number_;
  u32 fingerprint_;
  u32 since_;
};

}  // namespace fp8rt
