#include "gpu/elementwise/quantize.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/elementwise/strategies.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {
namespace elementwise {
namespace {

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
void prepare_for_fewer_rows(const Matrix& x, bool flipped, std::span<const CastTarget> targets,
                            Sequence& sequence) {
  if (!flipped && std::ranges::all_of(targets, &CastTarget::streams)) return;
  for (const CastTarget& target : targets) {
    const DType format = target.out.codes.dtype;
    if (target.out.block.is_tensor()) {
      sequence.also_prepare(cast_patches_kernel(x.dtype, format, false, 1));
    }
    sequence.also_prepare(cast_rows_kernel(x.dtype, format));
    sequence.also_prepare(cast_tiles_kernel(x.dtype, format));
    if (may_need_amaxes(x, target)) prepare_block_reductions(x.dtype, sequence);
  }
}

/// `step` is in the orientation in which x is read.
void quantize(const Quantize& step, bool flipped, Sequence& sequence) {
  std::array<CastTarget, 2> storage;
  size_t count = 0;
  bool has_one_scale = true;
  for (size_t i = 0; i < step.outs.size(); ++i) {
    const std::optional<Quantized>& out = step.outs.at(i);
    if (!out) continue;
    has_one_scale = out->block.is_tensor();
    if (out->scales.empty()) continue;
    storage.at(count++) = {*out, has_one_scale ? std::nullopt : step.amaxes.at(i)};
  }
  const std::span targets(storage.data(), count);
  choose_cast_kernels(step.x, targets);
  if (sequence.purpose() == Purpose::prepare) {
    prepare_for_fewer_rows(step.x, flipped, targets, sequence);
  }
  if (has_one_scale) {
    quantize_tensor(step, targets, sequence);
  } else {
    quantize_blocks(step, targets, sequence);
  }
}

}  // namespace

portable::CastScaler cast_scaler(portable::ScaleSource source, const ScalerView& scaler) {
  return {.source = source,
          .ceiling = scaler.recipe.ceiling(),
          .power_of_two = scaler.recipe.power_of_two ? 1 : 0,
          .overflow_to_nan = scaler.recipe.overflow_to_nan ? 1 : 0,
          .state = scaler.state};
}

}  // namespace elementwise

void lower(const Quantize& step, Sequence& sequence) {
  using namespace elementwise;
  if (!step.config.empty() && !has_strategies(step) && !step.x.empty()) {
    invalid("config is set, but only a call that may have to find the whole tensor's amax has any");
  }
  if (runs_down(step.x)) {
    quantize(transposed(step), true, sequence);
  } else {
    quantize(step, false, sequence);
  }
}

}  // namespace fp8rt::gpu
