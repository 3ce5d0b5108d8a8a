// Quantizes a tile of a slot in both orientations. Since a slot lies within one group, no block of
// scales takes in another group's rows.
#pragma once

#include "common/reduce.cuh"
#include "portable/formats.cuh"
#include "portable/slot_tile.cuh"

namespace fp8rt::portable {

/// Each thread looks after the scale of one line: a row of the first output, or a column of the
/// second. All of a block's threads make each call together. A fragment's infinities must be NaN,
/// and all of it that lies outside the tile zero.
template <DType Type>
class SlotWriter {
 public:
  using Input = Fragment<size_of(Type)>;

  /// It holds no reference to the fragment, over which NVRTC 13.0 would loop for ever.
  FP8RT_DEVICE SlotWriter(const SlotResult& result, const SlotTile& tile)
      : result_(result), tile_(tile) {}

  /// Raises the amaxes of blocks that are larger than a tile. It ends with a barrier.
  FP8RT_DEVICE void measure(const Input& fragment) const {
    const float amax = own_amax(fragment);
    if (leads_block()) atomic_max(entry_in(own_output().amaxes), amax);
    sync_block();
  }

  /// Of this thread's line, under a dynamic scaler.
  FP8RT_DEVICE float multiplier(const Input& fragment) const {
    float amax = 0;
    if (!result_.is_measured) {
      amax = own_amax(fragment);
    } else if (has_line()) {
      amax = global<float>(entry_in(own_output().amaxes));
    }
    return multiplier_for(amax, result_.scaler.ceiling, result_.scaler.power_of_two);
  }

  /// It ends with a barrier.
  FP8RT_DEVICE void write(const Input& fragment, float multiplier, float scale) const {
    alignas(kAccessBytes) __shared__ float multipliers[2 * kTileSide];
    multipliers[threadIdx.x] = multiplier;
    if (leads_block()) global<float>(entry_in(own_output().scales)) = scale;
    sync_block();
    write_codes<0>(fragment, multipliers + fragment_row());
    write_codes<1>(fragment, multipliers + kTileSide + fragment_col());
    sync_block();
  }

 private:
  static FP8RT_DEVICE bool is_column() { return threadIdx.x >= kTileSide; }
  static FP8RT_DEVICE int line() { return threadIdx.x % kTileSide; }

  FP8RT_DEVICE bool has_output(int index) const { return result_.outs[index].scales.address != 0; }

  FP8RT_DEVICE const SlotOutput& own_output() const {
    return result_.outs[unhoisted_uniform(threadIdx.x / kTileSide)];
  }

  FP8RT_DEVICE bool has_line() const {
    const int lines = !result_.has_lines ? kTileSide
                      : is_column()      ? tile_.width
                                         : tile_.slot.rows.count;
    return (is_column() ? has_output(1) : has_output(0)) && line() < lines;
  }

  FP8RT_DEVICE bool leads_block() const { return has_line() && (result_.has_lines || line() == 0); }

  /// In a table of scales or of amaxes, whose `row_stride` is 0 unless its blocks lie along rows.
  FP8RT_DEVICE Address entry_in(const SlotView& table) const {
    const u64 col = tile_.col;
    return tile_.at<sizeof(float)>(
        table, line(), result_.has_lines && is_column() ? col + line() : col / kTileSide);
  }

  FP8RT_DEVICE float own_amax(const Input& fragment) const {
    if (result_.has_lines) return line_amax<Type>(fragment, has_output(0), has_output(1));
    return max_over_warps(amax_of<Type, kVectorLength>(fragment), kThreads / kWarpSize);
  }

  template <int Index>
  FP8RT_DEVICE void write_codes(const Input& fragment, const float* multipliers) const {
    const SlotOutput& out = result_.outs[Index];
    if (!has_output(Index)) return;
    Fragment<1> codes;
    with_format(result_.is_e5m2, [&](auto format) {
#pragma unroll
      for (int row = 0; row < kVectorLength; ++row) {
        codes[row] = round_vector<decltype(format)::kFormat>([&](int col) {
          return value_of<Type>(fragment[row], col) * multipliers[Index == 0 ? row : col];
        });
      }
    });
    store(codes, out);
  }

  FP8RT_DEVICE void store(const Fragment<1>& codes, const SlotOutput& out) const {
    __shared__ SharedTile staged;
    const int rows = tile_.slot.rows.count;
    const View part{tile_.at<1>(out.codes, 0, tile_.col),
                    out.is_padded && rows != 0 ? kTileSide : rows, tile_.width,
                    out.codes.row_stride, out.codes.col_stride};
    if (out.is_aligned) {
      for_each_vector<1, kVectorLength>(part, place_in_tile({0, 0}), [&](int i, Address address) {
        global<Vector<1>>(address) = codes[i];
      });
      return;
    }
    if (out.is_column_major) {
      staged.put_transposed(codes);
      staged.store(part.transposed(), {0, 0});
    } else {
      staged.put(codes);
      staged.store(part, {0, 0});
    }
  }

  const SlotResult& result_;
  const SlotTile& tile_;
};

}  // namespace fp8rt::portable
