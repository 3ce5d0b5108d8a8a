// Runs a tile's epilogue and stores it. It goes through shared memory a strip at a time,
// where the teams' parts meet and where a warp can take consecutive elements of a row.
#pragma once

#include "common/epilogue.cuh"
#include "common/scale_product.cuh"
#include "mma/feed.cuh"
#include "mma/widen.cuh"

namespace fp8rt::mma {

constexpr int kStripRows = kTile.strip_rows();

template <int Count>
struct ScaleBias {
  float scales[Count];
  float bias[Count];

  FP8RT_DEVICE void load(const Operand& operand, u32 first_row, bool has_scales) {
    for (u32 index = threadIdx.x; index < Count; index += kThreads) {
      const u32 row = min(first_row + index, operand.rows - 1U);
      scales[index] = has_scales ? global<float>(scale_address(operand, row, 0)) : 1.0F;
      bias[index] = operand.bias == 0
                        ? 0.0F
                        : load_real(operand.bias + row * operand.bias_bytes, operand.bias_dtype);
    }
  }
};

struct alignas(kChunkBytes) Staging {
  float strip[kSplit][kStripRows][kCols + kStripPadding];
  ScaleBias<kRows> of_rows;
  ScaleBias<kCols> of_cols;

  FP8RT_DEVICE void put(const float (&totals)[kFragmentsAcross][kLaneSums]) {
    unrolled<kFragmentsAcross>([&](int across) {
      unrolled<kLaneSums / kAdjacentSums>([&](int part) {
        const int first = part * kAdjacentSums;
        Vector<float, kAdjacentSums> sums;
        unrolled<kAdjacentSums>([&](int index) { sums[index] = totals[across][first + index]; });
        float* row = strip[team()][fragment_row(0) + sum_row(first)];
        *reinterpret_cast<Vector<float, kAdjacentSums>*>(row + fragment_col(across) +
                                                         sum_col(first)) = sums;
      });
    });
  }

  /// For a row of the tile that the strip now holds. The teams' parts are added in a fixed order.
  FP8RT_DEVICE float result(u32 row, u32 col, float alpha) const {
    float sum = strip[0][row % kStripRows][col];
    unrolled<kSplit - 1>([&](int other) { sum += strip[other + 1][row % kStripRows][col]; });
    sum *= kScalesAlongK ? alpha : alpha * kGain;
    if constexpr (!kScalesAlongK) {
      sum = scaled_sum<true>(sum, of_rows.scales[row], of_cols.scales[col], -0.0F);
    }
    return sum + (of_rows.bias[row] + of_cols.bias[col]);
  }
};
static_assert(sizeof(Staging) <= kSharedBytes);

/// The part of the output that a strip is stored to.
struct Window {
  const Output& out;
  Corner corner;
  u32 first_row;  ///< Of the tile, like the two ends.
  u32 end_row;
  u32 end_col;

  FP8RT_DEVICE Address at(u32 row, u32 col) const {
    return out.address + (corner.row + row) * out.row_bytes + (corner.col + col) * out.col_bytes;
  }
};

FP8RT_DEVICE void store_elements(const Staging& staging, const Window& window) {
  const EpilogueParams& epilogue = window.out.epilogue;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < kStripRows * kCols; index += kThreads) {
    const u32 row = window.first_row + index / kCols;
    const u32 col = index % kCols;
    if (row >= window.end_row || col >= window.end_col) continue;
    float value[]{plus_residual(staging.result(row, col, epilogue.alpha), epilogue.residual,
                                window.out.dtype, window.corner.row + row,
                                window.corner.col + col)};
    apply_activation(value, epilogue);
    store_real(window.at(row, col), window.out.dtype, value[0]);
  }
}

/// Consecutive elements of an output's row.
template <DType Type>
using StoreVector = Vector<u32, kStoreWidth * size_of(Type) / 4>;

template <DType Type>
FP8RT_DEVICE float element_of(const StoreVector<Type>& vector, int index) {
  constexpr int kPerWord = 4 / size_of(Type);
  return widen<Type>(vector[index / kPerWord] >> index % kPerWord * 16);
}

template <DType Type>
FP8RT_DEVICE StoreVector<Type> vector_of(const float (&values)[kStoreWidth]) {
  if constexpr (Type == DType::float32) {
    return {bits_of(values[0]), bits_of(values[1]), bits_of(values[2]), bits_of(values[3])};
  } else {
    return {pack_pair<Type>(values[0], values[1]), pack_pair<Type>(values[2], values[3])};
  }
}

/// The output and the residual are aligned, and the window's width is a multiple of a vector store.
template <DType Type>
FP8RT_DEVICE void store_vectors(const Staging& staging, const Window& window) {
  constexpr int kRowVectors = kCols / kStoreWidth;
  constexpr int kRowsPerPass = kThreads / kRowVectors;
  // The residual is loaded for several rows before any is stored, so the waits overlap.
  constexpr int kBatch = kStripRows >= 4 * kRowsPerPass ? 4 : 1;
  const u32 col = threadIdx.x % kRowVectors * kStoreWidth;
  if (col >= window.end_col) return;
  u32 first = window.first_row + threadIdx.x / kRowVectors;
  const i64 pass_bytes = kRowsPerPass * window.out.row_bytes;
  Address address = window.at(first, col);
  const EpilogueParams& epilogue = window.out.epilogue;
  const Residual& residual = epilogue.residual;
#pragma unroll 1
  for (; first < window.end_row; first += kBatch * kRowsPerPass) {
    const auto is_inside = [&](int pass) { return first + pass * kRowsPerPass < window.end_row; };
    const auto vector_at = [&](int pass) -> StoreVector<Type>& {
      return global<StoreVector<Type>>(address + pass * pass_bytes);
    };
    StoreVector<Type> before[kBatch]{};
    if (residual.exists()) {
      const Address from = residual.at(window.corner.row + first, window.corner.col + col);
      unrolled<kBatch>([&](int pass) {
        if (!is_inside(pass)) return;
        before[pass] = global<StoreVector<Type>>(from + pass * kRowsPerPass * residual.row_bytes);
      });
    }
    unrolled<kBatch>([&](int pass) {
      float values[kStoreWidth];
      unrolled<kStoreWidth>([&](int index) {
        values[index] =
            fmaf(element_of<Type>(before[pass], index), residual.beta,
                 staging.result(first + pass * kRowsPerPass, col + index, epilogue.alpha));
      });
      if (is_inside(pass)) vector_at(pass) = vector_of<Type>(values);
    });
    address += kBatch * pass_bytes;
  }
}

FP8RT_DEVICE void store_strip(const Staging& staging, const Window& window) {
  const EpilogueParams& epilogue = window.out.epilogue;
  const bool is_aligned =
      window.out.aligned && (!epilogue.residual.exists() || epilogue.residual.aligned);
  if (!is_aligned || window.end_col % kStoreWidth != 0 || epilogue.activates) {
    store_elements(staging, window);
  } else if (window.out.dtype == DType::float32) {
    store_vectors<DType::float32>(staging, window);
  } else if (window.out.dtype == DType::float16) {
    store_vectors<DType::float16>(staging, window);
  } else {
    store_vectors<DType::bfloat16>(staging, window);
  }
}

/// Leaves shared memory free for the next tile.
FP8RT_DEVICE void store_tile(const MatmulParams& params, Corner corner, u8* shared,
                             const Totals& totals) {
  auto& staging = *reinterpret_cast<Staging*>(shared);
  const u32 rows = min(params.lhs.rows - corner.row, static_cast<u32>(kRows));
  const u32 cols = min(params.rhs.rows - corner.col, static_cast<u32>(kCols));
  sync_block();
  staging.of_rows.load(params.lhs, corner.row, !kWeightOnly && !kIsMx);
  staging.of_cols.load(params.rhs, corner.col, !kIsMx);
  // Unrolling this loop would repeat all the code that stores, which takes long to compile.
#pragma unroll 1
  for (u32 first = 0; first < rows; first += kStripRows) {
    unrolled<kFragmentsDown>([&](int down) {
      if (first == static_cast<u32>(down) * kStripRows) staging.put(totals[down]);
    });
    sync_block();
    store_strip(staging, {params.out, corner, first, min(first + kStripRows, rows), cols});
    sync_block();
  }
}

}  // namespace fp8rt::mma
