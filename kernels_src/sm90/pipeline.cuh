// The block's shared memory: a ring of stages that producers fill and consumers empty, the inputs
// of the epilogue, and the barriers that guard them.
#pragma once

#include "common/dependent_launch.cuh"
#include "sm90/options.cuh"
#include "sm90/wgmma.cuh"

namespace fp8rt::sm90 {

// The swizzle repeats every 1024 bytes.
extern __shared__ __align__(1024) u8 shared_memory[];

template <class T>
FP8RT_DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared_memory + offset);
}

FP8RT_DEVICE SharedAddress shared_base() { return shared_address(shared_memory); }

/// Steps along K.
struct StepRange {
  int first;
  int end;
};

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

  FP8RT_DEVICE SharedAddress epilogue_full(int team) const { return first + 24 * team; }
  FP8RT_DEVICE SharedAddress epilogue_empty(int team) const { return first + 24 * team + 8; }
  FP8RT_DEVICE SharedAddress turn(int team) const { return first + 24 * team + 16; }
  // Split-K has a single team, which takes no turns.
  FP8RT_DEVICE SharedAddress partials_full() const { return turn(0); }
  FP8RT_DEVICE SharedAddress stages_free() const { return turn(1); }
  FP8RT_DEVICE SharedAddress full(u32 stage) const {
    return first + 8 * kTile.other_barriers() + 16 * stage;
  }
  FP8RT_DEVICE SharedAddress empty(u32 stage) const { return full(stage) + 8; }
};

/// The blocks that fill each other's stages. They are neighbours in the cluster, and it has one
/// such run of blocks for each part of K.
FP8RT_DEVICE int multicast_blocks(const MatmulParams& params) {
  return kSplit ? 1 : 1 << params.multicast_shift;
}

FP8RT_DEVICE u32 multicast_rank(const MatmulParams& params) {
  return kSplit ? 0 : cluster_rank() & (multicast_blocks(params) - 1);
}

FP8RT_DEVICE u32 first_multicast_block(const MatmulParams& params) {
  return cluster_rank() - multicast_rank(params);
}

FP8RT_DEVICE u32 part_of_k(const MatmulParams& params) {
  return kSplit ? cluster_rank() : cluster_rank() >> params.multicast_shift;
}

/// Scales are read from a stage by plain loads. racecheck does not let one lane's release stand for
/// its warp's reads, even after __syncwarp, so there each lane releases the stage in its own block.
constexpr bool kEveryLaneReleases = kScalesAlongK;

FP8RT_DEVICE int releases_of_a_warp(const MatmulParams& params) {
  return multicast_blocks(params) + (kEveryLaneReleases ? kWarpSize - 1 : 0);
}

/// A warp sets up one barrier at a time, so one thread of each consumer warp calls it.
FP8RT_DEVICE void init_barriers(const MatmulParams& params, u32 warp) {
  const Barriers barriers(params.layout);
#pragma unroll 1
  for (u32 stage = warp; stage < params.layout.stages; stage += kConsumerWarps) {
    barrier_init(barriers.full(stage), params.fillers);
    barrier_init(barriers.empty(stage), kTeamWarps * releases_of_a_warp(params));
  }
  const u32 team = kConsumerWarps - 1 - warp;
  if (team < kTeams) {
    if (kHasScaleBias) barrier_init(barriers.epilogue_full(team), kWarpSize);
    if (kHasScaleBias) barrier_init(barriers.epilogue_empty(team), kTeamWarps * kWarpSize);
    if (kTeams > 1) barrier_init(barriers.turn(team), kTeamWarps);
    if (kTeams == 1) barrier_init(barriers.partials_full(), kSplit ? 1 : kConsumerWarps);
    if (kTeams == 1 && !kSplit)
      barrier_init(barriers.stages_free(), kConsumerWarps * params.split.value);
  }
}

FP8RT_DEVICE bool is_cluster(const MatmulParams& params) {
  return multicast_blocks(params) > 1 || params.split.value > 1;
}

/// Each warp calls it once, before it touches a barrier or global memory, and as late as it can.
template <bool IsProducer>
FP8RT_DEVICE void wait_until_set_up(const MatmulParams& params) {
  if constexpr (IsProducer) {
    named_barrier_sync<kTile.threads()>(kBarriersSetUp);
  } else {
    sync_consumers();
  }
  // The split schedule needs the other blocks' barriers only at its end, so its loads do not wait.
  if (!kSplit && is_cluster(params)) cluster_wait();
  wait_for_previous_kernel();
}

FP8RT_DEVICE u32 stage_scales(const Layout& layout, u32 stage) {
  return layout.stage_scales + stage * kStageScales * 4;
}

/// The lhs's scales, then the rhs's.
FP8RT_DEVICE float* tile_scales(const Layout& layout, int team) {
  return shared_at<float>(layout.tile_scales) + team * (kRows + kCols);
}

FP8RT_DEVICE u32& has_more_rounds(const Layout& layout, int team) {
  return shared_at<u32>(layout.round_flags)[team];
}

FP8RT_DEVICE float* tile_bias(const Layout& layout, int team) {
  return shared_at<float>(layout.tile_bias) + team * kLongerSide;
}

/// A producer's side of the ring.
class StageWriter {
 public:
  FP8RT_DEVICE explicit StageWriter(const MatmulParams& params)
      : params_(params), barriers_(params.layout), stages_(params.layout.stages) {}

  /// Calls fill(step, stage, full_barrier) for each of a tile's steps, once its stage is empty.
  /// `count` is how many tiles came before.
  template <class Fill>
  FP8RT_DEVICE void for_each_step(StepRange steps, u32 count, Fill fill) {
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      // Inside the loop, where the compiler cannot put off the tile's arithmetic behind it.
      if (!kGrouped && count == 0 && step == steps.first) wait_until_set_up<true>(params_);
      barrier_wait(barriers_.empty(cursor_.stage), cursor_.parity ^ 1);
      fill(step, cursor_.stage, barriers_.full(cursor_.stage));
      cursor_.advance(stages_);
    }
  }

  /// Waits until every stage that was filled has been released.
  FP8RT_DEVICE void drain() {
#pragma unroll 1
    for (u32 waited = 0; waited < stages_; ++waited) {
      barrier_wait(barriers_.empty(cursor_.stage), cursor_.parity ^ 1);
      cursor_.advance(stages_);
    }
  }

 private:
  const MatmulParams& params_;
  Barriers barriers_;
  u32 stages_;
  Cursor cursor_;
};

using Descriptor = TileDescriptor<kDepth>;

/// A consumer's side.
class StageReader {
 public:
  FP8RT_DEVICE explicit StageReader(const MatmulParams& params)
      : layout_(params.layout),
        barriers_(params.layout),
        tells_block_(speaks_for_warp(params)),
        empty_(kSplit ? barriers_.empty(0)
                      : in_block(barriers_.empty(0),
                                 first_multicast_block(params) + (tells_block_ ? lane() : 0))) {}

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
  /// Lane r tells multicast block r, whose producer also writes here.
  static FP8RT_DEVICE bool speaks_for_warp(const MatmulParams& params) {
    const bool told_by_all = kEveryLaneReleases && lane() == multicast_rank(params);
    return lane() < multicast_blocks(params) && !told_by_all;
  }

  const Layout& layout_;
  Barriers barriers_;
  bool tells_block_;
  SharedAddress empty_;
  Cursor cursor_;
};

}  // namespace fp8rt::sm90
