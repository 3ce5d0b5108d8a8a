// A consumer's side of the ring of stages.
#pragma once

#include "sm90/shared.cuh"
#include "sm90/wgmma.cuh"

namespace fp8rt::sm90 {

using Descriptor = TileDescriptor<kDepth>;

class StageReader {
 public:
  FP8RT_DEVICE explicit StageReader(const MatmulParams& params)
      : layout_(params.layout),
        barriers_(params.layout),
        tells_block_(speaks_for_warp(params)),
        empty_(kSplit ? barriers_.empty(0)
                      : in_block(barriers_.empty(0), tells_block_ ? lane() : 0)) {}

  FP8RT_DEVICE u32 current() const { return cursor_.stage; }
  FP8RT_DEVICE Descriptor descriptor() const {
    return Descriptor(shared_base()).advanced(current() * kStageBytes);
  }

  FP8RT_DEVICE void wait() const { barrier_wait(barriers_.full(current()), cursor_.parity); }
  FP8RT_DEVICE bool has_arrived() const {
    return barrier_passes(barriers_.full(current()), cursor_.parity);
  }

  FP8RT_DEVICE void advance() { cursor_.advance(layout_.stages); }
  /// Passes over the stages that the other team consumes.
  FP8RT_DEVICE void skip(int steps) { cursor_.skip(steps, layout_.stages); }

  FP8RT_DEVICE void release(u32 stage) const {
    if constexpr (kScalesAlongK) __syncwarp();
    if constexpr (kEveryLaneReleases) barrier_arrive(barriers_.empty(stage));
    if (!tells_block_) return;
    if constexpr (kSplit) {
      barrier_arrive(barriers_.empty(stage));
    } else {
      barrier_arrive_in_cluster(empty_ + (barriers_.empty(stage) - barriers_.empty(0)));
    }
  }

 private:
  /// Lane r tells block r of the cluster, whose producer also writes here.
  static FP8RT_DEVICE bool speaks_for_warp(const MatmulParams& params) {
    const bool told_by_all = kEveryLaneReleases && lane() == (kSplit ? 0 : cluster_rank());
    return lane() < sharing_blocks(params) && !told_by_all;
  }

  const Layout& layout_;
  Barriers barriers_;
  bool tells_block_;
  SharedAddress empty_;
  Cursor cursor_;
};

}  // namespace fp8rt::sm90
