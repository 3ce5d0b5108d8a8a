#include <array>

#include "cpu/matmul/gemm.hpp"

namespace fp8rt::cpu {
namespace {

/// A worker that needs no more than this keeps it on its stack, and the smallest tile always fits.
constexpr u64 kStackBytes = 56 << 10;
/// The rows of a that are made contiguous at a time, and no fewer than a panel of b has.
constexpr i64 kStagedRows = 32;

double cycles_for(const Gemm& gemm) {
  const auto m = static_cast<double>(gemm.m());
  const auto n = static_cast<double>(gemm.n());
  const auto k = static_cast<double>(gemm.k());
  return m * n * k / 16 + (m + n) * k / 2 + m * n;
}

/// The length of equal pieces, in whole units, that cover `length` and are at most about `limit`.
i64 even_piece(i64 length, i64 limit, i64 unit) {
  const i64 pieces = ceil_div(length, std::max(unit, limit / unit * unit));
  return round_up(ceil_div(length, pieces), unit);
}

}  // namespace

/// One worker's memory.
struct BlockedGemm::Buffers {
  float* a;          ///< The tile's rows for one kDepth of K. It stays in the L2 cache.
  float* b;          ///< One register tile's columns for the same. It stays in the L1 cache.
  double* a_scales;  ///< Of `a`'s rows.
  double* b_scales;  ///< Of `b`'s columns.
  u8* staged;        ///< Codes on their way to `a` or `b`.
  double* totals;
  i64 totals_pitch;
  Address end;
};

BlockedGemm::BlockedGemm(const Machine& machine, const Gemm& gemm)
    : machine_(machine), gemm_(gemm), workers_(machine.pool.workers_for(cycles_for(gemm))) {
  // Larger tiles decode each code fewer times. Take the largest that keeps every worker busy and
  // all of their memory within the size of the operands.
  const auto operands = static_cast<u64>((gemm.m() + gemm.n()) * gemm.k());
  const u64 share =
      std::min(operands - std::min(operands, 2 * Backend::kAlignment), machine.most_scratch_bytes) /
      workers_;
  const auto suits = [&](i64 side) {
    const i64 tasks_per_worker = side > 96 ? 4 : 1;
    return worker_bytes(tiling_) <= std::max(share, kStackBytes) &&
           (workers_ == 1 || tiling_.count() >= workers_ * tasks_per_worker);
  };
  for (const i64 side :
       {kMostTileCols, i64{288}, i64{192}, i64{128}, i64{96}, i64{64}, i64{48}, i64{32}}) {
    tiling_ = tiling_within(side);
    if (suits(side)) break;
  }
  workers_ = static_cast<int>(std::min<i64>(workers_, tiling_.count()));
}

Tiling BlockedGemm::tiling_within(i64 side) const {
  return {gemm_.m(), gemm_.n(), even_piece(gemm_.m(), side, machine_.kernels.tile_rows),
          even_piece(gemm_.n(), side, machine_.kernels.tile_cols)};
}

BlockedGemm::Buffers BlockedGemm::lay_out(const Tiling& tiling, Address memory) const {
  const auto take = [&memory]<class T>(T*& buffer, i64 count) {
    buffer = pointer<T>(memory);
    memory += round_up(static_cast<u64>(count) * sizeof(T), kCacheLine);
  };
  Buffers buffers{};
  // An odd number of cache lines spreads a column of totals over all of the cache's sets.
  buffers.totals_pitch = tiling.tile_cols | static_cast<i64>(kCacheLine / sizeof(double));
  take(buffers.a, tiling.tile_rows * kDepth);
  take(buffers.b, machine_.kernels.tile_cols * kDepth);
  take(buffers.a_scales, tiling.tile_rows);
  take(buffers.b_scales, machine_.kernels.tile_cols);
  take(buffers.staged,
       kStagedRows * kDepth * std::max(size_of(gemm_.a.codes.dtype), size_of(gemm_.b.codes.dtype)));
  take(buffers.totals, tiling.tile_rows * buffers.totals_pitch);
  buffers.end = memory;
  return buffers;
}

u64 BlockedGemm::worker_bytes(const Tiling& tiling) const { return lay_out(tiling, 0).end; }

u64 BlockedGemm::scratch_bytes() const {
  const u64 each = worker_bytes(tiling_);
  return each <= kStackBytes ? 0 : each * workers_;
}

void BlockedGemm::run(Address scratch) const {
  const u64 each = worker_bytes(tiling_);
  machine_.pool.run(tiling_.count(), workers_, [&](i64 task, int worker) {
    if (each <= kStackBytes) {
      run_tile_on_stack(tiling_[task]);
    } else {
      run_tile(tiling_[task], scratch + each * worker);
    }
  });
}

// Not inlined, so that only the calls that use this stack reserve it.
[[gnu::noinline]] void BlockedGemm::run_tile_on_stack(const Tile& tile) const {
  alignas(kCacheLine) std::array<std::byte, kStackBytes> memory;
  run_tile(tile, address_of(memory.data()));
}

void BlockedGemm::run_tile(const Tile& tile, Address memory) const {
  const Kernels& kernels = machine_.kernels;
  const Buffers buffers = lay_out(tiling_, memory);
  const bool is_scaled = gemm_.scales_each_block();
  std::fill_n(buffers.totals, tile.rows * buffers.totals_pitch, 0.0);

  for (i64 k = 0; k < gemm_.k(); k += gemm_.depth()) {
    const i64 depth = std::min(gemm_.depth(), gemm_.k() - k);
    decode_a({tile.row, k, tile.rows, depth}, buffers);
    for (i64 col = 0; col < tile.cols; col += kernels.tile_cols) {
      decode_b({tile.col + col, k, std::min(kernels.tile_cols, tile.cols - col), depth}, buffers);
      for (i64 row = 0; row < tile.rows; row += kernels.tile_rows) {
        kernels.multiply[std::min(kernels.tile_rows, tile.rows - row) - 1](
            {buffers.a + row * kDepth, buffers.b, depth,
             is_scaled ? buffers.a_scales + row : nullptr, buffers.b_scales,
             buffers.totals + row * buffers.totals_pitch + col, buffers.totals_pitch});
      }
    }
  }
  run_epilogue(kernels, gemm_, tile, buffers.totals, buffers.totals_pitch);
}

void BlockedGemm::decode_a(const Tile& part, const Buffers& buffers) const {
  for (i64 first = 0; first < part.rows; first += kStagedRows) {
    const Tile rows{part.row + first, part.col, std::min(kStagedRows, part.rows - first),
                    part.cols};
    const Matrix codes = with_contiguous_rows(rows.of(gemm_.a.codes), buffers.staged);
    for (i64 row = 0; row < codes.rows; ++row) {
      prefetch(codes.at(row + 8, 0), kDepth);
      decode_operand(machine_.kernels, codes.dtype, codes.at(row, 0), codes.cols, 1,
                     buffers.a + (first + row) * kDepth);
    }
  }
  if (!gemm_.scales_each_block()) return;
  for (i64 row = 0; row < part.rows; ++row) {
    buffers.a_scales[row] = scale_at(gemm_.a, part.row + row, part.col);
  }
}

void BlockedGemm::decode_b(const Tile& part, const Buffers& buffers) const {
  const i64 width = machine_.kernels.tile_cols;
  const Matrix codes = part.of(gemm_.b.codes);
  if (part.rows < width)
    std::fill_n(buffers.staged, width * part.cols * size_of(codes.dtype), u8{0});
  copy_elements(codes, {address_of(buffers.staged), codes.dtype, part.rows, part.cols, 1, width});
  if (codes.has_contiguous_rows()) {
    for (i64 row = width; row < 2 * width; ++row) prefetch(codes.at(row, 0), kDepth);
  }
  decode_operand(machine_.kernels, codes.dtype, address_of(buffers.staged), width * part.cols, 1,
                 buffers.b);
  if (!gemm_.scales_each_block()) return;
  for (i64 row = 0; row < width; ++row) {
    buffers.b_scales[row] = row < part.rows ? scale_at(gemm_.b, part.row + row, part.col) : 0;
  }
}

std::string BlockedGemm::explain() const {
  return concat("blocked tile=", tiling_.tile_rows, 'x', tiling_.tile_cols, " threads=", workers_,
                " scratch=", scratch_bytes());
}

}  // namespace fp8rt::cpu
