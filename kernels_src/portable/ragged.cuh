// The rows of ragged groups and of routed pairs.
#pragma once

#include "common/convert.cuh"
#include "portable/grouped.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

FP8RT_DEVICE i32& entry_of(Address table, i64 index) { return (&global<i32>(table))[index]; }

/// A group's rows are those from `start` up to `used`. The next group starts at `end`.
struct GroupBounds {
  i32 start;
  i32 used;
  i32 end;
};

/// Clamps its end to rise and to stay within the rows.
FP8RT_DEVICE GroupBounds bounds_from(const RaggedGroups& groups, i32 group, i32 start) {
  const i32 end = min(max(start, entry_of(groups.ends, group)), groups.rows);
  if (groups.counts == 0) return {start, end, end};
  return {start, start + min(max(entry_of(groups.counts, group), 0), end - start), end};
}

/// The whole warp calls it, and reads all the ends before the group.
FP8RT_DEVICE GroupBounds bounds_of(const RaggedGroups& groups, i32 group) {
  i32 start = 0;
  for (u32 before = threadIdx.x % kWarpSize; before < group; before += kWarpSize) {
    start = max(start, entry_of(groups.ends, before));
  }
  // Magnitudes are compared by their bits.
  start = bits_of(warp_max(float_of(start)));
  return bounds_from(groups, group, min(start, groups.rows));
}

FP8RT_DEVICE Address address_of(const RealView& reals, i64 row, i64 col) {
  const View& view = reals.view;
  const int size = reals.dtype == DType::float32 ? 4 : 2;
  return view.address + (row * view.row_stride + col * view.col_stride) * size;
}

FP8RT_DEVICE float real_at(const RealView& reals, i64 row, i64 col) {
  return load_real(address_of(reals, row, col), reals.dtype);
}

FP8RT_DEVICE void set_real(const RealView& reals, i64 row, i64 col, float value) {
  store_real(address_of(reals, row, col), reals.dtype, value);
}

/// 1 if there are no weights.
FP8RT_DEVICE float weight_of(const RealView& weights, u32 token, u32 choice) {
  return weights.view.rows == 0 ? 1 : real_at(weights, token, choice);
}

/// Loads the vectors at `col` of the rows that `row_of(0)`, `row_of(1)` and so on give. Elements in
/// a negative row or past the last column read as zero.
template <class R, int Count, class RowOf>
FP8RT_DEVICE void gather_vectors(R (&vectors)[Count], const View& view, bool is_aligned, i64 col,
                                 RowOf row_of) {
#pragma unroll
  for (int i = 0; i < Count; ++i) vectors[i] = R{};
  if (col >= view.cols) return;
  if (is_aligned) {
    const Address first = view.address + col * R::kSize;
    const u64 pitch = view.row_stride * R::kSize;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (const i32 row = row_of(i); row >= 0)
        vectors[i] = global<R>(first + static_cast<u32>(row) * pitch);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (const i32 row = row_of(i); row >= 0) {
      vectors[i] = load_by_elements(Site<R>(view, {row, col, 0, 0}, 0), view.col_stride);
    }
  }
}

}  // namespace fp8rt::portable
