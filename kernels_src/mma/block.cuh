// What a block of the matmul does: it takes tiles in turn with the other blocks, sums each over K,
// and stores it.
#pragma once

#include "common/dependent_launch.cuh"
#include "mma/store.cuh"
#include "mma/sum.cuh"

namespace fp8rt::mma {

/// A value that all of a block's threads load. AMD's GPUs can then keep it in a scalar register.
FP8RT_DEVICE i32 load_uniform(Address address) { return unhoisted_uniform(global<i32>(address)); }

FP8RT_DEVICE void skip_groups(Operand& operand, i64 groups) {
  operand.codes += groups * operand.codes_group_bytes;
  operand.scales += groups * operand.scale_group_bytes;
  operand.bias += groups * operand.bias_group_bytes;
}

FP8RT_DEVICE void skip_k(Operand& operand, u32 k) {
  operand.codes += k;
  operand.scales += k / 128 * operand.scale_k_bytes;
}

/// A tile, as a part of a dense product.
struct Work {
  MatmulParams product;
  Corner corner;
};

/// Numbers the tiles matrix by matrix, and within each in bands.
class TileScheduler {
 public:
  FP8RT_DEVICE explicit TileScheduler(const MatmulParams& params)
      : params_(params),
        count_(params.ragged == Ragged::none ? params.matrices
                                             : load_uniform(params.shares.count())) {}

  FP8RT_DEVICE u32 tiles() const {
    return count_ * (by_rows() ? 1 : params_.tiles_down) * params_.tiles_across;
  }

  FP8RT_DEVICE Work work(u32 tile) const {
    const u32 tiles_down = by_rows() ? count_ : params_.tiles_down;
    u32 matrix = 0;
    if (!by_rows() && count_ > 1) {
      matrix = tile / (tiles_down * params_.tiles_across);
      tile -= matrix * tiles_down * params_.tiles_across;
    }
    const u32 band_tiles = params_.band * params_.tiles_across;
    const u32 top = tile / band_tiles * params_.band;
    const u32 height = min(params_.band, tiles_down - top);
    const u32 within = tile % band_tiles;
    const u32 down = top + within % height;

    Share share{.group = static_cast<i32>(matrix)};
    if (params_.ragged != Ragged::none) {
      const Address entry = params_.shares.at(by_rows() ? down : matrix);
      share = {load_uniform(entry), load_uniform(entry + 4), load_uniform(entry + 8)};
    }
    return {product_of(share), {by_rows() ? 0 : down * kRows, within / height * kCols}};
  }

 private:
  FP8RT_DEVICE bool by_rows() const { return params_.ragged == Ragged::rows; }

  FP8RT_DEVICE MatmulParams product_of(Share share) const {
    const bool by_k = params_.ragged == Ragged::k;
    const i64 first_row = by_rows() ? share.first : 0;
    MatmulParams product = params_;
    skip_groups(product.lhs, share.group);
    skip_groups(product.rhs, share.group);
    skip_k(product.lhs, by_k ? share.first : 0);
    skip_k(product.rhs, by_k ? share.first : 0);
    product.lhs.codes += first_row * product.lhs.pitch;
    product.lhs.scales += first_row * product.lhs.scale_row_bytes;
    if (by_rows()) product.lhs.rows = share.size;
    if (by_k) product.k = share.size;
    // With groups, a residual is the output.
    const i64 out_bytes = share.group * product.out.group_bytes + first_row * product.out.row_bytes;
    product.out.address += out_bytes;
    Residual& residual = product.out.epilogue.residual;
    if (residual.exists()) residual.address += out_bytes;
    return product;
  }

  const MatmulParams& params_;
  u32 count_;  ///< Of matrices, or of shares.
};

/// `shared` has kSharedBytes, aligned to a chunk.
FP8RT_DEVICE void run_block(const MatmulParams& params, u8* shared) {
  wait_for_previous_kernel();
  allow_next_kernel();
  for (u32 tile = blockIdx.x; tile < TileScheduler(params).tiles(); tile += gridDim.x) {
    Totals totals{};
    const Work summed = TileScheduler(params).work(tile);
    sum_tile(summed.product, summed.corner, shared, totals);
    // Finding it again spares the main loop its registers.
    const Work stored = TileScheduler(params).work(tile);
    store_tile(stored.product, stored.corner, shared, totals);
  }
}

}  // namespace fp8rt::mma
