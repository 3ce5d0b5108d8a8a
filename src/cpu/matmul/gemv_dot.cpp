#include <array>

#include "cpu/matmul/gemm.hpp"

namespace fp8rt::cpu {
namespace {

constexpr i64 kMostRows = 2 * i64{kMostDotRows};
/// Enough rows of b to make decoding a's for each tile cheap.
constexpr i64 kTileCols = 64;
/// With less, summing each dot product's lanes costs more than transposing b would.
constexpr i64 kLeastDepth = 64;

/// A panel of K of all of a's rows, decoded once to meet many rows of b.
class Panel {
 public:
  static constexpr i64 kValues = 8192;

  /// It depends on nothing but the rows, so neither does the order of the sums.
  static i64 depth_for(i64 rows) { return std::min(kValues / rows / kDepth * kDepth, kValues / 2); }

  Panel(const Kernels& kernels, const Gemm& gemm, i64 first)
      : gemm_(gemm),
        b_kernels_(kernels.format(gemm.b.codes.dtype)),
        first_(first),
        pitch_(depth_for(gemm.m())),
        depth_(std::min(pitch_, gemm.k() - first)),
        scaled_blocks_(gemm.scales_each_block() ? ceil_div(depth_, gemm.depth()) : 0) {
    std::array<u16, kValues / 2> gathered;
    for (i64 row = 0; row < gemm.m(); ++row) {
      const Matrix codes = Tile{row, first, 1, depth_}.of(gemm.a.codes);
      float* values = &values_[row * pitch_];
      decode_operand(kernels, codes.dtype, with_contiguous_rows(codes, gathered.data()).address,
                     depth_, 1 / b_kernels_.dot_unit, values);
      std::fill(values + depth_, values + round_up(depth_, kDepth), 0.0F);
      for (i64 block = 0; block < scaled_blocks_; ++block) {
        a_scales_[row / kMostDotRows][block * kMostDotRows + row % kMostDotRows] =
            scale_at(gemm.a, row, first + block * gemm.depth());
      }
    }
  }

  /// Adds to totals[i] the product of a's row i with one row of b.
  void add_products(i64 b_row, double* totals) const {
    std::array<double, kBlocks> b_scales;
    for (i64 block = 0; block < scaled_blocks_; ++block) {
      b_scales[block] = scale_at(gemm_.b, b_row, first_ + block * gemm_.depth());
    }
    const u8* codes = pointer<const u8>(gemm_.b.codes.at(b_row, first_));
    for (i64 row = 0; row < gemm_.m(); row += kMostDotRows) {
      const double* a_scales = scaled_blocks_ > 0 ? a_scales_[row / kMostDotRows].data() : nullptr;
      b_kernels_.dot[std::min<i64>(gemm_.m() - row, kMostDotRows) - 1](
          {&values_[row * pitch_], pitch_, codes, gemm_.b.codes.row_stride, depth_, gemm_.depth(),
           a_scales, b_scales.data(), totals + row});
    }
  }

 private:
  static constexpr i64 kBlocks = kValues / 2 / kMxLength;

  alignas(64) std::array<float, kValues> values_;
  std::array<std::array<double, kBlocks * kMostDotRows>, kMostRows / kMostDotRows> a_scales_;
  const Gemm& gemm_;
  const FormatKernels& b_kernels_;
  i64 first_;
  i64 pitch_;
  i64 depth_;
  i64 scaled_blocks_;
};

}  // namespace

bool DotGemv::suits(const Gemm& gemm) {
  return gemm.m() <= kMostRows && gemm.k() >= kLeastDepth && gemm.b.codes.has_contiguous_rows();
}

DotGemv::DotGemv(const Machine& machine, const Gemm& gemm)
    : machine_(machine), gemm_(gemm), workers_(machine.pool.workers_for(gemm.streaming_cycles())) {
  tiling_ = {gemm.m(), gemm.n(), gemm.m(), std::min(kTileCols, ceil_div(gemm.n(), workers_))};
  workers_ = static_cast<int>(std::min<i64>(workers_, tiling_.count()));
}

void DotGemv::run(Address /*scratch*/) const {
  machine_.pool.run(tiling_.count(), workers_,
                    [this](i64 task, int /*worker*/) { run_tile(tiling_[task]); });
}

void DotGemv::run_tile(const Tile& tile) const {
  std::array<std::array<double, kMostRows>, kTileCols> by_col{};
  for (i64 first = 0; first < gemm_.k(); first += Panel::depth_for(tile.rows)) {
    const Panel panel(machine_.kernels, gemm_, first);
    for (i64 col = 0; col < tile.cols; ++col) {
      panel.add_products(tile.col + col, by_col[col].data());
    }
  }

  std::array<double, kMostRows * kTileCols> totals;
  for (i64 row = 0; row < tile.rows; ++row) {
    for (i64 col = 0; col < tile.cols; ++col) totals[row * kTileCols + col] = by_col[col][row];
  }
  run_epilogue(machine_.kernels, gemm_, tile, totals.data(), kTileCols);
}

std::string DotGemv::explain() const {
  return concat("gemv_dot tile=", tiling_.tile_rows, 'x', tiling_.tile_cols, " threads=", workers_);
}

}  // namespace fp8rt::cpu
