// Quantizing in blocks: a cast, after a pass for any amaxes that the cast cannot find by itself.
#include <array>

#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/quantize.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

/// Gives amaxes to each target whose rows or columns are too long for its kernel.
void find_block_amaxes(const Matrix& x, std::span<CastTarget> targets, Sequence& sequence) {
  const auto needs_amaxes = [&](const CastTarget& target) {
    return !target.amaxes && !holds_whole_blocks(x, target);
  };
  i64 floats = 0;
  for (const CastTarget& target : targets) {
    if (sequence.purpose() == Purpose::explain ? may_need_amaxes(x, target)
                                               : needs_amaxes(target)) {
      floats += target.out.scales.elements();
    }
  }
  if (floats == 0) return;
  const Address scratch = sequence.scratch().take(static_cast<u64>(floats) * sizeof(float));
  const Matrix all = Matrix::dense(scratch, DType::float32, 1, floats);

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

}  // namespace

bool may_need_amaxes(const Matrix& x, const CastTarget& target) {
  return !target.amaxes && ((target.out.block == kRowBlock && x.cols > portable::kTile) ||
                            (target.out.block == kColumnBlock && x.rows > portable::kTile));
}

void quantize_blocks(const Quantize& step, std::span<CastTarget> targets, Sequence& sequence) {
  find_block_amaxes(step.x, targets, sequence);
  cast(step.x, cast_scaler(portable::ScaleSource::blocks, step.scaler), targets, sequence);
}

}  // namespace fp8rt::gpu::elementwise
