// The ways of multiplying, and what they share: the problem, its scales and the epilogue.
#pragma once

#include <optional>

#include "cpu/layout.hpp"
#include "cpu/steps/steps.hpp"
#include "cpu/tiling.hpp"

namespace fp8rt::cpu {

static_assert(Block::kLength % kDepth == 0, "a scale may change only between partial sums");

/// The widest tile that `run_epilogue` takes.
constexpr i64 kMostTileCols = 384;

/// A Matmul step, in a form that is as easily transposed.
struct Gemm {
  Quantized a;
  Quantized b;
  Matrix out;
  std::optional<Matrix> bias;  ///< Shaped like `out`, with a stride of 0.
  std::optional<Matrix> residual;
  float alpha = 1;
  float beta = 1;
  std::optional<Activation> activation;

  static Gemm of(const Matmul& step);
  Gemm transposed() const;

  i64 m() const { return out.rows; }
  i64 n() const { return out.cols; }
  i64 k() const { return a.codes.cols; }

  /// About how long one thread takes when it decodes b in registers.
  double streaming_cycles() const {
    return static_cast<double>(n()) * static_cast<double>(k()) * static_cast<double>(m() + 3) / 16;
  }

  /// The length of a partial sum.
  i64 depth() const { return a.block.is_mx() || b.block.is_mx() ? kMxLength : kDepth; }

  /// Whether scales apply to each `depth` of the sum, rather than once to all of it.
  bool scales_each_block() const {
    return a.block.across != Block::kWhole || b.block.across != Block::kWhole;
  }
};

/// The scale of one code of an operand. In float64 the product of two is exact.
inline double scale_at(const Quantized& operand, i64 row, i64 k) {
  if (operand.scales.empty()) return 1;
  return value_at(operand.scales, Block::index_of(row, operand.block.down),
                  Block::index_of(k, operand.block.across));
}

/// Writes `factor` times each of `count` consecutive codes or 16-bit values, without their scales.
void decode_operand(const Kernels& kernels, DType dtype, Address first, i64 count, float factor,
                    float* values);

/// Scales a tile's sums unless that is done, adds the bias and the residual, activates and stores.
void run_epilogue(const Kernels& kernels, const Gemm& gemm, const Tile& tile, const double* totals,
                  i64 totals_pitch);

/// The general matmul. A thread takes a tile of the output through all of K, decoding just the part
/// of each operand that it is about to use, so threads share nothing and never wait for each other.
class BlockedGemm {
 public:
  BlockedGemm(const Machine& machine, const Gemm& gemm);

  u64 scratch_bytes() const;
  void run(Address scratch) const;
  std::string explain() const;

 private:
  struct Buffers;

  Tiling tiling_within(i64 side) const;
  Buffers lay_out(const Tiling& tiling, Address memory) const;
  u64 worker_bytes(const Tiling& tiling) const;

  void run_tile(const Tile& tile, Address memory) const;
  void run_tile_on_stack(const Tile& tile) const;
  void decode_a(const Tile& part, const Buffers& buffers) const;
  void decode_b(const Tile& part, const Buffers& buffers) const;

  const Machine& machine_;
  Gemm gemm_;
  Tiling tiling_;
  int workers_;
};

/// The matmul for few rows when b's contiguous dimension is K. Its time goes to reading b, so each
/// code is decoded in a register on its one trip from memory. It takes no scratch.
class DotGemv {
 public:
  static bool suits(const Gemm& gemm);

  DotGemv(const Machine& machine, const Gemm& gemm);

  static u64 scratch_bytes() { return 0; }
  void run(Address scratch) const;
  std::string explain() const;

 private:
  void run_tile(const Tile& tile) const;

  const Machine& machine_;
  Gemm gemm_;
  Tiling tiling_;
  int workers_;
};

/// The matmul for few rows when b's contiguous dimension is N, as in a row-major [K, N] weight.
/// Each thread goes down a wide band of b, adding multiples of its lines. It takes no scratch.
class AxpyGemv {
 public:
  static bool suits(const Gemm& gemm);

  AxpyGemv(const Machine& machine, const Gemm& gemm);

  static u64 scratch_bytes() { return 0; }
  void run(Address scratch) const;
  std::string explain() const;

 private:
  void run_tile(const Tile& tile) const;
  void add_block(const Tile& tile, i64 k, double* totals) const;

  const Machine& machine_;
  Gemm gemm_;
  Tiling tiling_;
  int workers_;
};

}  // namespace fp8rt::cpu
