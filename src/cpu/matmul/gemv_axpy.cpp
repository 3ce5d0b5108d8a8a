#include <array>

#include "cpu/matmul/gemm.hpp"

namespace fp8rt::cpu {
namespace {

/// The outputs of one tile, whose float32 sums stay in the L1 cache.
constexpr i64 kTileOutputs = 4096;

}  // namespace

bool AxpyGemv::suits(const Gemm& gemm) {
  return gemm.m() <= kMostDotRows && gemm.n() >= kCacheLine && gemm.b.codes.row_stride == 1;
}

AxpyGemv::AxpyGemv(const Machine& machine, const Gemm& gemm)
    : machine_(machine), gemm_(gemm), workers_(machine.pool.workers_for(gemm.streaming_cycles())) {
  const i64 widest = kTileOutputs / gemm.m() / kCacheLine * kCacheLine;
  const i64 tiles = round_up(ceil_div(gemm.n(), widest), workers_);
  tiling_ = {gemm.m(), gemm.n(), gemm.m(), round_up(ceil_div(gemm.n(), tiles), kCacheLine)};
  workers_ = static_cast<int>(std::min<i64>(workers_, tiling_.count()));
}

void AxpyGemv::run(Address /*scratch*/) const {
  machine_.pool.run(tiling_.count(), workers_,
                    [this](i64 task, int /*worker*/) { run_tile(tiling_[task]); });
}

void AxpyGemv::run_tile(const Tile& tile) const {
  std::array<double, kTileOutputs> totals;
  std::fill_n(totals.data(), tile.rows * tile.cols, 0.0);
  for (i64 k = 0; k < gemm_.k(); k += gemm_.depth()) add_block(tile, k, totals.data());
  for (i64 col = 0; col < tile.cols; col += kMostTileCols) {
    const Tile part{0, tile.col + col, tile.rows, std::min(kMostTileCols, tile.cols - col)};
    run_epilogue(machine_.kernels, gemm_, part, &totals[col], tile.cols);
  }
}

void AxpyGemv::add_block(const Tile& tile, i64 k, double* totals) const {
  const Kernels& kernels = machine_.kernels;
  const FormatKernels& b_kernels = kernels.format(gemm_.b.codes.dtype);
  const i64 depth = std::min(gemm_.depth(), gemm_.k() - k);

  std::array<u16, kMostDotRows * kDepth> gathered;
  std::array<float, kMostDotRows * kDepth> a;
  const Matrix codes =
      with_contiguous_rows(Tile{0, k, tile.rows, depth}.of(gemm_.a.codes), gathered.data());
  for (i64 row = 0; row < tile.rows; ++row) {
    decode_operand(kernels, codes.dtype, codes.at(row, 0), depth, 1 / b_kernels.dot_unit,
                   &a[row * kDepth]);
  }

  alignas(kCacheLine) std::array<float, kTileOutputs> sums;
  const i64 pitch = tiling_.tile_cols;
  std::fill_n(sums.data(), tile.rows * pitch, 0.0F);
  b_kernels.axpy[tile.rows - 1]({a.data(), pointer<const u8>(gemm_.b.codes.at(tile.col, k)),
                                 gemm_.b.codes.col_stride, depth, tile.cols, sums.data(), pitch});

  const bool is_scaled = gemm_.scales_each_block();
  for (i64 row = 0; row < tile.rows; ++row) {
    const double a_scale = is_scaled ? scale_at(gemm_.a, row, k) : 1;
    for (i64 col = 0; col < tile.cols; ++col) {
      const double scale = is_scaled ? a_scale * scale_at(gemm_.b, tile.col + col, k) : 1;
      totals[row * tile.cols + col] += sums[row * pitch + col] * scale;
    }
  }
}

std::string AxpyGemv::explain() const {
  return concat("gemv_axpy tile=", tiling_.tile_rows, 'x', tiling_.tile_cols,
                " threads=", workers_);
}

}  // namespace fp8rt::cpu
