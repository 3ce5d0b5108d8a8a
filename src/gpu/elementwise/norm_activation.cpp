// Lowers norms and activations. A kernel writes a result's FP8 outputs itself where it can, and
// otherwise writes real values, which a Quantize step then reads.
#include "portable/norm_activation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>

#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/cast.hpp"
#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {
namespace elementwise {
namespace {

using portable::ResultParams;
using portable::RowTeams;
using portable::ScaleSource;

// ---- Rows

constexpr i64 kElementsOfThread = i64{portable::kVectorsPerThread} * portable::kVectorLength;
constexpr int kThreadsOfSmallTeams = 128;
/// Of a launch that leaves a partial amax for each, all of which every block of the next one reads.
constexpr i64 kMeasuringBlocks = 512;
/// Of a norm's backward pass that sums columns: one wave on a large GPU. It is the same for all, so
/// that the order of the sums depends on the shape alone.
constexpr i64 kSummingThreads = 1 << 16;

RowTeams row_teams(const Matrix& x, const Traits& traits, int largest = portable::kThreads) {
  const i64 threads = ceil_div(x.cols, kElementsOfThread);
  RowTeams teams{.rows = x.rows, .cols = x.cols, .segments = ceil_div(threads, largest)};
  if (threads <= traits.warp_size) {
    teams.size = static_cast<i32>(std::bit_ceil(static_cast<u32>(threads)));
    teams.log2_span = std::countr_zero(static_cast<u32>(teams.size));
    teams.per_block = kThreadsOfSmallTeams / teams.size;
  } else {
    teams.size = static_cast<i32>(round_up(ceil_div(threads, teams.segments), traits.warp_size));
    teams.log2_span = std::countr_zero(static_cast<u32>(portable::kThreads));
    teams.per_block = 1;
  }
  teams.groups = std::max<i64>(1, ceil_div(x.rows, teams.per_block));
  return teams;
}

int threads_of(const RowTeams& teams) { return teams.size * teams.per_block; }

/// What a block's rows take in shared memory.
i64 cache_bytes(const RowTeams& teams, DType dtype) {
  return teams.segments * threads_of(teams) * kElementsOfThread * size_of(dtype);
}

bool fits_shared(i64 bytes, const Traits& traits, int static_bytes = portable::kRowsStaticBytes) {
  return bytes + static_bytes <= traits.shared_bytes_per_block;
}

bool has_whole_vectors(std::initializer_list<std::optional<Matrix>> matrices) {
  return std::ranges::all_of(matrices, [](const std::optional<Matrix>& matrix) {
    return !matrix || (matrix->cols % portable::kVectorLength == 0 &&
                       matrix->has_aligned_rows(portable::kAccessBytes));
  });
}

portable::View view_or_none(const std::optional<Matrix>& matrix) {
  return matrix ? view_of(*matrix) : portable::View{};
}

// ---- Results

Block block_of(const Destination& result) {
  return result.outs[0] ? result.outs[0]->block : result.outs[1]->block.transposed();
}

bool has_fnuz(const Destination& result) {
  return result.has_fp8() && is_fnuz(result.scaler.recipe.format);
}

/// Whether a RowWriter can write its FP8 outputs, given the room to cache a row.
bool lies_along_rows(const Destination& result) {
  if (!result.has_fp8()) return true;
  if (result.outs[1]) return false;
  const Quantized& out = *result.outs[0];
  return (out.block.is_tensor() || out.block.down == 1) &&
         out.codes.has_aligned_rows(portable::kVectorLength);
}

bool caches_row(const Destination& result, const RowTeams& teams) {
  return result.has_fp8() && block_of(result) == kRowBlock && teams.segments > 1;
}

/// Takes the FP8 outputs from a result, and returns the step that writes them after the kernel.
std::optional<Quantize> unfuse(Destination& result, const Matrix& like, Sequence& sequence) {
  if (!result.has_fp8()) return std::nullopt;
  if (!result.values) {
    result.values = sequence.scratch().take_matrix(like.dtype, like.rows, like.cols);
  }
  Quantize step = result.quantizing();
  result.outs = {};
  return step;
}

portable::CastOutput cast_output(const std::optional<Quantized>& out) {
  if (!out) return {};
  return {view_of(out->codes), view_of(out->scales), {}, shape_of(out->block)};
}

ResultParams result_params(const Destination& result) {
  if (!result.has_fp8()) return {.values = view_or_none(result.values)};
  const DType format = result.scaler.recipe.format;
  return {.values = view_or_none(result.values),
          .by_rows = cast_output(result.outs[0]),
          .by_columns = cast_output(result.outs[1]),
          .scaler = cast_scaler({.scaler = result.scaler, .outs = result.outs}),
          .has_fp8 = 1,
          .is_e5m2 = format == DType::e5m2 || format == DType::e5m2fnuz ? 1 : 0};
}

bool may_need_tensor_amax(const ResultParams& result) {
  const ScaleSource source = result.scaler.source;
  return result.has_fp8 != 0 && (source == ScaleSource::tensor || source == ScaleSource::delayed);
}

i64 blocks_of(const Geometry& geometry) { return i64{geometry.grid[0]} * geometry.grid[1]; }

void take_partial_amaxes(ResultParams& result, i64 count, Sequence& sequence) {
  if (!may_need_tensor_amax(result)) return;
  result.partial_amaxes = sequence.scratch().take(static_cast<u64>(count) * sizeof(float));
  result.scaler.amaxes = result.partial_amaxes;
  result.scaler.amax_count = static_cast<i32>(count);
}

/// Leaves what a launch that measures needs of the result, and returns whether that is anything.
bool only_measure(ResultParams& result) {
  result.values = {};
  const bool has_tables = result.by_rows.amaxes.cols != 0 || result.by_columns.amaxes.cols != 0;
  if (!has_tables && !may_need_tensor_amax(result)) result.has_fp8 = 0;
  return result.has_fp8 != 0;
}

void note_measuring(Sequence& sequence) {
  sequence.note("finds the results' amaxes, or ends at once if their scalers are seeded");
}

// ---- Norms

portable::ColumnValues column_values(const std::optional<Matrix>& vector, float offset) {
  if (!vector) return {.offset = offset};
  return {vector->address, view_of(*vector).col_stride, vector->dtype, offset};
}

portable::NormParams norm_params(const Norm& norm, const Traits& traits) {
  return {.teams = row_teams(norm.x, traits),
          .x = view_of(norm.x),
          .weight = column_values(norm.weight, norm.zero_centered || !norm.weight ? 1 : 0),
          .epsilon = norm.epsilon,
          .per_column = 1 / static_cast<float>(norm.x.cols),
          .centers = norm.centers ? 1 : 0};
}

struct NormLaunch {
  const Norm& norm;
  bool backward;
  bool aligned;
  bool can_fuse;
  i64 most_blocks;
  i64 shared_bytes;
};

void launch_norm(const NormLaunch& launch, portable::NormParams params, Destination result,
                 Sequence& sequence) {
  const Matrix& x = launch.norm.x;
  const bool fnuz = has_fnuz(result);
  const bool fuses = launch.aligned && launch.can_fuse && lies_along_rows(result);
  const auto quantizing = fuses ? std::nullopt : unfuse(result, x, sequence);
  const bool short_rows = params.teams.segments == 1;
  const Kernel kernel = norm_kernel(x.dtype, launch.backward, launch.aligned, fnuz, short_rows);
  const auto geometry_of = [&](i64 most_blocks) {
    Geometry geometry = grid_for({1, params.teams.groups}, threads_of(params.teams), most_blocks);
    geometry.shared_bytes = static_cast<u32>(launch.shared_bytes);
    return geometry;
  };
  params.result = result_params(result);
  if (may_need_tensor_amax(params.result)) {
    const Geometry geometry = geometry_of(kMeasuringBlocks);
    take_partial_amaxes(params.result, blocks_of(geometry), sequence);
    portable::NormParams measuring = params;
    measuring.measures = 1;
    measuring.sum = measuring.partials[0] = measuring.partials[1] = {};
    only_measure(measuring.result);
    sequence.launch(kernel, geometry, measuring);
    note_measuring(sequence);
  }
  sequence.launch(kernel, geometry_of(launch.most_blocks), params);
  sequence.note(launch.backward ? "differentiates the norm of " : "normalizes ", x,
                result.has_fp8() ? " and quantizes the result" : "");
  if (quantizing) lower(*quantizing, sequence);
  // A single row has no pitch to spoil its alignment.
  if (sequence.purpose() == Purpose::prepare && x.cols % portable::kVectorLength == 0) {
    sequence.also_prepare(norm_kernel(x.dtype, launch.backward, true, fnuz, short_rows));
  }
}

/// Rows without columns still have scales.
void write_empty(Destination result, const Matrix& like, Sequence& sequence) {
  result.values = like;
  if (result.has_fp8()) lower(result.quantizing(), sequence);
}

// ---- Activations

enum class Walk : u8 { rows, tiles, unfused };

/// The slots of `activation_tiles`: the results after the first, up to the last that is FP8.
i64 tiles_cache_bytes(const Activate& step) {
  if (!step.grad_y) return 0;
  const bool has_second =
      step.results[step.packed ? Activate::kGradX : Activate::kGradUp].has_fp8();
  const int cached = step.results[Activate::kY].has_fp8() ? 2 : static_cast<int>(has_second);
  return i64{cached} * portable::kTileSide * portable::kTileSide * size_of(step.x.dtype);
}

i64 rows_cache_bytes(const Activate& step, const RowTeams& teams) {
  return cache_bytes(teams, step.x.dtype) *
         std::ranges::count_if(step.results,
                               [&](const Destination& r) { return caches_row(r, teams); });
}

Walk choose_walk(const Activate& step, const RowTeams& teams, const Traits& traits) {
  const bool fnuz = std::ranges::any_of(step.results, has_fnuz);
  if (std::ranges::any_of(
          step.results, [&](const Destination& r) { return r.has_fp8() && has_fnuz(r) != fnuz; })) {
    return Walk::unfused;
  }
  bool by_rows = std::ranges::all_of(step.results, lies_along_rows) &&
                 fits_shared(rows_cache_bytes(step, teams), traits);
  if (const Destination& both = step.results[Activate::kGradX]; step.packed && both.has_fp8()) {
    // The kernels take packed gradients as two results, which can share only a table of amaxes.
    const auto splits_block = [&](const std::optional<Quantized>& out) {
      return out && out->block.across != Block::kWhole && step.x.cols % out->block.across != 0;
    };
    if (std::ranges::any_of(both.outs, splits_block)) return Walk::unfused;
    by_rows = by_rows && block_of(both) != kRowBlock;
  }
  if (by_rows) return Walk::rows;
  return fits_shared(tiles_cache_bytes(step), traits, portable::kTilesStaticBytes) ? Walk::tiles
                                                                                   : Walk::unfused;
}

/// Gives a table of amaxes, all zeros, to each output whose blocks are whole rows or columns.
void take_line_amaxes(std::span<ResultParams> results, Sequence& sequence) {
  const auto for_each_table = [&](auto work) {
    for (ResultParams& result : results) {
      for (portable::CastOutput* out : {&result.by_rows, &result.by_columns}) {
        const Block block{out->block.down, out->block.across};
        if (block == kRowBlock || block == kColumnBlock) work(out->scales, out->amaxes);
      }
    }
  };
  i64 count = 0;
  for_each_table([&](const portable::View& scales, auto&) { count += scales.rows * scales.cols; });
  if (count == 0) return;
  const Matrix all = sequence.scratch().take_matrix(DType::float32, 1, count);
  clear_amaxes(all, sequence);
  i64 used = 0;
  for_each_table([&](const portable::View& scales, portable::View& amaxes) {
    amaxes = view_of(Matrix::dense(all.at(0, used), DType::float32, scales.rows, scales.cols));
    used += scales.rows * scales.cols;
  });
}

/// The left or the right half of a packed gradient, whose launch that measures has so many blocks.
ResultParams half_of(ResultParams both, bool right, int element_size, i64 measuring_blocks) {
  const auto halve = [&](portable::View& view, i64 size) {
    view.cols /= 2;
    if (right) view.address += static_cast<u64>(view.cols * view.col_stride * size);
  };
  halve(both.values, element_size);
  for (portable::CastOutput* out : {&both.by_rows, &both.by_columns}) {
    halve(out->codes, 1);
    if (out->block.across == Block::kWhole) continue;
    halve(out->scales, sizeof(float));
    halve(out->amaxes, sizeof(float));
  }
  if (right) {
    both.partial_amaxes += static_cast<u64>(measuring_blocks) * sizeof(float);
    both.scaler.ends_replay = 0;
  }
  return both;
}

void launch_activation(const Activate& step, const RowTeams& teams, const Kernel& kernel,
                       bool in_tiles, Sequence& sequence) {
  portable::ActivationParams params{.teams = teams,
                                    .tiles = tiles_of(step.x),
                                    .x = view_of(step.x),
                                    .up = view_or_none(step.up),
                                    .grad_y = view_or_none(step.grad_y),
                                    .kind = step.kind,
                                    .clamp = step.clamp};
  const std::span results(params.results);
  results[0] = result_params(step.results[step.grad_y ? Activate::kGradX : Activate::kY]);
  if (step.grad_y) {
    results[1] = result_params(step.results[Activate::kGradUp]);
    results[2] = result_params(step.results[Activate::kY]);
  }
  const i64 shared_bytes = in_tiles ? tiles_cache_bytes(step) : rows_cache_bytes(step, teams);
  const auto geometry_of = [&](i64 most_blocks) {
    const portable::Tiling parts{shared_bytes == 0 ? teams.segments : 1, teams.groups};
    Geometry geometry = in_tiles ? grid_for(params.tiles, portable::kThreads, most_blocks)
                                 : grid_for(parts, threads_of(teams), most_blocks);
    geometry.shared_bytes = static_cast<u32>(shared_bytes);
    return geometry;
  };

  const Geometry measuring_geometry = geometry_of(
      std::ranges::any_of(results, may_need_tensor_amax) ? kMeasuringBlocks : kMostBlocks);
  const i64 blocks = blocks_of(measuring_geometry);
  const bool has_halves = step.packed && step.grad_y;
  for (ResultParams& result : results) {
    take_partial_amaxes(result, has_halves && &result == results.data() ? 2 * blocks : blocks,
                        sequence);
  }
  if (in_tiles) take_line_amaxes(results, sequence);
  if (has_halves) {
    results[1] = half_of(results[0], true, size_of(step.x.dtype), blocks);
    results[0] = half_of(results[0], false, size_of(step.x.dtype), blocks);
  }

  portable::ActivationParams measuring = params;
  for (ResultParams& result : measuring.results) measuring.measures |= only_measure(result) ? 1 : 0;
  if (measuring.measures != 0) {
    sequence.launch(kernel, measuring_geometry, measuring);
    note_measuring(sequence);
  }
  sequence.launch(kernel, geometry_of(kMostBlocks), params);
  sequence.note(
      step.grad_y ? "differentiates the activation of " : "activates ", step.x,
      std::ranges::any_of(step.results, &Destination::has_fp8) ? " and quantizes the result" : "");
}

}  // namespace
}  // namespace elementwise

void lower(const NormForward& step, Sequence& sequence) {
  using namespace elementwise;
  const Norm& norm = step.norm;
  if (norm.x.cols == 0) {
    write_empty(step.y, norm.x, sequence);
    return;
  }
  portable::NormParams params = norm_params(norm, sequence.traits());
  const i64 bytes = cache_bytes(params.teams, norm.x.dtype);
  const bool caches = params.teams.segments > 1 && fits_shared(bytes, sequence.traits());
  params.addend = view_or_none(step.residual);
  params.caches = caches ? 1 : 0;
  params.bias = column_values(norm.bias, 0);
  params.sum = view_or_none(step.sum);
  launch_norm({.norm = norm,
               .aligned = has_whole_vectors(
                   {norm.x, norm.weight, norm.bias, step.residual, step.sum, step.y.values}),
               .can_fuse = caches || !caches_row(step.y, params.teams),
               .most_blocks = kMostBlocks,
               .shared_bytes = caches ? bytes : 0},
              params, step.y, sequence);
}

void lower(const NormBackward& step, Sequence& sequence) {
  using namespace elementwise;
  const Norm& norm = step.norm;
  if (norm.x.cols == 0) {
    write_empty(step.grad_x, norm.x, sequence);
    return;
  }
  portable::NormParams params = norm_params(norm, sequence.traits());
  const RowTeams& teams = params.teams;
  const i64 blocks = std::min(teams.groups, kSummingThreads / threads_of(teams));
  std::array<Matrix, 2> partials;
  i64 bytes = 0;
  for (size_t i = 0; i < partials.size(); ++i) {
    if (!step.sums.at(i)) continue;
    partials.at(i) = sequence.scratch().take_matrix(
        DType::float32, blocks, teams.segments * teams.size * kElementsOfThread);
    params.partials[i] = view_of(partials.at(i));
    bytes += cache_bytes(teams, DType::float32);
  }
  const bool caches = fits_shared(bytes, sequence.traits());
  params.addend = view_or_none(step.grad_sum);
  params.caches = caches ? 1 : 0;
  params.grad_y = view_of(step.grad_y);
  launch_norm({.norm = norm,
               .backward = true,
               .aligned = has_whole_vectors(
                   {norm.x, norm.weight, step.grad_y, step.grad_sum, step.grad_x.values}),
               .can_fuse = !caches_row(step.grad_x, teams),
               .most_blocks = bytes != 0 ? blocks : kMostBlocks,
               .shared_bytes = caches ? bytes : 0},
              params, step.grad_x, sequence);
  for (size_t i = 0; i < partials.size(); ++i) {
    if (const auto& sum = step.sums.at(i)) {
      lower(SumRows{partials.at(i).col_range(0, norm.x.cols), *sum, step.accumulate}, sequence);
    }
  }
}

void lower(const Activate& step, Sequence& sequence) {
  using namespace elementwise;
  const Matrix& x = step.x;
  if (x.cols == 0) {
    for (const Destination& result : step.results) write_empty(result, x, sequence);
    return;
  }
  const bool backward = step.grad_y.has_value();
  const RowTeams teams =
      row_teams(x, sequence.traits(), portable::largest_activation_team(backward));
  const bool fnuz = std::ranges::any_of(step.results, has_fnuz);
  const bool aligned =
      has_whole_vectors({x, step.up, step.grad_y, step.values_of(Activate::kY),
                         step.values_of(Activate::kGradX), step.values_of(Activate::kGradUp)});
  const Walk walk = aligned ? choose_walk(step, teams, sequence.traits()) : Walk::unfused;

  Activate fused = step;
  std::array<std::optional<Quantize>, 3> quantizings;
  for (size_t i = 0; walk == Walk::unfused && i < quantizings.size(); ++i) {
    quantizings.at(i) = unfuse(fused.results.at(i), step.shape_of(i), sequence);
  }
  const Kernel tiles = activation_tiles_kernel(x.dtype, backward, fnuz);
  const Kernel rows = activation_rows_kernel(x.dtype, backward, aligned, fnuz);
  launch_activation(fused, teams, walk == Walk::tiles ? tiles : rows, walk == Walk::tiles,
                    sequence);
  for (const auto& quantizing : quantizings) {
    if (quantizing) lower(*quantizing, sequence);
  }
  // A single row has no pitch to spoil its alignment.
  if (sequence.purpose() == Purpose::prepare && x.cols % portable::kVectorLength == 0) {
    sequence.also_prepare(activation_rows_kernel(x.dtype, backward, true, fnuz));
    if (!aligned) {
      sequence.also_prepare(tiles);
      sequence.also_prepare(fill_kernel());
    }
  }
}

}  // namespace fp8rt::gpu
