// Lowers a Quantize step: to one launch where that can find the amaxes, and else to a pass for them
// and then a cast.
#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/cast.hpp"
#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/fragments.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/elementwise/mx.hpp"
#include "gpu/lower.hpp"
#include "gpu/setting.hpp"
#include "gpu/winners.hpp"

namespace fp8rt::gpu {
namespace elementwise {
namespace {

using portable::AmaxTarget;
using portable::CastScaler;
using portable::kTileSide;

constexpr u64 kPartsBytes = kMostParts * sizeof(float);

struct Choice {
  Strategy strategy;
  const char* reason;
};

Choice choose(const Quantize& step, const Fragments& fragments, const Sequence& sequence) {
  const Traits& traits = sequence.traits();
  if (!step.config.empty()) {
    const Strategy pinned = parse_strategy(step.config);
    if (const std::string why = obstacle(pinned, fragments, traits); !why.empty()) {
      invalid("config is \"", shown(step.config), "\", but ", why);
    }
    return {pinned, "pinned"};
  }
  if (sequence.tuning() != nullptr && !fragments.are_rowwise()) {
    const std::optional<Strategy> tuned = sequence.tuning()->find(fragments);
    if (tuned && obstacle(*tuned, fragments, traits).empty()) return {*tuned, "tuned"};
  }
  return {heuristic_strategy(fragments, traits), "heuristic"};
}

void observe(const Quantize& step, Sequence& sequence) {
  const CastScaler scaler = cast_scaler(step);
  if (scaler.amax_is_supplied != 0) {
    // A cast of nothing records it as any other cast would.
    const portable::Teams teams = teams_for(0, 0);
    sequence.launch(cast_rows_kernel(step.x.dtype, step.scaler.recipe.format),
                    grid_for(teams.tiles), portable::CastRowsParams{{}, teams, scaler, {}});
    sequence.note("records the supplied amax");
  } else if (!step.x.empty()) {
    reduce_tensor(step.x, AmaxTarget::pending, 0, scaler, sequence);
    sequence.note("records the amax of x");
  }
}

/// For one scale that needs no more than the launch is given.
void cast_in_one_pass(Matrix x, const Fragments& fragments, const CastScaler& scaler,
                      std::span<CastTarget> targets, Sequence& sequence) {
  if (fragments.are_transposed() && fragments.have_aligned_outputs() && fragments.are_countable()) {
    fragments.cast(scaler, sequence);
    return;
  }
  if (x.empty()) {
    // One block writes the scale, however long the other side is.
    x.rows = x.cols = 0;
    for (CastTarget& target : targets) target.out.codes.rows = target.out.codes.cols = 0;
    choose_cast_kernels(x, targets);
  }
  cast(x, scaler, targets, sequence);
}

void quantize_tensor(const Quantize& step, std::span<CastTarget> targets, Sequence& sequence) {
  const Fragments fragments(step, targets[0].sums);
  CastScaler scaler = cast_scaler(step);
  if (sequence.purpose() == Purpose::prepare &&
      (has_strategies(step) || fragments.are_transposed())) {
    fragments.prepare(1, sequence);
  }
  if (!has_strategies(step)) {
    cast_in_one_pass(step.x, fragments, scaler, targets, sequence);
    return;
  }

  const auto [strategy, reason] = choose(step, fragments, sequence);
  if (strategy.kind == Strategy::Kind::split) {
    const bool delayed = scaler.source == portable::ScaleSource::delayed;
    scaler.amaxes = sequence.scratch().take(kPartsBytes);
    scaler.amax_count = reduce_tensor(step.x, delayed ? AmaxTarget::seed : AmaxTarget::partials,
                                      scaler.amaxes, scaler, sequence, strategy.blocks);
    sequence.note("finds the amax of each part of x",
                  delayed ? ", or ends at once if the scaler is seeded" : "");
    cast_in_one_pass(step.x, fragments, scaler, targets, sequence);
  } else {
    if (!fragments.are_delayed() || strategy.kind == Strategy::Kind::cluster ||
        !cast_delayed_rows(step.x, scaler, strategy, targets, sequence)) {
      Fragments::launch({&fragments, 1}, strategy, sequence);
    }
    // The workspace must serve a later winner too.
    if (sequence.purpose() == Purpose::explain) sequence.scratch().take(kPartsBytes);
  }
  sequence.note("; ", strategy, " (", reason, ')');
  if (sequence.purpose() == Purpose::prepare) {
    // With fewer rows, or after tuning, any strategy may be chosen.
    sequence.also_prepare(amax_rows_kernel(step.x.dtype));
    sequence.also_prepare(cast_rows_kernel(step.x.dtype, step.scaler.recipe.format));
    if (scaler.source == portable::ScaleSource::delayed && sequence.traits().has_counters()) {
      sequence.also_prepare(cast_rows_kernel(step.x.dtype, step.scaler.recipe.format, true));
    }
  }
}

/// Whether some choice of kernel, for these rows or fewer, would need the amaxes beforehand.
bool may_need_amaxes(const Matrix& x, const CastTarget& target) {
  return !target.amaxes && ((target.out.block == kRowBlock && x.cols > kTileSide) ||
                            (target.out.block == kColumnBlock && x.rows > kTileSide));
}

/// Gives amaxes to each target whose rows or columns are too long for its kernel.
void find_block_amaxes(const Matrix& x, std::span<CastTarget> targets, Sequence& sequence) {
  const auto needs_amaxes = [&](const CastTarget& target) {
    return !target.amaxes && !holds_whole_blocks(x, target);
  };
  if (std::ranges::none_of(targets, [&](const CastTarget& target) {
        return needs_amaxes(target) ||
               (sequence.purpose() == Purpose::explain && may_need_amaxes(x, target));
      })) {
    return;
  }
  const Address scratch = sequence.scratch().take(line_amax_bytes(x));
  const Matrix all = Matrix::dense(scratch, DType::float32, 1, x.rows + x.cols);

  std::array<BlockAmaxes, 2> tables;
  size_t count = 0;
  i64 used = 0;
  for (CastTarget& target : targets) {
    if (!needs_amaxes(target)) continue;
    const Matrix& scales = target.out.scales;
    target.amaxes = Matrix::dense(all.at(0, used), DType::float32, scales.rows, scales.cols);
    tables.at(count++) = {*target.amaxes, target.out.block};
    used += scales.elements();
  }
  if (count == 0) return;
  clear_amaxes(all.col_range(0, used), sequence);
  reduce_blocks(x, {tables.data(), count}, sequence);
  sequence.note("finds the amaxes of rows or columns that are longer than the cast can hold");
}

/// Whether `cast_fragments` is worth its reduction over the grid. `cast_tiles` needs none for
/// blocks that fit a tile, and most lanes would be idle on a very narrow matrix.
bool gains_from_a_grid(const Quantize& step, const Fragments& fragments) {
  const Matrix x = is_column_major(step.x) ? step.x.transposed() : step.x;
  return fragments.are_rowwise() && std::min(x.rows, x.cols) >= portable::kVectorLength &&
         (x.rows > kTileSide || (x.cols > kTileSide && fragments.are_written_by_rows()));
}

void quantize_blocks(const Quantize& step, bool flipped, std::span<CastTarget> targets,
                     Sequence& sequence) {
  // Fewer rows go on below, so their kernels are prepared and their workspace is counted.
  if (step.config.empty() && cast_whole_lines(step.x, cast_scaler(step), targets, sequence) &&
      sequence.purpose() != Purpose::prepare) {
    if (sequence.purpose() == Purpose::explain && may_need_amaxes(step.x, targets[0])) {
      sequence.scratch().take(line_amax_bytes(step.x));
    }
    return;
  }
  if (flipped) provide_for_whole_lines(step.x, targets, sequence);
  const Fragments fragments(step, targets.empty() ? nullptr : targets[0].sums);
  const bool is_chosen =
      gains_from_a_grid(step, fragments) || (fragments.are_rowwise() && !step.config.empty());
  if (is_chosen && sequence.purpose() == Purpose::prepare) fragments.prepare(1, sequence);
  if (is_chosen) {
    const auto [strategy, reason] = choose(step, fragments, sequence);
    if (strategy.kind != Strategy::Kind::split) {
      Fragments::launch({&fragments, 1}, strategy, sequence);
      sequence.note("; ", strategy, " (", reason, ')');
      return;
    }
  }
  find_block_amaxes(step.x, targets, sequence);
  cast(step.x, cast_scaler(step), targets, sequence);
}

Quantize transposed(Quantize step) {
  step.x = step.x.transposed();
  for (auto& out : step.outs) {
    if (out) out = out->transposed();
  }
  for (auto& amaxes : step.amaxes) {
    if (amaxes) amaxes = amaxes->transposed();
  }
  return step;
}

/// With fewer rows, x's orientation or an output's may change, and with it every choice. Only a
/// step that streams along its own rows is sure to go on doing so.
void prepare_for_fewer_rows(const Quantize& step, bool flipped, std::span<const CastTarget> targets,
                            Sequence& sequence) {
  if (!flipped && std::ranges::all_of(targets, &CastTarget::streams)) return;
  const Matrix& x = step.x;
  for (const CastTarget& target : targets) {
    const DType format = target.out.codes.dtype;
    if (target.out.block.is_tensor()) Fragments(step).prepare(1, sequence);
    sequence.also_prepare(cast_rows_kernel(x.dtype, format));
    sequence.also_prepare(cast_tiles_kernel(x.dtype, format));
    if (may_need_amaxes(x, target)) prepare_block_reductions(x.dtype, sequence);
  }
}

/// `step` is in the orientation in which x is read.
void quantize(const Quantize& step, bool flipped, Sequence& sequence, PartialSums* sums = nullptr) {
  const bool is_tensor = has_one_scale(step);
  std::array<CastTarget, 2> storage;
  size_t count = 0;
  for (size_t i = 0; i < step.outs.size(); ++i) {
    const std::optional<Quantized>& out = step.outs.at(i);
    if (!out || out->scales.empty()) continue;
    storage.at(count++) = {
        .out = *out, .amaxes = is_tensor ? std::nullopt : step.amaxes.at(i), .sums = sums};
  }
  const std::span targets(storage.data(), count);
  if (!targets.empty() && targets[0].out.block.is_mx()) {
    cast_mx(step.x, flipped, targets, sequence);
    return;
  }
  choose_cast_kernels(step.x, targets);
  if (sequence.purpose() == Purpose::prepare)
    prepare_for_fewer_rows(step, flipped, targets, sequence);
  if (!is_tensor) {
    quantize_blocks(step, flipped, targets, sequence);
  } else if (targets.empty()) {
    observe(step, sequence);
  } else {
    quantize_tensor(step, targets, sequence);
  }
}

}  // namespace
}  // namespace elementwise

void lower(const Quantize& step, Sequence& sequence) {
  using namespace elementwise;
  if (!step.config.empty() && !step.x.empty() && !has_strategies(step) &&
      !Fragments(step).are_rowwise()) {
    invalid(
        "config is set, but only a call that may have to find the whole tensor's amax has any, ",
        "or one that finds row scales for a transposed output");
  }
  if (is_column_major(step.x)) {
    quantize(transposed(step), true, sequence);
  } else {
    quantize(step, false, sequence);
  }
}

bool lower_together(const Quantize& step, const SumRows& sum, Sequence& sequence) {
  using namespace elementwise;
  const Matrix& x = step.x;
  if (sum.x != x || x.rows <= kTileSide || x.cols == 0 || is_column_major(x) ||
      !step.config.empty()) {
    return false;
  }
  PartialSums sums;
  quantize(step, false, sequence, &sums);
  lower(SumRows{sums.parts.value_or(x), sum.out, sum.accumulate}, sequence);
  if (sequence.purpose() == Purpose::prepare) sequence.also_prepare(sum_rows_kernel(x.dtype));
  return true;
}

bool lower_together(const ScaleColumns& step, const Quantize& quantize, Sequence& sequence) {
  return elementwise::cast_scaled_rows(step, quantize, sequence);
}

bool lower_together(const Quantize& first, const Quantize& second, Sequence& sequence) {
  using namespace elementwise;
  const std::array both{Fragments(first), Fragments(second)};
  if (!(has_strategies(first) && has_strategies(second)) &&
      !(gains_from_a_grid(first, both[0]) && gains_from_a_grid(second, both[1]))) {
    return false;
  }
  if (sequence.purpose() == Purpose::prepare) {
    // With other rows they may go together or alone, so the caller prepares each as well.
    if (both[0].can_join(both[1])) both[0].prepare(2, sequence);
    return false;
  }
  const std::optional<Strategy> strategy = strategy_for_both(both[0], both[1], sequence.traits());
  if (!strategy) return false;
  Fragments::launch(both, *strategy, sequence);
  // The workspace must serve them split too, as they may be with fewer rows.
  if (sequence.purpose() == Purpose::explain) sequence.scratch().take(2 * kPartsBytes);
  return true;
}

}  // namespace fp8rt::gpu
