// The block's shared memory: a ring of stages that producers fill and consumers empty, and the
// scales and bias ("terms") that finish a tile.
#pragma once

#include "sm90/options.cuh"

namespace fp8rt::sm90 {

// The swizzle repeats every 1024 bytes.
extern __shared__ __align__(1024) u8 shared_memory[];

template <class T>
FP8RT_DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared_memory + offset);
}

FP8RT_DEVICE SharedAddress shared_base() { return shared_address(shared_memory); }

/// A place in the ring. The parity flips on every lap.
struct Cursor {
  u32 stage = 0;
  u32 parity = 0;

  FP8RT_DEVICE void advance(u32 stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  FP8RT_DEVICE void skip(u32 steps, u32 stages) {
    const u32 laps = (stage + steps) / stages;
    stage += steps - laps * stages;
    parity ^= laps % 2;
  }
};

struct Barriers {
  SharedAddress first;

  FP8RT_DEVICE explicit Barriers(const Layout& layout) : first(shared_base() + layout.barriers) {}

  FP8RT_DEVICE SharedAddress terms_full(int team) const { return first + 8 * team; }
  FP8RT_DEVICE SharedAddress terms_empty(int team) const { return first + 8 * (2 + team); }
  FP8RT_DEVICE SharedAddress turn(int team) const { return first + 8 * (4 + team); }
  FP8RT_DEVICE SharedAddress inbox() const { return turn(0); }
  FP8RT_DEVICE SharedAddress full(u32 stage) const {
    return first + 8 * kOtherBarriers + 16 * stage;
  }
  FP8RT_DEVICE SharedAddress empty(u32 stage) const { return full(stage) + 8; }
};

/// The blocks that fill each other's stages.
FP8RT_DEVICE int sharing_blocks(const MatmulParams& params) {
  return kSplit ? 1 : params.lhs.sharers * params.rhs.sharers;
}

/// Scales are read from a stage by plain loads. racecheck does not let one lane's release stand for
/// its warp's reads, even after __syncwarp, so there each lane releases the stage in its own block.
constexpr bool kEveryLaneReleases = kScalesAlongK;

FP8RT_DEVICE int releases_of_a_warp(const MatmulParams& params) {
  return sharing_blocks(params) + (kEveryLaneReleases ? kWarpSize - 1 : 0);
}

/// A warp sets up one barrier at a time, so all the block's warps share the work.
FP8RT_DEVICE void init_barriers(const MatmulParams& params, u32 warp) {
  constexpr int kWarps = kTile.threads() / kWarpSize;
  const Barriers barriers(params.layout);
  if (elect_one()) {
#pragma unroll 1
    for (u32 stage = warp; stage < params.layout.stages; stage += kWarps) {
      barrier_init(barriers.full(stage), params.fillers);
      barrier_init(barriers.empty(stage), kTeamWarps * releases_of_a_warp(params));
    }
    const u32 team = kWarps - 1 - warp;
    if (team < kTeams) {
      if (kHasTerms) barrier_init(barriers.terms_full(team), kWarpSize);
      if (kHasTerms) barrier_init(barriers.terms_empty(team), kTeamWarps * kWarpSize);
      if (kTeams > 1) barrier_init(barriers.turn(team), kTeamWarps);
      if (kSplit) barrier_init(barriers.inbox(), 1);
    }
    publish_barriers();
  }
  __syncwarp();
}

FP8RT_DEVICE u32 stage_scales(const Layout& layout, u32 stage) {
  return layout.stage_scales + stage * kStageScales * 4;
}

/// The lhs's scales, then the rhs's.
FP8RT_DEVICE float* tile_scales(const Layout& layout, int team) {
  return shared_at<float>(layout.tile_scales) + team * (kRows + kCols);
}

FP8RT_DEVICE float* tile_bias(const Layout& layout, int team) {
  return shared_at<float>(layout.tile_bias) + team * kLongerSide;
}

}  // namespace fp8rt::sm90
