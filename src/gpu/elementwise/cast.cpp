#include "gpu/elementwise/cast.hpp"

#include <algorithm>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

using portable::kVectorLength;

static_assert(portable::kTileSide == Block::kLength, "cast_tiles finds the amaxes of whole lines");

/// Part of a row, such as 1x128.
bool is_short(Block block) { return block.down == 1 && block.across != Block::kWhole; }

/// Tiles would be nearly empty, and so many that it shows.
bool is_ribbon(const Matrix& x) { return x.rows < kVectorLength && x.cols > i64{1} << 16; }

bool can_stream(const Matrix& x, const Quantized& out) {
  if (!out.block.is_tensor() && out.block.down != 1) return false;
  if (is_ribbon(x)) return true;
  // Vectors cannot leave the edges of short blocks to suit the output, so it must suit them.
  return !is_column_major(out.codes) &&
         (!is_short(out.block) || out.codes.has_aligned_rows(kVectorLength));
}

bool are_opposite(std::span<const CastTarget> targets) {
  return targets.size() == 2 &&
         is_column_major(targets[0].out.codes) != is_column_major(targets[1].out.codes);
}

portable::CastOutput output_of(const CastTarget& target) {
  return {view_of(target.out.codes), view_of(target.out.scales),
          target.amaxes ? view_of(*target.amaxes) : portable::View{}, shape_of(target.out.block)};
}

portable::Teams teams_of(const CastTarget& target, int threads) {
  const Matrix& codes = target.out.codes;
  if (is_short(target.out.block)) {
    return teams_for(codes.rows, ceil_div(codes.cols, kVectorLength), portable::kThreads,
                     portable::threads_per_scale(target.out.block.across));
  }
  if (target.out.block == kRowBlock && !target.amaxes) {
    return teams_for_whole_rows(codes.rows, aligned_vectors(codes));
  }
  return teams_for(codes.rows, aligned_vectors(codes), threads);
}

portable::CastRowsParams rows_params(Matrix x, const portable::CastScaler& scaler,
                                     CastTarget target, int threads = portable::kThreads) {
  Matrix& codes = target.out.codes;
  if (target.out.block.is_tensor() && x.is_dense() && codes.is_dense()) {
    x = as_one_row(x);
    codes = as_one_row(codes);
  }
  return {view_of(x), teams_of(target, threads), scaler, output_of(target)};
}

void cast_rows(const Matrix& x, const portable::CastScaler& scaler, const CastTarget& target,
               Sequence& sequence) {
  const portable::CastRowsParams params = rows_params(x, scaler, target);
  sequence.launch(cast_rows_kernel(x.dtype, target.out.codes.dtype),
                  grid_for(params.teams.tiles, std::max(params.teams.size(), portable::kThreads)),
                  params);
  sequence.note("writes an output's codes and scales");
}

void cast_tiles(const Matrix& x, const portable::CastScaler& scaler,
                std::span<const CastTarget> targets, Sequence& sequence) {
  portable::CastTilesParams params{.x = view_of(x), .tiles = tiles_of(x), .scaler = scaler};
  for (const CastTarget& target : targets) {
    (is_column_major(target.out.codes) ? params.by_columns : params.by_rows) = output_of(target);
  }
  sequence.launch(cast_tiles_kernel(x.dtype, targets[0].out.codes.dtype), grid_for(params.tiles),
                  params);
  sequence.note("writes ", targets.size() == 2 ? "both outputs'" : "an output's",
                " codes and scales, through shared memory");
}

}  // namespace

portable::CastScaler cast_scaler(const Quantize& step) {
  using portable::ScaleSource;
  const Recipe& recipe = step.scaler.recipe;
  portable::CastScaler scaler{.source = ScaleSource::blocks,
                              .ceiling = recipe.ceiling(),
                              .power_of_two = recipe.power_of_two ? 1 : 0,
                              .overflow_to_nan = recipe.overflow_to_nan ? 1 : 0,
                              .state = step.scaler.state,
                              .replay_counter = step.scaler.replay_counter,
                              .stale = step.scaler.stale ? 1 : 0,
                              .static_scale = step.scaler.static_scale,
                              .ends_replay = step.scaler.replay_counter != 0 ? 1 : 0};
  if (!has_one_scale(step)) return scaler;
  if (recipe.scaling == Scaling::fixed) {
    scaler.source = ScaleSource::fixed;
    return scaler;
  }
  scaler.source = recipe.scaling == Scaling::delayed ? ScaleSource::delayed : ScaleSource::tensor;
  if (const auto& supplied = step.amaxes[0] ? step.amaxes[0] : step.amaxes[1]) {
    scaler.amaxes = supplied->address;
    scaler.amax_count = scaler.amax_is_supplied = 1;
  }
  return scaler;
}

bool has_one_scale(const Quantize& step) {
  return std::ranges::all_of(step.outs,
                             [](const auto& out) { return !out || out->block.is_tensor(); });
}

void choose_cast_kernels(const Matrix& x, std::span<CastTarget> targets) {
  const bool together = are_opposite(targets) && !is_ribbon(x);
  for (CastTarget& target : targets) target.streams = !together && can_stream(x, target.out);
}

bool holds_whole_blocks(const Matrix& x, const CastTarget& target) {
  if (target.out.block == kColumnBlock) return x.rows <= portable::kTileSide;
  if (target.out.block != kRowBlock) return !target.out.block.is_tensor();
  if (!target.streams) return x.cols <= portable::kTileSide;
  return aligned_vectors(target.out.codes) <=
         i64{portable::kLargestTeam} * portable::kVectorsPerThread;
}

bool cast_delayed_rows(const Matrix& x, const portable::CastScaler& scaler,
                       const Strategy& strategy, std::span<const CastTarget> targets,
                       Sequence& sequence) {
  if (!sequence.traits().has_counters() || targets.size() != 1 || !targets[0].streams) return false;
  portable::CastRowsParams params = rows_params(x, scaler, targets[0], strategy.threads);
  Geometry geometry = grid_for(params.teams.tiles, strategy.threads);
  const u32 blocks = geometry.grid[0] * geometry.grid[1];
  if (blocks != params.teams.tiles.down * params.teams.tiles.across) return false;
  geometry.uses_counters = true;
  params.reducing_blocks = std::min(blocks, static_cast<u32>(strategy.blocks));
  sequence.launch(cast_rows_kernel(x.dtype, targets[0].out.codes.dtype, true), geometry, params);
  sequence.note("writes an output's codes and scale");
  return true;
}

void cast(const Matrix& x, const portable::CastScaler& scaler, std::span<const CastTarget> targets,
          Sequence& sequence) {
  if (are_opposite(targets) && !targets[0].streams && !targets[1].streams) {
    cast_tiles(x, scaler, targets, sequence);
    return;
  }
  for (const CastTarget& target : targets) {
    portable::CastScaler own = scaler;
    if (&target != &targets.back()) own.ends_replay = 0;
    if (target.streams) {
      cast_rows(x, own, target, sequence);
    } else {
      cast_tiles(x, own, {&target, 1}, sequence);
    }
  }
}

}  // namespace fp8rt::gpu::elementwise
