#include <algorithm>
#include <array>

#include "common/fnuz.h"
#include "cpu/layout.hpp"
#include "cpu/steps/steps.hpp"
#include "cpu/tiling.hpp"

namespace fp8rt::cpu {
namespace {

constexpr i64 kCopiedCols = 1 << 16;

Copy oriented(const Copy& step) {
  return prefers_transpose(step.out) ? Copy{step.x.transposed(), step.out.transposed()} : step;
}

Tiling tiling_for(const Copy& step) {
  return prefers_transpose(step.x) ? Tiling::squares(step.x) : Tiling::strips(step.x, kCopiedCols);
}

void cast_elements(const Kernels& kernels, const Matrix& from, const Matrix& to) {
  constexpr i64 kCastCols = 1024;
  std::array<float, kCastCols> values;
  for (i64 row = 0; row < from.rows; ++row) {
    for (i64 col = 0; col < from.cols; col += kCastCols) {
      const Tile part{row, col, 1, std::min(kCastCols, from.cols - col)};
      read_row(kernels, part.of(from), values.data());
      write_row(kernels, values.data(), part.of(to));
    }
  }
}

template <class Element, class Change>
void change_in_parallel(const Machine& machine, const Matrix& given, Change change) {
  const Matrix matrix = prefers_transpose(given) ? given.transposed() : given;
  Tiling::strips(matrix, kCopiedCols).for_each(machine.pool, [&](const Tile& tile) {
    const Matrix part = tile.of(matrix);
    for (i64 row = 0; row < part.rows; ++row) {
      auto* element = pointer<Element>(part.at(row, 0));
      for (i64 col = 0; col < part.cols; ++col) change(element[col * part.col_stride]);
    }
  });
}

}  // namespace

void run(const Machine& machine, const Copy& step) {
  const Copy copy = oriented(step);
  tiling_for(copy).for_each(machine.pool, [&](const Tile& tile) {
    if (copy.casts()) {
      cast_elements(machine.kernels, tile.of(copy.x), tile.of(copy.out));
    } else {
      copy_elements(tile.of(copy.x), tile.of(copy.out));
    }
  });
}

std::string explain(const Machine& machine, const Copy& step) {
  return concat("copy ", step.x, ' ', step.x.dtype, ' ',
                tiling_for(oriented(step)).explain(machine.pool));
}

void run(const Machine& machine, const ToFnuz& step) {
  change_in_parallel<u8>(machine, step.x.codes,
                         [](u8& code) { code = static_cast<u8>(as_fnuz(code)); });
  if (step.x.block.is_mx()) {
    change_in_parallel<u8>(machine, step.x.scales, [](u8& scale) { scale = e8m0_doubled(scale); });
    return;
  }
  change_in_parallel<float>(machine, step.x.scales,
                            [](float& scale) { scale *= kFnuzScaleFactor; });
}

std::string explain(const Machine& /*machine*/, const ToFnuz& step) {
  return concat("to_fnuz ", step.x.codes);
}

}  // namespace fp8rt::cpu
