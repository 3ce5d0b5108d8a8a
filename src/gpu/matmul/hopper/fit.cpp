#include "gpu/matmul/hopper/fit.hpp"

#include <algorithm>

namespace fp8rt::gpu::matmul {
namespace {

using Kind = Obstacle::Kind;

constexpr int kFewestStages = 2;
constexpr int kWidestWithFullEpilogue = 256;
constexpr int kSwizzleBytes = 1024;
constexpr i64 kMostBlocks = (i64{1} << 31) - 1024;

/// What each of two blocks on one multiprocessor can have. The driver keeps some for each.
int half_of_shared_memory(const Traits& traits) {
  return traits.shared_bytes_per_block - traits.shared_bytes_per_multiprocessor / 2;
}

/// Where each block has a single tile, its partials and its slots take the stages' place, which
/// leaves room for more of both.
SharedMemory lay_out_exactly(const HopperConfig& config, const Problem& problem, int stages,
                             int slots, bool has_one_tile) {
  const sm90::Tile tile = tile_of(config, problem);
  const bool has_scale_bias = config.is_split() || epilogue_of(problem) != sm90::Epilogue::plain;
  const bool overlaps = has_one_tile && config.schedule == sm90::Schedule::cooperative;
  const int stage_bytes = round_up(stages * tile.stage_bytes(), kSwizzleBytes);
  const int partials =
      config.is_split() || config.split > 1 ? tile.reduction_bytes(config.split) : 0;
  int end = overlaps ? round_up(partials, kSwizzleBytes) : stage_bytes;
  const auto take = [&](bool needed, int bytes) {
    const auto offset = static_cast<u32>(end);
    if (needed) end += bytes;
    return offset;
  };
  sm90::Layout layout{.stages = static_cast<u32>(stages),
                      .slots_per_warp = static_cast<u32>(slots),
                      // Split-K waits for all warps anyway.
                      .slots_overlap_stages = overlaps && config.split == 1 ? 1U : 0U};
  layout.slots =
      take(true, config.is_split() ? partials : tile.consumers() * 4 * slots * sm90::kSlotBytes);
  end = std::max(end, stage_bytes);
  layout.stage_scales = take(true, stages * tile.stage_scales() * 4);
  layout.tile_scales =
      take(has_scale_bias && !tile.scales_along_k(), tile.teams() * (tile.rows + tile.cols) * 4);
  layout.tile_bias = take(has_scale_bias, tile.teams() * std::max(tile.rows, tile.cols) * 4);
  layout.round_flags = take(has_scale_bias && !tile.scales_along_k(), 8);
  layout.barriers = take(true, (tile.other_barriers() + 2 * stages) * 8);
  layout.queue =
      take(!config.is_split(), sm90::kQueueLength * sm90::queue_entry_bytes(problem.is_grouped()));
  return {layout, end};
}

std::optional<Obstacle> output_obstacle(const HopperConfig& config, const Problem& problem) {
  if (!config.is_split() && config.swap) {
    if (config.schedule != sm90::Schedule::cooperative || size_of(problem.out) != 2 ||
        problem.full_epilogue || config.cols < 16) {
      return Obstacle{Kind::unsuited,
                      "swap=1 needs the split schedule, or the cooperative one with at least "
                      "16 columns, a 16-bit output, and no alpha, residual or activation"};
    }
  } else if (!config.is_split() && config.cols * size_of(problem.out) < sm90::kSlotRowBytes) {
    return Obstacle{Kind::transfer, "a row of the tile is shorter than the boxes that store it"};
  }
  const bool holds_blocks = config.is_split() ? config.swap && config.rows == sm90::kScaleBlock
                                              : config.cols % sm90::kScaleBlock == 0;
  if (is_fp8(problem.out) && !holds_blocks) {
    return Obstacle{Kind::unsuited,
                    "an FP8 output needs a multiple of 128 columns, or swap=1 and 128 rows"};
  }
  return std::nullopt;
}

std::optional<Obstacle> cluster_obstacle(const HopperConfig& config, const Problem& problem,
                                         const Traits& traits) {
  if (config.is_split() && config.cluster() != config.split) {
    return Obstacle{Kind::unsuited, "the split schedule takes no cluster"};
  }
  if (!config.is_split() && config.split != 1 &&
      !tile_of(config, problem).can_split(size_of(problem.out))) {
    return Obstacle{
        Kind::unsuited,
        "split-K needs the split schedule, or the cooperative one with a 16-bit output, and "
        "at most 192 columns if both sides have 1x128 scales"};
  }
  if (config.cluster() > Traits::kMaxCluster) {
    return Obstacle{Kind::unsuited, "a cluster has at most 8 blocks, those that split K included"};
  }
  if (config.cols < config.cluster_down * sm90::kSwizzleRows) {
    return Obstacle{Kind::transfer, "a block's part of a shared tile has under 8 rows"};
  }
  if (traits.cluster_reach.at(static_cast<size_t>(config.cluster())) == 0) {
    return Obstacle{Kind::unsuited, "the multiprocessors in use cannot hold such a cluster"};
  }
  if (config.split > ceil_div(problem.k, config.k)) {
    return Obstacle{Kind::unsuited, "K has fewer steps than the split has parts"};
  }
  const i64 blocks = grid_of(config, problem).blocks;
  if (blocks > kMostBlocks) {
    return Obstacle{Kind::unsuited, "the output has too many tiles of that size"};
  }
  if (!config.is_persistent() && traits.limited && !problem.irregular &&
      blocks > traits.multiprocessors) {
    return Obstacle{Kind::unsuited, "it would start more blocks than max_multiprocessors allows"};
  }
  return std::nullopt;
}

}  // namespace

sm90::Epilogue epilogue_of(const Problem& problem) {
  // An FP8 output has no residual, and its one kernel takes the rest.
  if (is_fp8(problem.out)) return sm90::Epilogue::scale_bias;
  if (problem.full_epilogue) return sm90::Epilogue::full;
  const bool is_uniform =
      problem.scales_along_k() ||
      (!problem.is_grouped() && problem.a_block.is_tensor() && problem.b_block.is_tensor());
  return is_uniform && !problem.bias ? sm90::Epilogue::plain : sm90::Epilogue::scale_bias;
}

sm90::Tile tile_of(const HopperConfig& config, const Problem& problem) {
  auto sums = problem.fast_accum ? sm90::Sums::fast : sm90::Sums::promoted;
  if (problem.scales_along_k()) {
    const Block rhs = config.swap ? problem.a_block : problem.b_block;
    sums = rhs.down == 1 ? sm90::Sums::rows : sm90::Sums::blocks;
  }
  return {config.rows, config.cols,         config.k, config.schedule, sums,
          config.swap, problem.is_grouped()};
}

Grid grid_of(const HopperConfig& config, const Problem& problem) {
  const i64 lhs_rows = config.swap ? problem.n : problem.m;
  const i64 rhs_rows = config.swap ? problem.m : problem.n;
  const i64 down = ceil_div(lhs_rows, config.rows * config.cluster_down);
  const i64 across = ceil_div(rhs_rows, config.cols * config.cluster_across);
  // Each ragged group can add a partial tile to every column of the output's tiles.
  const i64 tiles = problem.ragged == Ragged::rows
                        ? down * across + (std::min(problem.groups, problem.m) - 1) * across
                        : down * across * std::max<i64>(problem.groups, 1);
  return {lhs_rows, rhs_rows, down, across, tiles * config.cluster()};
}

std::optional<Obstacle> HopperConfig::kernel_obstacle(const Problem& problem,
                                                      const Traits& /*traits*/) const {
  if (problem.is_mx()) return Obstacle{Kind::unsuited, "MXFP8 needs a line with mma=fp16"};
  if (problem.is_weight_only())
    return Obstacle{Kind::unsuited, "a 16-bit a needs a line with mma=wgmma or mma=fp16"};
  if (is_fnuz(problem.a))
    return Obstacle{Kind::unsuited, "the fnuz formats need a line with mma=fp16"};
  if (problem.is_grouped() && (is_split() || split != 1 || swap || k != sm90::kScaleBlock)) {
    return Obstacle{Kind::unsuited,
                    "groups need a K block of 128, and take neither split-K nor swap=1"};
  }
  if (k < sm90::kMmaK) {
    return Obstacle{Kind::k_block, "the K block is shorter than one instruction's 32"};
  }
  if (k != 32 && k != 64 && k != 128) {
    return Obstacle{Kind::transfer, "TMA swizzles a K block of 32, 64 or 128 only"};
  }
  if (std::max(rows, cols) > sm90::kLongestBox) {
    return Obstacle{Kind::transfer, "a TMA box has at most 256 rows"};
  }
  const bool has_fine_steps = swap && !is_split() && cols > 64 && cols < 192;
  if (rows % sm90::kMmaRows != 0 || (cols % (has_fine_steps ? 8 : 16) != 0 && cols != 8)) {
    return Obstacle{Kind::unsuited,
                    "a tile's rows are a multiple of 64, and its columns of 16, or of 8 between 64 "
                    "and 192 in the cooperative schedule with swap=1"};
  }
  const sm90::Tile tile = tile_of(*this, problem);
  if (tile.registers_needed() > tile.consumer_registers(1) || !tile.assembles(1)) {
    return Obstacle{Kind::registers, "the tile's sums do not fit in registers"};
  }
  // Unequal halves would do, but ptxas serializes them.
  if (tile.piece_cols() < cols && cols % 32 != 0) {
    return Obstacle{Kind::registers,
                    "a tile that is summed in halves needs a multiple of 32 columns"};
  }
  return output_obstacle(*this, problem);
}

std::optional<Obstacle> HopperConfig::obstacle(const Problem& problem, const Traits& traits) const {
  if (const auto found = kernel_obstacle(problem, traits)) return found;
  if (problem.irregular && !is_split()) {
    return Obstacle{Kind::unsuited, "only the split schedule writes this layout of output"};
  }
  if (problem.is_batch_invariant(traits) && (split != 1 || k != sm90::kScaleBlock)) {
    return Obstacle{Kind::unsuited, "batch_invariant needs split=1 and a K block of 128"};
  }
  if (const auto found = cluster_obstacle(*this, problem, traits)) return found;
  const int fewest = std::max(stages, kFewestStages);
  if (lay_out_exactly(*this, problem, fewest, sm90::kFewestSlots, !problem.is_grouped()).bytes >
      traits.shared_bytes_per_block) {
    return Obstacle{Kind::shared_memory, "the stages do not fit in shared memory"};
  }
  return std::nullopt;
}

bool spills_in_epilogue(const HopperConfig& config, const Problem& problem) {
  return problem.full_epilogue &&
         tile_of(config, problem).fragments() * config.cols > kWidestWithFullEpilogue;
}

SharedMemory lay_out(const HopperConfig& config, const Problem& problem, const Traits& traits,
                     bool beside_another) {
  const int budget = beside_another ? half_of_shared_memory(traits) : traits.shared_bytes_per_block;
  const bool has_one_tile =
      !config.is_persistent() ||
      (!problem.is_grouped() && grid_of(config, problem).blocks <=
                                    traits.cluster_reach.at(static_cast<size_t>(config.cluster())));
  int stages = std::clamp(budget / tile_of(config, problem).stage_bytes(), kFewestStages,
                          config.stages != 0 ? config.stages : sm90::kMostStages);
  const auto with_slots = [&](int slots) {
    return lay_out_exactly(config, problem, stages, slots, has_one_tile);
  };
  while (stages > kFewestStages && with_slots(sm90::kFewestSlots).bytes > budget) --stages;
  const SharedMemory roomy = with_slots(sm90::kMostSlots);
  return roomy.bytes <= budget ? roomy : with_slots(sm90::kFewestSlots);
}

bool leaves_room_for_another(const HopperConfig& config, const Problem& problem,
                             const Traits& traits) {
  return tile_of(config, problem).resident_blocks() > 1 &&
         lay_out(config, problem, traits).bytes <= half_of_shared_memory(traits);
}

}  // namespace fp8rt::gpu::matmul
