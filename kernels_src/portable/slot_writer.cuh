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

  /// Raises the amaxes of blocks that are larger than a tile.
  FP8RT_DEVICE void measure(const Input& fragment) const {
    const float amax = own_amax(fragment);
    if (leads_block(own_output().amaxes)) atomic_max(entry_in(own_output().amaxes), amax);
    sync_block();
  }

  /// Of this thread's line, under a dynamic scaler.
  FP8RT_DEVICE float multiplier(const Input& fragment) const {
    const SlotView& amaxes = own_output().amaxes;
    const bool were_measured =
        (result_.outs[0].amaxes.address | result_.outs[1].amaxes.address) != 0;
    float amax = 0;
    if (!were_measured) {
      amax = own_amax(fragment);
    } else if (amaxes.address != 0 && has_line()) {
      amax = global<float>(entry_in(amaxes));
    }
    return multiplier_for(amax, result_.scaler.ceiling, result_.scaler.power_of_two);
  }

  FP8RT_DEVICE void write(const Input& fragment, float multiplier, float scale) const {
    alignas(kAccessBytes) __shared__ float multipliers[2][kTileSide];
    multipliers[side()][line()] = multiplier;
    if (leads_block(own_output().scales)) global<float>(entry_in(own_output().scales)) = scale;
    sync_block();

    const bool by_rows = result_.outs[0].codes.address != 0;
    const bool by_columns = result_.outs[1].codes.address != 0;
    const float* of_rows = multipliers[0] + fragment_row();
    const float* of_columns = multipliers[1] + fragment_col();
    // Both at once, so that each vector is widened once and then leaves its registers.
    Fragment<1> first = {};
    Fragment<1> second = {};
    with_format(result_.is_e5m2, [&](auto format) {
      constexpr DType kFormat = decltype(format)::kFormat;
#pragma unroll
      for (int row = 0; row < kVectorLength; ++row) {
        const auto value = [&](int col) { return value_of<Type>(fragment[row], col); };
        if (by_rows) {
          first[row] = round_vector<kFormat>([&](int col) { return value(col) * of_rows[row]; });
        }
        if (by_columns) {
          second[row] =
              round_vector<kFormat>([&](int col) { return value(col) * of_columns[col]; });
        }
      }
    });
    if (by_rows) store(first, result_.outs[0]);
    if (by_columns) store(second, result_.outs[1]);
    sync_block();
  }

 private:
  static FP8RT_DEVICE int side() { return threadIdx.x / kTileSide; }
  static FP8RT_DEVICE int line() { return threadIdx.x % kTileSide; }
  FP8RT_DEVICE const SlotOutput& own_output() const {
    return result_.outs[unhoisted_uniform(side())];
  }

  FP8RT_DEVICE bool has_line() const {
    return !result_.has_lines || line() < (side() == 0 ? tile_.slot.rows.count : tile_.width);
  }

  FP8RT_DEVICE bool leads_block(const SlotView& table) const {
    return table.address != 0 && (result_.has_lines ? has_line() : line() == 0);
  }

  /// In a table of scales or of amaxes.
  FP8RT_DEVICE Address entry_in(const SlotView& table) const {
    const bool is_column = result_.has_lines && side() == 1;
    const bool is_row = result_.has_lines && side() == 0;
    return tile_.part_of<sizeof(float)>(table).template at<sizeof(float)>(
        is_row ? line() : 0,
        is_column ? tile_.col + line() : static_cast<u64>(tile_.col) / kTileSide);
  }

  FP8RT_DEVICE float own_amax(const Input& fragment) const {
    if (result_.has_lines) return line_amax<Type>(fragment);
    return max_over_warps(amax_of<Type, kVectorLength>(fragment), kThreads / kWarpSize);
  }

  FP8RT_DEVICE void store(const Fragment<1>& codes, const SlotOutput& out) const {
    __shared__ SharedTile staged;
    View part = tile_.part_of<1>(out.codes);
    part.address = part.at<1>(0, tile_.col);
    part.cols = tile_.width;
    if (out.is_padded && part.rows != 0) part.rows = kTileSide;
    if (out.is_column_major) {
      staged.put_transposed(codes);
      staged.store(part.transposed(), {0, 0});
    } else {
      store_vectors(codes, part, place_in_tile({0, 0}));
    }
  }

  const SlotResult& result_;
  const SlotTile& tile_;
};

}  // namespace fp8rt::portable
