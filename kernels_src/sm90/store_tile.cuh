// How persistent blocks store a tile. Each warp sends its own 16 rows through its own slots of
// shared memory, so no warp waits for another, unless the tile is transposed.
#pragma once

#include "sm90/epilogue.cuh"
#include "sm90/fp8_output.cuh"
#include "sm90/residual.cuh"
#include "sm90/split_k.cuh"

namespace fp8rt::sm90 {

constexpr DType kOut{FP8RT_OUT};
constexpr int kOutBytes = size_of(kOut);
constexpr int kChunkBytes = 16;

/// Two neighbours in a row, in the output's dtype.
template <DType Type>
struct Neighbours {
  u32 words[Type == DType::float32 ? 2 : 1];
};

using Narrowed = Neighbours<kOut>;

template <DType Type = kOut>
FP8RT_DEVICE Neighbours<Type> narrow(float low, float high) {
  if constexpr (Type == DType::float32) {
    return {bits_of(low), bits_of(high)};
  } else if constexpr (is_fp8(Type)) {
    return {round_pair<Type>(low, high)};
  } else {
    return {pack_pair<Type>(low, high)};
  }
}

/// Where a staged byte lies: in rows of `Pitch` bytes, with TMA's 128-byte swizzle.
template <int Pitch>
FP8RT_DEVICE u32 swizzled(int row, int byte) {
  return row * Pitch + (byte ^ row % 8 * kChunkBytes);
}

/// Stages 8 rows by `Cols` columns. `pairs` points at their first pair in a fragment.
template <int Cols, int Pitch>
FP8RT_DEVICE void stage_rows(u32 offset, const Narrowed* pairs) {
  const auto pair = [&](int col) { return pairs[col / 4].words[0]; };
  if constexpr (kOutBytes == 2) {
#pragma unroll
    for (int col = 0; col < Cols; col += 32) {
      const SharedAddress row =
          shared_base() + offset + swizzled<Pitch>(lane() % 8, 2 * col + lane() / 8 * kChunkBytes);
      if (col + 32 <= Cols) {
        store_matrices(row, pair(col), pair(col + 8), pair(col + 16), pair(col + 24));
      } else {
        store_matrices(row, pair(col), pair(col + 8));
      }
    }
  } else {
#pragma unroll
    for (int col = 0; col < Cols; col += 8) {
      const u32 at = offset + swizzled<Pitch>(lane() / 4, (col + lane() % 4 * 2) * kOutBytes);
      if constexpr (kOutBytes == 1) {
        *shared_at<u16>(at) = pair(col);
      } else {
        *shared_at<uint2>(at) = {pair(col), pairs[col / 4].words[kOutBytes / 4]};
      }
    }
  }
}

/// The 16 bytes that start `shift` bytes into low:high.
FP8RT_DEVICE uint4 shifted(uint4 low, uint4 high, u32 shift) {
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  const u32 bits = shift % 4 / kOutBytes * kOutBytes * 8;
  return {funnel_shift(words[0], words[1], bits), funnel_shift(words[1], words[2], bits),
          funnel_shift(words[2], words[3], bits), funnel_shift(words[3], words[4], bits)};
}

/// Writes `rows` staged rows of `bytes` each to memory of any alignment: whole chunks where they
/// fit, and single elements at both ends.
template <int Pitch>
FP8RT_DEVICE void write_unaligned(u32 offset, Address first, i64 row_bytes, int rows, int bytes) {
  constexpr int kLanesPerRow = Pitch <= 128 ? 8 : Pitch <= 256 ? 16 : 32;
  const auto head_bytes = [](Address start) { return -static_cast<u32>(start) % kChunkBytes; };
#pragma unroll
  for (int first_row = 0; first_row < 8; first_row += kWarpSize / kLanesPerRow) {
    const int row = first_row + lane() / kLanesPerRow;
    const int chunk = lane() % kLanesPerRow * kChunkBytes;
    const Address start = first + row * row_bytes;
    const int head = head_bytes(start);
    const auto staged = [&](int byte) {
      return *shared_at<uint4>(offset + swizzled<Pitch>(row, min(byte, Pitch - kChunkBytes)));
    };
    const uint4 value = shifted(staged(chunk), staged(chunk + kChunkBytes), head);
    if (row < rows && head + chunk + kChunkBytes <= bytes) {
      global<uint4>(start + (head + chunk)) = value;
    }
  }

  // Four lanes share each row's ends.
  struct alignas(kOutBytes) Element {
    u8 bytes[kOutBytes];
  };
  const int row = lane() / 4;
  const Address start = first + row * row_bytes;
  const int head = min(static_cast<int>(head_bytes(start)), bytes);
  const int tail = bytes - (bytes - head) % kChunkBytes;
  const auto write_element = [&](int byte, int end) {
    if (row < rows && byte < end) {
      global<Element>(start + byte) = *shared_at<Element>(offset + swizzled<Pitch>(row, byte));
    }
  };
#pragma unroll
  for (int byte = 0; byte < kChunkBytes; byte += 4 * kOutBytes) {
    write_element(byte + lane() % 4 * kOutBytes, head);
    write_element(tail + byte + lane() % 4 * kOutBytes, bytes);
  }
}

class TileStore {
  /// In a transposed tile, so many columns make one box for each warp of a warpgroup.
  static constexpr int kBoxCols = kSlotRowBytes / kOutBytes;
  static constexpr int kBoxes = ceil_div(kCols, kBoxCols);
  /// Plain stores go by strips of 8 rows of up to 512 bytes, which fill two slots.
  static constexpr int kStripCols = kFewestSlots * kSlotBytes / 8 / kOutBytes;
  static constexpr int kStrips = kTransposed ? kBoxes : 2 * ceil_div(kCols, kStripCols);
  static constexpr int kPartsOfFragment = kBoxes > kStrips ? kBoxes : kStrips;

 public:
  static constexpr int kElementBytes = kOutBytes;
  static constexpr bool kMayWriteFp8 = is_fp8(kOut);
  /// Whether the kernel takes alpha and an activation.
  static constexpr bool kActivates = kEpilogue == Epilogue::full || kMayWriteFp8;
  /// Where the registers can hold a narrowed tile beside the next one's sums, it leaves in this
  /// many parts while the tensor cores work on the next.
  static constexpr int kLateParts =
      kTile.holds_last_tile(kOutBytes) ? kFragments * kPartsOfFragment : 0;

  FP8RT_DEVICE TileStore(const MatmulParams& params, Consumer consumer)
      : params_(params),
        consumer_(consumer),
        slots_(params.layout.slots + consumer.warp * params.layout.slots_per_warp * kSlotBytes),
        tensor_multiplier_(is_fp8(kOut) ? choose_tensor_multiplier(params.fp8) : 1) {}

  /// Whether this warp now has whole sums to finish.
  FP8RT_DEVICE bool reduce(Totals& totals) const {
    return kGrouped || !kTile.can_split(kOutBytes) || params_.split.value == 1 ||
           reduce_split_k(totals, params_, consumer_);
  }

  FP8RT_DEVICE void take(Totals& totals, Origin origin) {
    if constexpr (kTakesResidual) {
      if (params_.epilogue.residual.exists()) {
        TileResidual<kOut>(params_, consumer_, origin).add_to(totals);
      }
    }
    if constexpr (kActivates) activate_tile(totals, params_.epilogue);
    if constexpr (is_fp8(kOut)) scale_for_fp8(totals, origin);
    for_each_total([&](int fragment, int index) {
      const float* values = totals[fragment] + index;
      if (index % 2 == 0) pairs_[fragment][index / 2] = narrow(values[0], values[1]);
    });
    origin_ = origin;
    // A TMA store spills to the next 16 bytes, so a ragged edge takes plain stores.
    const int cols = kTransposed ? params_.lhs().rows : params_.rhs().rows;
    const int end = kTransposed ? origin.row + kRows : origin.col + kCols;
    const bool is_ragged = end > cols && cols % (kChunkBytes / kOutBytes) != 0;
    by_boxes_ = params_.out.aligned && !is_ragged;
    has_tile_ = true;
    if (!kGrouped && params_.layout.slots_overlap_stages != 0) sync_consumers();
    if constexpr (kLateParts == 0) store_all();
  }

  FP8RT_DEVICE bool holds_tile() const { return kLateParts > 0 && has_tile_; }

  template <int Part>
  FP8RT_DEVICE void store_late(Constant<Part>) {
    constexpr int kFragment = Part / kPartsOfFragment;
    constexpr int kNumber = Part % kPartsOfFragment;
    if constexpr (kNumber < kBoxes) {
      if (by_boxes_) store_one_box(kFragment, kNumber);
    }
    if constexpr (kNumber < kStrips) {
      if (!by_boxes_) store_strip<kNumber>(kFragment);
    }
  }

  FP8RT_DEVICE void finish() {
    if (holds_tile()) store_all();
    if constexpr (is_fp8(kOut)) record_amax(params_, amax_);
    // Shared memory must outlive the stores that read it.
    free_all_slots();
  }

 private:
  /// A staged box, and its first row and column in the output.
  struct TransposedBox {
    bool exists;
    u32 slot;
    int row;
    int col;
  };

  FP8RT_DEVICE Address address_of(int row, int col) const {
    return params_.out.address + origin_.group * params_.grouped.out_bytes +
           row * params_.out.row_bytes + i64{col} * kOutBytes;
  }

  FP8RT_DEVICE void scale_for_fp8(Totals& totals, Origin origin) {
    const Fp8Output& out = params_.fp8;
    float multiplier = tensor_multiplier_;
#pragma unroll
    for (int part = 0; part < kFragments * 2 * (kCols / kScaleBlock); ++part) {
      // One row's share of one block: every other pair of 64 totals.
      const int fragment = part / 2 % kFragments;
      const int block = part / 2 / kFragments;
      float* values = totals[fragment] + block * kScaleBlock / 2 + part % 2 * 2;
      const auto value = [&](int i) -> float& { return values[i / 2 * 4 + i % 2]; };
      if (out.scaling == OutScaling::blocks || out.scaling == OutScaling::delayed) {
        float amax = 0;
#pragma unroll
        for (int i = 0; i < 32; ++i) amax = fmaxf(amax, fabsf(nan_if_infinite(value(i))));
        const int row = origin.row + consumer_.row(fragment, part % 2 * 2);
        const bool is_inside = row < params_.lhs().rows;
        if (is_inside) amax_ = fmaxf(amax_, amax);
        if (out.scaling == OutScaling::blocks) {
          amax = fmaxf(amax, shuffle_xor(amax, 1));
          amax = fmaxf(amax, shuffle_xor(amax, 2));
          const int col = origin.col + block * kScaleBlock;
          const bool writes = lane() % 4 == 0 && is_inside && col < params_.rhs().rows;
          multiplier = choose_block_multiplier(out, amax, row, col, writes);
        }
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) value(i) = scaled_for_fp8(out, value(i), multiplier);
    }
  }

  FP8RT_DEVICE void store_all() {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (by_boxes_) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) store_one_box(fragment, box);
      } else {
        unrolled<kStrips>([&](auto strip) { store_strip<strip.value>(fragment); });
      }
    }
  }

  FP8RT_DEVICE void free_all_slots() const {
    wait_for_stores<0>();
    __syncwarp();
  }

  FP8RT_DEVICE u32 take_slot() {
    const u32 slots = params_.layout.slots_per_warp;
    if (slots == kMostSlots) {
      wait_for_stores<kMostSlots - 1>();
    } else {
      wait_for_stores<kFewestSlots - 1>();
    }
    __syncwarp();
    next_slot_ = (next_slot_ + 1) & (slots - 1);
    return slots_ + next_slot_ * kSlotBytes;
  }

  FP8RT_DEVICE void store_one_box(int fragment, int box) {
    if constexpr (kTransposed) {
      const TransposedBox own = stage_transposed_boxes(fragment, box);
      if (elect_one()) {
        if (own.exists) store_box({params_.out_map, own.col, own.row}, shared_base() + own.slot);
        // Even an empty group, so that the warp's count of busy slots stays true.
        commit_stores();
      }
    } else {
      store_upright_box(fragment, box);
    }
  }

  FP8RT_DEVICE void store_upright_box(int fragment, int box) {
    // Where boxes do not divide the tile, the last one overlaps its neighbour.
    const int col = min(box * kBoxCols, kCols - kBoxCols);
    const int row = origin_.row + consumer_.warp_row(fragment);
    if (kGrouped && row >= origin_.end_row) return;
    const u32 slot = take_slot();
    stage_rows<kBoxCols, kSlotRowBytes>(slot, pairs_[fragment] + col / 4);
    stage_rows<kBoxCols, kSlotRowBytes>(slot + kSlotBytes / 2, pairs_[fragment] + col / 4 + 1);
    fence_for_copy_engine();
    __syncwarp();
    const bool passes_group = kGrouped && row + kSlotRows > origin_.end_row;
    if (passes_group) store_last_rows(slot, row, origin_.col + col);
    const int matrix = params_.grouped.out_bytes != 0 ? origin_.group : 0;
    if (elect_one()) {
      if (!passes_group)
        store_box({params_.out_map, origin_.col + col, row, matrix}, shared_base() + slot);
      commit_stores();
    }
  }

  /// Of a staged box in which a group ends. TMA would write the next group's rows too.
  FP8RT_DEVICE void store_last_rows(u32 slot, int first_row, int first_col) const {
    constexpr int kLanesPerRow = kSlotRowBytes / kChunkBytes;
    const int byte = lane() % kLanesPerRow * kChunkBytes;
    const int col = first_col + byte / kOutBytes;
    const int rows = col < params_.rhs().rows ? origin_.end_row - first_row : 0;
#pragma unroll 1
    for (int row = lane() / kLanesPerRow; row < rows; row += kWarpSize / kLanesPerRow) {
      global<uint4>(address_of(first_row + row, col)) =
          *shared_at<uint4>(slot + swizzled<kSlotRowBytes>(row, byte));
    }
    __syncwarp();
  }

  /// TMA is slow on the short rows that one warp could fill. So each warp writes its 16 results
  /// into every row of the warpgroup's four slots, and then sends its own slot.
  FP8RT_DEVICE TransposedBox stage_transposed_boxes(int fragment, int number) {
    const int first_col = number * kBoxCols;
    const auto sync_warpgroup = [&] {
      named_barrier_sync<kWarpgroupThreads>(kFirstWarpgroup + consumer_.group());
    };
    const auto col_of = [&](int warp) {
      return min(first_col + warp * kSlotRows, kCols - kSlotRows);
    };
    const int boxes = min(4, ceil_div(kCols - first_col, kSlotRows));
    const int own = consumer_.warp % 4;
    const u32 slot = take_slot();
    sync_warpgroup();
    const u32 at = slot + swizzled<kSlotRowBytes>(lane() / 16 * 8 + lane() % 8,
                                                  (2 * own + lane() / 8 % 2) * kChunkBytes);
#pragma unroll
    for (int warp = 0; warp < boxes; ++warp) {
      const Narrowed* four = pairs_[fragment] + col_of(warp) / 4;
      store_transposed_matrices(
          shared_base() + at + (warp - own) * params_.layout.slots_per_warp * kSlotBytes,
          four[0].words[0], four[1].words[0], four[2].words[0], four[3].words[0]);
    }
    fence_for_copy_engine();
    sync_warpgroup();
    return {own < boxes, slot, origin_.col + col_of(own),
            origin_.row + consumer_.group_row(fragment)};
  }

  template <int Strip>
  FP8RT_DEVICE void store_strip(int fragment) {
    if (Strip == 0) free_all_slots();
    if constexpr (kTransposed) {
      const TransposedBox own = stage_transposed_boxes(fragment, Strip);
      const int cols = max(0, min(kMmaRows, params_.lhs().rows - own.col));
#pragma unroll 1
      for (int row = 0; row < kSlotRows && own.exists; row += 8) {
        write_unaligned<kSlotRowBytes>(own.slot + row * kSlotRowBytes,
                                       address_of(own.row + row, own.col), params_.out.row_bytes,
                                       params_.rhs().rows - own.row - row, cols * kOutBytes);
      }
    } else {
      store_upright_strip<Strip>(fragment);
    }
  }

  template <int Strip>
  FP8RT_DEVICE void store_upright_strip(int fragment) const {
    constexpr int kHalf = Strip % 2;
    constexpr int kFirst = Strip / 2 * kStripCols;
    constexpr int kWidth = kCols - kFirst < kStripCols ? kCols - kFirst : kStripCols;
    constexpr int kPitch = round_up(kWidth * kOutBytes, kSlotRowBytes);
    const int row = origin_.row + consumer_.warp_row(fragment) + 8 * kHalf;
    const int col = origin_.col + kFirst;
    const int cols = max(0, min(kWidth, params_.rhs().rows - col));
    // The row is never negative. It keeps ptxas from holding every strip's addresses all along.
    const u32 slots = slots_ + (row >> 31);
    stage_rows<kWidth, kPitch>(slots, pairs_[fragment] + kFirst / 4 + kHalf);
    __syncwarp();
    write_unaligned<kPitch>(slots, address_of(row, col), params_.out.row_bytes,
                            lhs_end(params_, origin_) - row, cols * kOutBytes);
    __syncwarp();
  }

  const MatmulParams& params_;
  Consumer consumer_;
  u32 slots_;
  float tensor_multiplier_;
  float amax_ = 0;  ///< Of this thread's results, for a delayed scaler.
  u32 next_slot_ = 0;
  Narrowed pairs_[kFragments][kCols / 4];
  Origin origin_;
  bool has_tile_ = false;
  bool by_boxes_ = false;  ///< Or else by strips.
};

}  // namespace fp8rt::sm90
