// Lowers the steps around a grouped matmul: quantizing stacks and ragged groups, and the routing of
// an experts layer. No choice of kernel here depends on the number of rows.
#include "portable/grouped.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "core/error.hpp"
#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/cast.hpp"
#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {
namespace elementwise::grouped {
namespace {

using portable::kThreads;
using portable::kTileSide;
using portable::kVectorLength;
using portable::ScaleSource;
using portable::SlotResult;
using portable::SlotTiling;
using portable::SlotView;
using Outputs = std::array<std::optional<Quantized>, 2>;

static_assert(Groups::kSlot == kTileSide);

i32 flag(bool value) { return value ? 1 : 0; }

/// Whether every row is made of whole, aligned vectors.
bool is_aligned(const Matrix& x) {
  const int size = size_of(x.dtype);
  const int bytes = std::min(kVectorLength * size, portable::kAccessBytes);
  return x.cols % kVectorLength == 0 && x.has_aligned_rows(bytes) &&
         x.matrix_stride * size % bytes == 0;
}

portable::RealView real_view(const std::optional<Matrix>& matrix) {
  return matrix ? portable::RealView{view_of(*matrix), matrix->dtype} : portable::RealView{};
}

portable::Routes routes_of(const std::optional<Routing>& routing) {
  if (!routing) return {};
  return {routing->rows, routing->pairs, static_cast<i32>(routing->tokens),
          static_cast<i32>(routing->top_k)};
}

// ---- Slots

portable::SlotInput slot_input(const Matrix& x, const std::optional<Routing>& routing = {}) {
  return {view_of(x), x.matrix_stride, routes_of(routing), flag(is_aligned(x))};
}

/// Where there is work to spare, a block takes several tiles of its slot, and finds the rows once.
///
/// A token is gathered once for each of its experts. Going down all slots before moving across then
/// leaves the same few columns of every token in L2.
SlotTiling tiling_of(i64 slots, Address table, const portable::SlotInput& input,
                     const Traits& traits) {
  constexpr i64 kBlocksOfMultiprocessor = 24;
  const bool gathers = input.routes.pairs != 0;
  const i64 tiles = std::max<i64>(1, ceil_div(input.x.cols, kTileSide));
  const i64 spare = slots * tiles / (traits.multiprocessors * kBlocksOfMultiprocessor);
  const i64 parts = ceil_div(tiles, std::clamp<i64>(spare, 1, gathers ? 4 : 2));
  return {.blocks = gathers ? portable::Tiling{slots * parts, 1} : portable::Tiling{slots, parts},
          .table = table,
          .slots = static_cast<u32>(slots),
          .depth = static_cast<u32>(ceil_div(tiles, parts))};
}

/// Scratch that `find_slots` fills.
struct SlotTable {
  Address slots;
  Address slots_of_groups;
  Address amaxes;
};

SlotTable find_slots(const Groups& groups, i64 amax_count, Sequence& sequence) {
  const auto bytes_of = [](i64 slots) { return static_cast<u64>(slots) * sizeof(portable::Slot); };
  const u64 tables = bytes_of(groups.slots() + groups.count);
  const Address first =
      sequence.scratch().take(tables + static_cast<u64>(amax_count) * sizeof(float));
  const SlotTable table{first, first + bytes_of(groups.slots()), first + tables};
  const portable::RaggedGroups ragged{groups.ends, groups.counts, static_cast<i32>(groups.count),
                                      static_cast<i32>(groups.rows)};
  // Each warp reads all the ends before its own, so a warp for each of very many groups is slow.
  constexpr i64 kMostThreads = 1 << 15;
  const i64 threads = std::max(groups.count * sequence.traits().warp_size, amax_count);
  sequence.launch(find_slots_kernel(), thread_for_each(std::min(threads, kMostThreads)),
                  portable::FindSlotsParams{ragged, table.slots, table.slots_of_groups,
                                            table.amaxes, amax_count});
  sequence.note("divides ", groups.count, " groups into slots of ", kTileSide, " rows");
  return table;
}

// ---- Quantizing in slots

/// Of scales, or of amaxes that are shaped like them.
SlotView block_view(const Matrix& table, Block block) {
  SlotView view{.address = table.address,
                .group_stride = table.matrix_stride,
                .col_stride = block.across == Block::kWhole ? 0 : table.col_stride};
  if (block.down == 1) {
    view.first_row_stride = view.row_stride = table.row_stride;
  } else if (block.down != Block::kWhole) {
    view.slot_stride = table.row_stride;
  } else if (table.rows > 1) {
    view.group_stride = table.row_stride;
  }
  return view;
}

/// The FP8 outputs of a kernel of slots, and the amaxes that an earlier launch must find for them.
class SlotOutputs {
 public:
  SlotOutputs(const ScalerView& scaler, const Outputs& outs, bool is_ragged)
      : scaler_(scaler), outs_(outs), is_ragged_(is_ragged) {
    for (auto& out : outs_) {
      if (out && out->scales.empty()) out.reset();
    }
  }

  bool has_any() const { return outs_[0] || outs_[1]; }

  i64 amax_count() const { return amax_count(0) + (has_lines() ? amax_count(1) : 0); }

  /// `amaxes` has room for `amax_count` floats.
  SlotResult result(Address amaxes) const {
    SlotResult result{.has_lines = flag(has_lines()),
                      .is_measured = flag(is_measured()),
                      .is_e5m2 = flag(is_e5m2(scaler_.recipe.format)),
                      .scaler = cast_scaler({.scaler = scaler_, .outs = outs_})};
    if (is_dynamic()) result.scaler.source = ScaleSource::blocks;
    // Only recording is no replay of a cast.
    if (!has_any()) result.scaler.replay_counter = result.scaler.ends_replay = 0;
    result.scaler.amaxes = amaxes;
    result.scaler.amax_count = flag(!is_dynamic() && amax_count() != 0);
    for (size_t i = 0; i < outs_.size(); ++i) {
      if (!outs_.at(i)) continue;
      const Quantized& out = *outs_.at(i);
      portable::SlotOutput& output = result.outs[has_lines() ? flag(out.block.across == 1) : i];
      const portable::View codes = view_of(out.codes);
      const bool is_padded = is_ragged_ && i == 1;
      output = {.codes = {.address = codes.address,
                          .group_stride = out.codes.matrix_stride,
                          .slot_stride = is_padded ? kTileSide * codes.row_stride : 0,
                          .first_row_stride = is_padded ? 0 : codes.row_stride,
                          .row_stride = codes.row_stride,
                          .col_stride = codes.col_stride},
                .scales = block_view(out.scales, out.block),
                .is_aligned = flag(is_aligned(out.codes)),
                .is_column_major = flag(is_column_major(out.codes)),
                .is_padded = flag(is_padded)};
      if (!is_measured()) continue;
      Matrix table = amax_table(out);
      table.address =
          amaxes + static_cast<u64>(i == 1 && has_lines() ? amax_count(0) : 0) * sizeof(float);
      output.amaxes = block_view(table, out.block);
    }
    return result;
  }

 private:
  const Quantized& any() const { return outs_[0] ? *outs_[0] : *outs_[1]; }
  bool is_dynamic() const { return scaler_.recipe.scaling == Scaling::dynamic; }
  bool has_lines() const { return has_any() && any().block.down != any().block.across; }

  bool is_measured() const {
    return has_any() && scaler_.recipe.scaling != Scaling::fixed &&
           (any().block.down == Block::kWhole || any().block.across == Block::kWhole);
  }

  /// A delayed scaler has one amax for a whole stack.
  Matrix amax_table(const Quantized& out) const {
    const Matrix& scales = out.scales;
    return Matrix::dense(0, DType::float32, scales.rows, scales.cols)
        .stacked(is_dynamic() ? scales.matrices : 1);
  }

  /// Outputs with one scale share a table, which counts as the first's.
  i64 amax_count(size_t index) const {
    if (!is_measured() || (has_lines() && !outs_.at(index))) return 0;
    const Matrix table = amax_table(has_lines() ? *outs_.at(index) : any());
    return static_cast<i64>(allocation_bytes(table) / sizeof(float));
  }

  ScalerView scaler_;
  Outputs outs_;
  bool is_ragged_;
};

void cast_slots(const Matrix& x, const ScalerView& scaler, portable::CastGroupsParams params,
                Sequence& sequence) {
  const Kernel kernel = cast_groups_kernel(x.dtype, is_fnuz(scaler.recipe.format));
  if (params.result.is_measured != 0) {
    params.measures = 1;
    sequence.launch(kernel, grid_for(params.tiling.blocks), params);
    sequence.note("finds each group's amaxes", scaler.recipe.scaling == Scaling::delayed
                                                   ? ", or ends at once if the scaler is seeded"
                                                   : "");
    params.measures = 0;
  }
  sequence.launch(kernel, grid_for(params.tiling.blocks), params);
  sequence.note(params.input.routes.pairs != 0 ? "gathers and quantizes " : "quantizes ", x,
                " group by group");
}

/// Whether each row's codes and scales depend on that row alone.
bool lie_along_rows(const Outputs& outs) { return outs[0] && !outs[1] && outs[0]->block.down == 1; }

/// The stack as one matrix, if it has row scales alone. That saves a pass for the amaxes.
std::optional<Quantize> as_one_matrix(const QuantizeStack& step) {
  if (!step.x.is_stack()) return Quantize{step.scaler, step.x, step.outs};
  const auto& out = step.outs[0] ? step.outs[0] : step.outs[1];
  if ((step.outs[0] && step.outs[1]) || !out || out->block != kRowBlock || step.x.rows <= 1) {
    return std::nullopt;
  }
  const auto x = step.x.folded();
  const auto codes = out->codes.folded();
  const auto scales = out->scales.folded();
  if (!x || !codes || !scales) return std::nullopt;
  return Quantize{step.scaler, *x, {Quantized{*codes, *scales, kRowBlock}}};
}

/// `step` is in the orientation in which x is read.
void quantize_stack(const QuantizeStack& step, Sequence& sequence) {
  const Matrix& x = step.x;
  const i64 slots_of_matrix = tiles_of(x).down;
  constexpr i64 kMost = std::numeric_limits<i32>::max();
  if (x.rows > kMost || slots_of_matrix * x.matrices > kMost) {
    unsupported("x is ", x, ", but a GPU quantizes a stack of at most ", kMost,
                " rows to a matrix, and as many blocks of 128 rows in all");
  }
  const SlotOutputs outputs(step.scaler, step.outs, false);
  if (!outputs.has_any() && step.scaler.recipe.scaling != Scaling::delayed) return;
  Matrix amaxes;
  if (outputs.amax_count() != 0) {
    amaxes = sequence.scratch().take_matrix(DType::float32, 1, outputs.amax_count());
    clear_amaxes(amaxes, sequence);
  }
  SlotTiling tiling = tiling_of(slots_of_matrix * x.matrices, 0, slot_input(x), sequence.traits());
  tiling.slots_of_matrix = static_cast<u32>(slots_of_matrix);
  tiling.rows_of_matrix = static_cast<i32>(x.rows);
  cast_slots(x, step.scaler, {tiling, slot_input(x), 0, outputs.result(amaxes.address)}, sequence);
}

/// Returns false, having done nothing, if a row under one scale is too long for the kernel.
bool dispatch(const QuantizeGroups& step, Sequence& sequence) {
  const Quantized& out = *step.outs[0];
  const i64 vectors = ceil_div(step.x.cols, kVectorLength);
  const bool spans_row = out.block == kRowBlock;
  if (spans_row && vectors > i64{portable::kLargestTeam} * portable::kVectorsPerThread)
    return false;
  if (out.scales.empty()) return true;
  const portable::Teams teams =
      spans_row ? teams_for_whole_rows(step.x.rows, vectors)
                : teams_for(step.x.rows, vectors, kThreads, Block::kLength / kVectorLength);
  const DType format = out.codes.dtype;
  sequence.launch(
      dispatch_kernel(step.x.dtype, is_fnuz(format)),
      grid_for(teams.tiles, std::max(teams.size(), kThreads)),
      portable::DispatchParams{view_of(step.x),
                               teams,
                               routes_of(step.routing),
                               {view_of(out.codes), view_of(out.scales), {}, shape_of(out.block)},
                               cast_scaler({.scaler = step.scaler, .outs = step.outs}),
                               flag(is_e5m2(format))});
  sequence.note("quantizes each token of ", step.x, " into its sorted rows");
  return true;
}

// ---- The experts' activation

/// Takes the FP8 outputs from a result, and returns the step that writes them from its values.
std::optional<QuantizeGroups> quantize_apart(Activate& step, size_t index, const Groups& groups,
                                             Sequence& sequence) {
  Destination& result = step.results.at(index);
  if (!result.has_fp8()) return std::nullopt;
  if (!result.values) {
    const Matrix like = step.shape_of(index);
    result.values = sequence.scratch().take_matrix(like.dtype, like.rows, like.cols);
  }
  return QuantizeGroups{result.scaler, *result.values, groups, {}, std::exchange(result.outs, {})};
}

void activate_forward(const ActivateGroups& step, Sequence& sequence) {
  Activate dense = step.activate;
  std::optional<QuantizeGroups> quantizing;
  if (!lie_along_rows(dense.results[Activate::kY].outs)) {
    quantizing = quantize_apart(dense, Activate::kY, step.groups, sequence);
  }
  lower(dense, sequence);
  if (quantizing) lower(*quantizing, sequence);
}

/// Where the kernel keeps its second and third results while it quantizes the first.
i64 cached_bytes(const Activate& step) {
  return i64{2} * kTileSide * kTileSide * size_of(step.x.dtype);
}

bool can_fuse(const Activate& step, const Traits& traits) {
  // The kernel takes packed gradients as two results, which cannot share a block of 1x128.
  const auto& by_rows = step.results[Activate::kGradX].outs[0];
  const bool splits_block = step.packed && by_rows && by_rows->block.across != Block::kWhole &&
                            step.x.cols % by_rows->block.across != 0;
  return !splits_block && step.x.cols != 0 &&
         cached_bytes(step) + portable::kSlotsStaticBytes <= traits.shared_bytes_per_block;
}

void differentiate(const ActivateGroups& step, const Activate& activate, const Matrix& dots,
                   Sequence& sequence) {
  const Destination& grad = activate.results[Activate::kGradX];
  const Destination& y = activate.results[Activate::kY];
  const SlotOutputs of_grad(grad.scaler, grad.outs, true);
  const SlotOutputs of_y(y.scaler, y.outs, true);
  const i64 amax_count = of_grad.amax_count() + of_y.amax_count();
  const SlotTable table = find_slots(step.groups, amax_count, sequence);
  const Matrix& x = activate.x;
  const bool caches = grad.has_fp8() || y.has_fp8();
  portable::ActivateGroupsParams params{
      .tiling = tiling_of(step.groups.slots(), table.slots, slot_input(x), sequence.traits()),
      .x = view_of(x),
      .up = activate.up ? view_of(*activate.up) : portable::View{},
      .grad_y = view_of(*activate.grad_y),
      .kind = activate.kind,
      .clamp = activate.clamp,
      .is_aligned = flag(is_aligned(x) && is_aligned(activate.up.value_or(x)) &&
                         is_aligned(*activate.grad_y)),
      .routes = routes_of(step.routing),
      .weights = real_view(step.weights),
      .caches = flag(caches),
      .results = {
          of_grad.result(table.amaxes),
          of_y.result(table.amaxes + static_cast<u64>(of_grad.amax_count()) * sizeof(float))}};
  // A packed gradient's halves may be ragged even if its rows are not.
  if (x.cols % kVectorLength != 0) params.results[0].outs[0].is_aligned = 0;
  const Kernel kernel = activate_groups_kernel(x.dtype, is_fnuz(grad.scaler.recipe.format));
  Geometry geometry = grid_for(params.tiling.blocks);
  geometry.shared_bytes = caches ? static_cast<u32>(cached_bytes(activate)) : 0;
  if (amax_count != 0) {
    params.measures = 1;
    sequence.launch(kernel, geometry, params);
    sequence.note("finds the results' amaxes");
    params.measures = 0;
  }
  params.dots = view_of(dots);
  portable::View* values = params.values;
  for (const size_t result : {Activate::kGradX, Activate::kGradUp, Activate::kY}) {
    const std::optional<Matrix> matrix = activate.values_of(result);
    *values++ = matrix ? view_of(*matrix) : portable::View{};
  }
  sequence.launch(kernel, geometry, params);
  sequence.note("differentiates the weighted activation of ", x,
                caches ? " and quantizes the results" : "");
}

void activate_backward(const ActivateGroups& step, Sequence& sequence) {
  Activate fused = step.activate;
  std::array<std::optional<QuantizeGroups>, 2> quantizings;
  if (!can_fuse(fused, sequence.traits())) {
    quantizings = {quantize_apart(fused, Activate::kGradX, step.groups, sequence),
                   quantize_apart(fused, Activate::kY, step.groups, sequence)};
  }
  Matrix dots;
  if (step.grad_weights) {
    dots = Matrix::dense(0, DType::float32, fused.x.rows, tiles_of(fused.x).across);
    dots.address = sequence.scratch().take(allocation_bytes(dots));
  }
  differentiate(step, fused, dots, sequence);
  for (const auto& quantizing : quantizings) {
    if (quantizing) lower(*quantizing, sequence);
  }
  if (!step.grad_weights || step.grad_weights->empty()) return;

  portable::SumDotsParams params{view_of(dots), routes_of(step.routing),
                                 real_view(step.grad_weights)};
  if (step.bias_term) {
    params.grad_out = real_view(step.bias_term->grad_out);
    params.bias = real_view(step.bias_term->bias);
    params.ends = step.groups.ends;
  }
  const i64 lanes = step.bias_term ? sequence.traits().warp_size : 1;
  sequence.launch(sum_dots_kernel(), thread_for_each(step.groups.rows * lanes), params);
  sequence.note("finishes the gradient of the routing weights");
}

}  // namespace
}  // namespace elementwise::grouped

void lower(const QuantizeStack& step, Sequence& sequence) {
  using namespace elementwise;
  QuantizeStack oriented = step;
  if (is_column_major(step.x)) {
    oriented.x = step.x.transposed();
    for (auto& out : oriented.outs) {
      if (out) out = out->transposed();
    }
  }
  const std::optional<Quantize> dense = grouped::as_one_matrix(step.x.is_stack() ? oriented : step);
  if (!dense) {
    grouped::quantize_stack(oriented, sequence);
    return;
  }
  lower(*dense, sequence);
  if (!step.x.is_stack()) return;
  // With fewer rows, the stack may not fold.
  if (sequence.purpose() == Purpose::prepare) grouped::quantize_stack(oriented, sequence);
  if (sequence.purpose() == Purpose::explain) {
    sequence.scratch().take_matrix(
        DType::float32, 1, grouped::SlotOutputs(step.scaler, oriented.outs, false).amax_count());
  }
}

void lower(const QuantizeGroups& step, Sequence& sequence) {
  using namespace elementwise;
  using namespace grouped;
  if (lie_along_rows(step.outs)) {
    if (step.routing && dispatch(step, sequence)) return;
    // With counts, most rows may be unused.
    if (!step.routing && step.groups.counts == 0) {
      lower(Quantize{step.scaler, step.x, step.outs}, sequence);
      return;
    }
  }
  const SlotOutputs outputs(step.scaler, step.outs, true);
  if (!outputs.has_any() && step.scaler.recipe.scaling != Scaling::delayed) return;
  const SlotTable table = find_slots(step.groups, outputs.amax_count(), sequence);
  const portable::SlotInput input = slot_input(step.x, step.routing);
  const SlotTiling tiling = tiling_of(step.groups.slots(), table.slots, input, sequence.traits());
  cast_slots(step.x, step.scaler, {tiling, input, 0, outputs.result(table.amaxes)}, sequence);
}

void lower(const SumGroups& step, Sequence& sequence) {
  using namespace elementwise;
  using namespace grouped;
  if (step.out.empty()) return;
  const Groups& groups = step.groups;
  const SlotTable table = find_slots(groups, 0, sequence);
  const Matrix partials =
      sequence.scratch().take_matrix(DType::float32, groups.slots(), step.x.cols);
  const portable::SlotInput input = slot_input(step.x, step.routing);
  const SlotTiling slots = tiling_of(groups.slots(), table.slots, input, sequence.traits());
  sequence.launch(
      sum_groups_kernel(step.x.dtype), grid_for(slots.blocks),
      portable::SumGroupsParams{slots, input, real_view(step.weights), real_view(partials)});
  sequence.note("sums the rows of each slot of ", step.x);
  const SlotTiling whole =
      tiling_of(groups.count, table.slots_of_groups, slot_input(partials), sequence.traits());
  sequence.launch(sum_groups_kernel(DType::float32), grid_for(whole.blocks),
                  portable::SumGroupsParams{
                      whole, slot_input(partials), {}, real_view(step.out), flag(step.accumulate)});
  sequence.note("sums each group's slots into ", step.out);
}

void lower(const ScaleGroups& step, Sequence& sequence) {
  using namespace elementwise;
  using namespace grouped;
  if (step.out.empty()) return;
  const SlotTable table = find_slots(step.groups, 0, sequence);
  const portable::SlotInput input = slot_input(step.x, step.routing);
  const SlotTiling tiling = tiling_of(step.groups.slots(), table.slots, input, sequence.traits());
  sequence.launch(
      scale_groups_kernel(step.x.dtype), grid_for(tiling.blocks),
      portable::ScaleGroupsParams{tiling, input, view_of(step.factors), view_of(step.out)});
  sequence.note("folds each weight's row scales into its group of ", step.x);
}

void lower(const Route& step, Sequence& sequence) {
  using namespace elementwise;
  using portable::kThreads;
  using portable::RoutePass;
  constexpr i64 kMostChunks = 1024;
  constexpr i64 kMostCounts = i64{1} << 20;
  const i64 pairs = step.ids.elements();
  const i64 experts = step.groups.count;
  portable::RouteParams params{.ids = view_of(step.ids),
                               .ids_are_wide = grouped::flag(step.ids.dtype == DType::int64),
                               .experts = static_cast<i32>(experts),
                               .routes = grouped::routes_of(step.routing),
                               .ends = step.groups.ends};
  const auto launch = [&](RoutePass pass, i64 blocks) {
    params.pass = pass;
    sequence.launch(route_kernel(), thread_for_each(blocks * kThreads), params);
  };
  if (pairs <= portable::kFewPairs) {
    launch(RoutePass::few, ceil_div((pairs + experts) * portable::kLanesOfPair, kThreads));
    sequence.note("sorts ", step.ids, " ids");
    return;
  }
  const i64 chunks =
      std::min(ceil_div(pairs, kThreads), std::clamp<i64>(kMostCounts / experts, 1, kMostChunks));
  params.chunks = static_cast<u32>(chunks);
  params.pairs_of_chunk = static_cast<u32>(round_up(ceil_div(pairs, chunks), kThreads));
  params.counts = sequence.scratch().take(static_cast<u64>(experts * (chunks + 1)) * sizeof(i32));
  launch(RoutePass::count, chunks);
  sequence.note("counts each expert's ids in ", chunks, " chunks of ", step.ids);
  launch(RoutePass::scan, experts);
  sequence.note("sums the counts");
  launch(RoutePass::place, chunks);
  sequence.note("gives each id its sorted row");
}

void lower(const ActivateGroups& step, Sequence& sequence) {
  if (step.activate.grad_y) {
    elementwise::grouped::activate_backward(step, sequence);
  } else {
    elementwise::grouped::activate_forward(step, sequence);
  }
}

void lower(const Combine& step, Sequence& sequence) {
  using namespace elementwise;
  using namespace grouped;
  if (step.out.empty()) return;
  constexpr u64 kLargestTeam = 64;
  const i64 vectors = ceil_div(step.out.cols, portable::kVectorLength);
  const u64 team = std::min(std::bit_ceil(static_cast<u64>(vectors)), kLargestTeam);
  const portable::Tiling tiles{ceil_div(step.out.rows * static_cast<i64>(team), portable::kThreads),
                               ceil_div(vectors, static_cast<i64>(team))};
  sequence.launch(combine_kernel(step.x.dtype), grid_for(tiles),
                  portable::CombineParams{view_of(step.x), view_of(step.out), tiles,
                                          std::countr_zero(team), flag(is_aligned(step.x)),
                                          routes_of(step.routing), real_view(step.weights)});
  sequence.note("sums each token's ", step.routing.top_k, " rows into ", step.out);
}

}  // namespace fp8rt::gpu
