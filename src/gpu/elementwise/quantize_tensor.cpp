// Quantizing with one scale: a single launch, or else a pass for the amax and then a cast.
#include "core/error.hpp"
#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/elementwise/quantize.hpp"
#include "gpu/elementwise/strategies.hpp"
#include "gpu/lower.hpp"
#include "gpu/setting.hpp"
#include "gpu/winners.hpp"

namespace fp8rt::gpu {
namespace elementwise {
namespace {

using portable::AmaxTarget;
using portable::CastScaler;
using portable::ScaleSource;

constexpr u64 kPartsBytes = kMostParts * sizeof(float);

const std::optional<Matrix>& supplied_amax(const Quantize& step) {
  return step.amaxes[0] ? step.amaxes[0] : step.amaxes[1];
}

CastScaler scaler_of(const Quantize& step) {
  const Scaling scaling = step.scaler.recipe.scaling;
  if (scaling == Scaling::fixed) return cast_scaler(ScaleSource::fixed, step.scaler);
  CastScaler scaler = cast_scaler(
      scaling == Scaling::delayed ? ScaleSource::delayed : ScaleSource::tensor, step.scaler);
  if (const auto& supplied = supplied_amax(step)) {
    scaler.amaxes = supplied->address;
    scaler.amax_count = 1;
    scaler.amax_is_supplied = 1;
  }
  return scaler;
}

void observe(const Quantize& step, Sequence& sequence) {
  if (supplied_amax(step)) {
    // A cast of nothing records it as any other cast would.
    const portable::Teams teams = teams_for(0, 0);
    sequence.launch(cast_rows_kernel(step.x.dtype, step.scaler.recipe.format),
                    grid_for(teams.cells),
                    portable::CastRowsParams{{}, teams, scaler_of(step), {}});
    sequence.note("records the supplied amax");
  } else if (!step.x.empty()) {
    reduce_tensor(step.x, AmaxTarget::pending, 0, step.scaler.state, sequence);
    sequence.note("records the amax of x");
  }
}

/// For a scale that needs no more than the launch is given.
void cast_in_one_pass(const Quantize& step, const Patches& patches, const CastScaler& scaler,
                      std::span<CastTarget> targets, Sequence& sequence) {
  if (patches.are_transposed() && patches.have_aligned_outputs() && patches.are_countable()) {
    // A block for each strip.
    patches.launch(scaler, {.blocks = patches.count(), .threads = 128}, sequence);
    return;
  }
  Matrix x = step.x;
  if (x.empty()) {
    // One block writes the scale, however long the other side is.
    x.rows = x.cols = 0;
    for (CastTarget& target : targets) target.out.codes.rows = target.out.codes.cols = 0;
    choose_cast_kernels(x, targets);
  }
  cast(x, scaler, targets, sequence);
}

void split(const Quantize& step, const Patches& patches, int parts, std::span<CastTarget> targets,
           Sequence& sequence) {
  CastScaler scaler = scaler_of(step);
  const bool delayed = scaler.source == ScaleSource::delayed;
  scaler.amaxes = sequence.scratch().take(kPartsBytes);
  scaler.amax_count = reduce_tensor(step.x, delayed ? AmaxTarget::seed : AmaxTarget::parts,
                                    scaler.amaxes, step.scaler.state, sequence, parts);
  sequence.note("finds the amax of each part of x",
                delayed ? ", or ends at once if the scaler is seeded" : "");
  cast_in_one_pass(step, patches, scaler, targets, sequence);
}

struct Choice {
  Strategy strategy;
  const char* reason;
};

Choice choose(const Quantize& step, const Patches& patches, const Sequence& sequence) {
  const Traits& traits = sequence.traits();
  if (!step.config.empty()) {
    const Strategy pinned = parse_strategy(step.config);
    if (const std::string why = obstacle(pinned, patches, traits); !why.empty()) {
      invalid("config is \"", shown(step.config), "\", but ", why);
    }
    return {pinned, "pinned"};
  }
  if (sequence.tuning() != nullptr) {
    const std::optional<Strategy> tuned = sequence.tuning()->find(patches);
    if (tuned && obstacle(*tuned, patches, traits).empty()) return {*tuned, "tuned"};
  }
  return {heuristic_strategy(patches, traits), "heuristic"};
}

/// With fewer rows, or after tuning, any strategy may be chosen.
void prepare_every_strategy(const Quantize& step, const Patches& patches, Sequence& sequence) {
  patches.prepare(1, sequence);
  sequence.also_prepare(amax_rows_kernel(step.x.dtype));
  sequence.also_prepare(cast_rows_kernel(step.x.dtype, step.scaler.recipe.format));
}

}  // namespace

void quantize_tensor(const Quantize& step, std::span<CastTarget> targets, Sequence& sequence) {
  if (targets.empty()) {
    observe(step, sequence);
    return;
  }
  const Patches patches(step);
  if (!has_strategies(step)) {
    cast_in_one_pass(step, patches, scaler_of(step), targets, sequence);
    return;
  }

  const auto [strategy, reason] = choose(step, patches, sequence);
  if (strategy.kind == Strategy::Kind::split) {
    split(step, patches, strategy.blocks, targets, sequence);
  } else {
    patches.launch(scaler_of(step), crew_of(strategy), sequence);
    // The workspace must serve a later winner too.
    if (sequence.purpose() == Purpose::explain) sequence.scratch().take(kPartsBytes);
  }
  sequence.note("; ", strategy, " (", reason, ')');
  if (sequence.purpose() == Purpose::prepare) prepare_every_strategy(step, patches, sequence);
}

}  // namespace elementwise

bool lower_together(const Quantize& first, const Quantize& second, Sequence& sequence) {
  using namespace elementwise;
  if (!has_strategies(first) || !has_strategies(second)) return false;
  const Patches of_first(first);
  const Patches of_second(second);
  if (sequence.purpose() == Purpose::prepare) {
    // With other rows they may go together or alone, so the caller prepares each as well.
    if (of_first.can_join(of_second)) of_first.prepare(2, sequence);
    return false;
  }
  const std::optional<Crew> crew = crew_for_both(of_first, of_second, sequence.traits());
  if (!crew) return false;
  of_first.launch_with(of_second, {scaler_of(first), scaler_of(second)}, *crew, sequence);
  // The workspace must serve them split too, should the driver refuse the grid.
  if (sequence.purpose() == Purpose::explain) sequence.scratch().take(2 * kPartsBytes);
  return true;
}

}  // namespace fp8rt::gpu
