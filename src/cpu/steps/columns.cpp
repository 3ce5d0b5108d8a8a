// The steps that treat each column on its own.
#include <algorithm>
#include <array>
#include <functional>

#include "cpu/layout.hpp"
#include "cpu/steps/steps.hpp"
#include "cpu/tiling.hpp"

namespace fp8rt::cpu {
namespace {

constexpr i64 kStripCols = 512;

using Strip = std::array<float, kStripCols>;

/// A thread takes whole columns, so the sums do not depend on the number of threads. With no rows
/// there is still a tile for each strip.
Tiling tiling_for(const SumRows& step) {
  const i64 rows = std::max<i64>(step.x.rows, 1);
  return {rows, step.x.cols, rows, kStripCols};
}

void sum_strip(const Kernels& kernels, const Matrix& x, const Matrix& out, bool accumulate) {
  Strip values{};
  std::array<double, kStripCols> sums{};
  const auto add = [&](const Matrix& row) {
    read_row(kernels, row, values.data());
    std::transform(sums.begin(), sums.begin() + x.cols, values.begin(), sums.begin(), std::plus());
  };
  for (i64 row = 0; row < x.rows; ++row) add(x.row_range(row, 1));
  if (accumulate) add(out);
  std::ranges::transform(sums, values.begin(), [](double sum) { return static_cast<float>(sum); });
  write_row(kernels, values.data(), out);
}

void scale_tile(const Kernels& kernels, const ScaleColumns& step, const Tile& tile) {
  Strip factors;
  read_row(kernels, step.factors.col_range(tile.col, tile.cols), factors.data());
  const Matrix x = tile.of(step.x);
  for (i64 row = 0; row < tile.rows; ++row) {
    auto* values = pointer<float>(step.out.at(tile.row + row, tile.col));
    read_row(kernels, x.row_range(row, 1), values);
    std::transform(values, values + tile.cols, factors.begin(), values, std::multiplies());
  }
}

bool is_live(const LiveScales& step, i64 col) {
  const Matrix& codes = step.x.codes;
  for (i64 row = 0; row < codes.rows; ++row) {
    if ((*pointer<u8>(codes.at(row, col)) & step.value_bits()) != 0) return true;
  }
  return false;
}

}  // namespace

void run(const Machine& machine, const SumRows& step) {
  tiling_for(step).for_each(machine.pool, [&](const Tile& tile) {
    sum_strip(machine.kernels, step.x.col_range(tile.col, tile.cols),
              step.out.col_range(tile.col, tile.cols), step.accumulate);
  });
}

void run(const Machine& machine, const ScaleColumns& step) {
  Tiling::strips(step.x, kStripCols).for_each(machine.pool, [&](const Tile& tile) {
    scale_tile(machine.kernels, step, tile);
  });
}

void run(const Machine& /*machine*/, const LiveScales& step) {
  for (i64 col = 0; col < step.out.cols; ++col) {
    *pointer<float>(step.out.at(0, col)) =
        is_live(step, col) ? *pointer<float>(step.x.scales.at(0, col)) : 0;
  }
}

std::string explain(const Machine& /*machine*/, const LiveScales& step) {
  return concat("live_scales ", step.x.codes, ' ', step.x.codes.dtype);
}

std::string explain(const Machine& machine, const SumRows& step) {
  return concat("sum_rows ", step.x, ' ', step.x.dtype, " isa=", machine.kernels.name, ' ',
                tiling_for(step).explain(machine.pool));
}

std::string explain(const Machine& machine, const ScaleColumns& step) {
  return concat("scale_columns ", step.x, ' ', step.x.dtype, " isa=", machine.kernels.name, ' ',
                Tiling::strips(step.x, kStripCols).explain(machine.pool));
}

}  // namespace fp8rt::cpu
