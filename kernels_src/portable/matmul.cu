// A scaled matmul without tensor cores, for every format, layout and GPU. Blocks decode their
// operands into shared memory, and multiply them in float32, in which each product is exact.
#include "common/epilogue.cuh"
#include "common/scale_product.cuh"
#include "portable/matmul.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

constexpr int kRows = 8;  ///< Of the outputs that one thread computes.
constexpr int kCols = 4;
constexpr int kStageDepth = kMxLength;
static_assert(kMatmulThreads * kRows * kCols == kMatmulTile * kMatmulTile);

/// Sums are kept at three levels: a block of K, a stretch of this many elements, and all of K. No
/// level then adds more than 4096 terms, which bounds the error by 5e-4 for K up to 2^31. MXFP8's
/// shorter blocks double that.
constexpr u32 kStretch = 4096 * kBlockLength;

using Codes = Vector<1, kAccessBytes>;
static_assert(kMatmulThreads * Codes::kLength == kMatmulTile * kStageDepth);
using Sums = float[kRows][kCols];

struct alignas(kAccessBytes) Stage {
  float values[kStageDepth][kMatmulTile];
};

FP8RT_DEVICE int first_row() { return threadIdx.x / (kMatmulTile / kCols) * kRows; }
FP8RT_DEVICE int first_col() { return threadIdx.x % (kMatmulTile / kCols) * kCols; }

template <class Work>
FP8RT_DEVICE void for_each_output(Work work) {
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int col = 0; col < kCols; ++col) work(row, col);
  }
}

/// Brings one operand's rows to a stage, through registers, so that loads overlap the products.
class Feeder {
 public:
  FP8RT_DEVICE Feeder(const MatmulOperand& operand, i64 tile)
      : operand_(operand), row_(tile * kMatmulTile + threadIdx.x % kMatmulTile) {}

  FP8RT_DEVICE void fetch(u32 k) {
    if (!operand_.is_real) load_vectors(codes_, operand_.codes, {row_, k + depth(), 0, 0});
  }

  FP8RT_DEVICE void decode_into(Stage& stage, u32 k) const {
    if (operand_.is_real) return widen_into(stage, k + depth());
    const Decoder decoder(operand_.format);
#pragma unroll
    for (int i = 0; i < Codes::kLength; ++i) {
      stage.values[depth() + i][threadIdx.x % kMatmulTile] = decoder(codes_[0].element(i));
    }
  }

 private:
  static FP8RT_DEVICE u32 depth() { return threadIdx.x / kMatmulTile * Codes::kLength; }

  FP8RT_DEVICE void widen_into(Stage& stage, u32 first) const {
    const View& view = operand_.codes;
#pragma unroll 4
    for (u32 i = 0; i < Codes::kLength; ++i) {
      stage.values[depth() + i][threadIdx.x % kMatmulTile] =
          view.contains(row_, first + i) ? load_real(view.at<2>(row_, first + i), operand_.format)
                                         : 0.0F;
    }
  }

  const MatmulOperand& operand_;
  i64 row_;
  Codes codes_[1]{};
};

FP8RT_DEVICE void multiply(const Stage& a, const Stage& b, Sums& sums) {
#pragma unroll 4
  for (int k = 0; k < kStageDepth; ++k) {
    for_each_output([&](int row, int col) {
      sums[row][col] =
          fmaf(a.values[k][first_row() + row], b.values[k][first_col() + col], sums[row][col]);
    });
  }
}

FP8RT_DEVICE bool is_mx(const MatmulOperand& operand) { return operand.block.across == kMxLength; }

/// Rows past the operand's end get the last one's.
template <int Count>
FP8RT_DEVICE void load_scales(float (&scales)[Count], const MatmulOperand& operand, i64 row,
                              u32 k) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const i64 down = block_index(min(row + i, operand.codes.rows - 1), operand.block.down);
    const i64 across = block_index(k, operand.block.across);
    if (is_mx(operand)) {
      scales[i] = widen<DType::e8m0>(global<u8>(operand.scales.at<1>(down, across)));
      continue;
    }
    scales[i] =
        operand.is_real ? 1.0F : global<float>(operand.scales.at<sizeof(float)>(down, across));
  }
}

FP8RT_DEVICE void apply_scales(const MatmulParams& params, const Tile& tile, u32 k, Sums& sums) {
  float of_a[kRows];
  float of_b[kCols];
  load_scales(of_a, params.a, tile.down * kMatmulTile + first_row(), k);
  load_scales(of_b, params.b, tile.across * kMatmulTile + first_col(), k);
  for_each_output([&](int row, int col) {
    sums[row][col] = scaled_sum<true>(sums[row][col], of_a[row], of_b[col], -0.0F);
  });
}

FP8RT_DEVICE void promote(Sums& from, Sums& to) {
  for_each_output([&](int row, int col) {
    to[row][col] += from[row][col];
    from[row][col] = 0;
  });
}

/// Adds this thread's part of the scaled product to `total`. K is positive.
FP8RT_DEVICE void add_product(const MatmulParams& params, const Tile& tile, Sums& total) {
  __shared__ Stage a_stage;
  __shared__ Stage b_stage;
  const u32 depth = params.a.codes.cols;
  const bool scales_change = params.a.block.across != kWhole || params.b.block.across != kWhole;
  Feeder a(params.a, tile.down);
  Feeder b(params.b, tile.across);
  Sums block{};
  Sums stretch{};

  a.fetch(0);
  b.fetch(0);
  for (u32 k = 0; k < depth; k += kStageDepth) {
    const u32 next = k + kStageDepth;
    sync_block();
    a.decode_into(a_stage, k);
    b.decode_into(b_stage, k);
    sync_block();
    a.fetch(next);
    b.fetch(next);
    multiply(a_stage, b_stage, block);

    if (next % kBlockLength != 0 && next < depth && !is_mx(params.b)) continue;
    if (scales_change) apply_scales(params, tile, k, block);
    promote(block, stretch);
    if (next % kStretch == 0 || next >= depth) promote(stretch, total);
  }
  for_each_output([&](int row, int col) { total[row][col] *= params.epilogue.alpha; });
  if (!scales_change) apply_scales(params, tile, 0, total);
}

FP8RT_DEVICE Address element_at(const View& view, DType dtype, i64 row, i64 col) {
  return view.address + (row * view.row_stride + col * view.col_stride) * size_of(dtype);
}

/// Goes through shared memory, so that a warp writes consecutive elements of a row.
FP8RT_DEVICE void store(const MatmulParams& params, const Tile& tile, const Sums& total) {
  alignas(kAccessBytes) __shared__ float staged[kMatmulTile][kMatmulTile];
  sync_block();
  for_each_output(
      [&](int row, int col) { staged[first_row() + row][first_col() + col] = total[row][col]; });
  sync_block();

  const i64 col = tile.across * kMatmulTile + threadIdx.x % kMatmulTile;
#pragma unroll 1
  for (int i = threadIdx.x / kMatmulTile; i < kMatmulTile; i += kMatmulThreads / kMatmulTile) {
    const i64 row = tile.down * kMatmulTile + i;
    if (!params.out.contains(row, col)) break;
    float value = staged[i][threadIdx.x % kMatmulTile];
    if (params.bias.rows != 0) {
      value += load_real(element_at(params.bias, params.bias_dtype, 0, col), params.bias_dtype);
    }
    float result[]{plus_residual(value, params.epilogue.residual, params.out_dtype, row, col)};
    apply_activation(result, params.epilogue);
    store_real(element_at(params.out, params.out_dtype, row, col), params.out_dtype, result[0]);
  }
}

/// Whether a sum of FP8 products, which lies between 2^-34 and 2^63, can be multiplied by both
/// tensor scales in any order without leaving float32's range on the way.
FP8RT_DEVICE bool has_moderate_scales(const MatmulParams& params) {
  const float a = fabsf(global<float>(params.a.scales.address));
  const float b = fabsf(global<float>(params.b.scales.address));
  const float least = fminf(a, b);
  return fmaxf(a, b) < 0x1p63F && (least == 0 || (least >= 0x1p-92F && a * b >= 0x1p-126F));
}

extern "C" __global__ void __launch_bounds__(kMatmulThreads, 2)
    fp8rt_portable_matmul(const MatmulParams params) {
  // A repair nearly always ends at once, so it must not hold up the next kernel's start.
  if (params.only_repairs != 0) allow_next_kernel();
  follow_previous_kernel();
  if (params.only_repairs != 0 && has_moderate_scales(params)) return;
  for_each_tile(params.tiles, [&](const Tile& tile) {
    Sums total{};
    if (params.a.codes.cols != 0) add_product(params, tile, total);
    store(params, tile, total);
  });
}

}  // namespace fp8rt::portable
