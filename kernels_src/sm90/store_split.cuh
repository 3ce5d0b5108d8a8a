// How the split schedule adds its partials and stores the tile. Each warp's partials are dealt out
// to the blocks. A block receives every part of its share, and adds them in the order of the ranks,
// so the bits never depend on timing.
#pragma once

#include "sm90/epilogue.cuh"

namespace fp8rt::sm90 {

constexpr int kPartials = kTile.partials();

/// Two neighbours in a row of the output.
struct Pair {
  int row;
  int col;
  int count;  ///< How many lie inside the output; may be negative or above two.
  Address first;
  float low;
  float high;
};

FP8RT_DEVICE void store_halves(const Output& out, Pair pair) {
  const u32 bits = out.dtype == DType::float16 ? pack_pair<DType::float16>(pair.low, pair.high)
                                               : pack_pair<DType::bfloat16>(pair.low, pair.high);
  const bool together = out.aligned && pair.count > 1;
  store_if<u32>(together, pair.first, bits);
  store_if<u16>(!together && pair.count > 0, pair.first, bits);
  store_if<u16>(!together && pair.count > 1, pair.first + out.col_bytes, bits >> 16);
}

FP8RT_DEVICE void store_reals(const Output& out, Pair pair) {
  if (out.accumulate) {
    if (pair.count > 0) pair.low += load_real(pair.first, out.dtype);
    if (pair.count > 1) pair.high += load_real(pair.first + out.col_bytes, out.dtype);
  }
  if (out.dtype != DType::float32) return store_halves(out, pair);
  store_if<u32>(pair.count > 0, pair.first, bits_of(pair.low));
  store_if<u32>(pair.count > 1, pair.first + out.col_bytes, bits_of(pair.high));
}

FP8RT_DEVICE void store_codes(const Output& out, Pair pair, float multiplier) {
  const float low = scaled_for_fp8(out, pair.low, multiplier);
  const float high = scaled_for_fp8(out, pair.high, multiplier);
  const u32 bits = out.dtype == DType::e4m3fn ? round_pair<DType::e4m3fn>(low, high)
                                              : round_pair<DType::e5m2>(low, high);
  if (pair.count > 0) global<u8>(pair.first) = bits;
  if (pair.count > 1) global<u8>(pair.first + out.col_bytes) = bits >> 8;
}

class SplitStore {
 public:
  static constexpr int kElementBytes = 4;
  static constexpr int kLateParts = 0;

  FP8RT_DEVICE SplitStore(const MatmulParams& params, Consumer consumer)
      : params_(params),
        consumer_(consumer),
        split_(params.split.value),
        first_owned_(cluster_rank() * params.partials_per_block),
        owned_(max(0, min(params.partials_per_block, kPartials - first_owned_))),
        fixed_multiplier_(choose_fixed_multiplier(params.out)) {
    if (threadIdx.x == 0) {
      barrier_expect(partials_full(), owned_ * kConsumerWarps * (split_ - 1) * kPartialBytes);
    }
  }

  /// It adds the partials once they are scaled, as it stores them.
  static FP8RT_DEVICE bool reduce(Totals& /*totals*/) { return true; }

  FP8RT_DEVICE void take(const Totals& totals, Origin origin) const {
    // Not before the sum: racecheck holds a thread here until the producers come too, and they may
    // be waiting for a stage.
    if (split_ > 1) cluster_wait();
    deal_out(totals);
    if (split_ > 1) barrier_wait(partials_full(), 0);
    const Output& out = params_.out;
    if (kTransposed && kRows == kScaleBlock && out.scaling != OutScaling::none) {
      for_each_sum<1>(origin, [&](const Pairs& pairs, int slot) { store_as_fp8(pairs, slot); });
    } else if (out.accumulate || out.dtype == DType::float32) {
      for_each_sum<1>(origin, [&](const Pairs& pairs, int) {
        for (const Pair& pair : pairs) store_reals(out, pair);
      });
    } else {
      for_each_sum<kSlotsAtOnce>(origin, [&](const Pairs& pairs, int) {
        for (const Pair& pair : pairs) store_halves(out, pair);
      });
    }
  }

  FP8RT_DEVICE void finish() const {}

 private:
  /// A thread's share of a partial.
  using Pairs = Pair[2];

  /// One slot's way from shared memory to memory is a long chain, so several go side by side.
  static constexpr int kSlotsAtOnce = kPartials >= 8 ? 4 : kPartials >= 4 ? 2 : 1;

  FP8RT_DEVICE SharedAddress partials_full() const {
    return Barriers(params_.layout).partials_full();
  }

  /// Where the parts of one of a warp's partials start.
  FP8RT_DEVICE u32 place_of(int slot, u32 warp) const {
    return params_.layout.slots + (slot * kConsumerWarps + warp) * split_ * kPartialBytes;
  }

  FP8RT_DEVICE void deal_out(const Totals& totals) const {
    const u32 rank = cluster_rank();
    u32 owner = 0;
    int slot = 0;
#pragma unroll
    for (int partial = 0; partial < kPartials; ++partial) {
      const float* values = totals[partial % kFragments] + partial / kFragments * 4;
      const float4 part{values[0], values[1], values[2], values[3]};
      const u32 to = place_of(slot, consumer_.warp) + rank * kPartialBytes + lane() * sizeof(part);
      if (owner == rank) {
        *shared_at<float4>(to) = part;
      } else {
        send_four(in_block(shared_base() + to, owner), part, in_block(partials_full(), owner));
      }
      if (++slot == params_.partials_per_block) {
        slot = 0;
        ++owner;
      }
    }
  }

  /// Calls body(pairs, slot) with the sum of each partial that this block owns. To fill up the last
  /// `Slots`, it also passes pairs that lie outside.
  template <int Slots, class Body>
  FP8RT_DEVICE void for_each_sum(Origin origin, Body body) const {
#pragma unroll 1
    for (int first = 0; first < owned_; first += Slots) {
      float4 sums[Slots];
      add_parts(sums, first);
#pragma unroll
      for (int i = 0; i < Slots; ++i) {
        Pairs pairs;
        arrange(pairs, sums[i], first + i, origin);
        if (i > 0 && first + i >= owned_) pairs[0].count = pairs[1].count = 0;
        body(pairs, first + i);
      }
    }
  }

  template <int Slots>
  FP8RT_DEVICE void add_parts(float4 (&sums)[Slots], int first_slot) const {
    constexpr int kPartsAtOnce = Slots == 1 ? 4 : 2;
    constexpr float4 kNothing{-0.0F, -0.0F, -0.0F, -0.0F};
    for (float4& sum : sums) sum = kNothing;
#pragma unroll 1
    for (int first = 0; first < split_; first += kPartsAtOnce) {
#pragma unroll
      for (int i = 0; i < Slots * kPartsAtOnce; ++i) {
        const int slot = min(first_slot + i % Slots, owned_ - 1);
        const int rank = first + i / Slots;
        const float4* parts = shared_at<float4>(place_of(slot, consumer_.warp)) + lane();
        float4 part = kNothing;
        if (rank < split_) part = parts[rank * kWarpSize];
        float4& sum = sums[i % Slots];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
    }
  }

  FP8RT_DEVICE Pair pair_at(int row, int col, float low, float high) const {
    const Output& out = params_.out;
    const int rows = kTransposed ? params_.rhs().rows : params_.lhs().rows;
    const int cols = kTransposed ? params_.lhs().rows : params_.rhs().rows;
    return {row,
            col,
            row < rows ? cols - col : 0,
            out.address + row * out.row_bytes + col * out.col_bytes,
            low,
            high};
  }

  FP8RT_DEVICE void arrange(Pairs& pairs, float4 sum, int slot, Origin origin) const {
    const int partial = first_owned_ + slot;
    const int row = origin.row + consumer_.row(partial % kFragments, 0);
    const int col = origin.col + Consumer::col(partial / kFragments * 4);
    if constexpr (kTransposed) {
      // Lanes of adjacent tile rows trade halves, so that each holds neighbours in the output.
      const bool odd = lane() / 4 % 2 == 1;
      const float first = shuffle_xor(odd ? sum.x : sum.z, 4);
      const float second = shuffle_xor(odd ? sum.y : sum.w, 4);
      const int even_row = odd ? row + 7 : row;
      pairs[0] = pair_at(col, even_row, odd ? first : sum.x, odd ? sum.z : first);
      pairs[1] = pair_at(col + 1, even_row, odd ? second : sum.y, odd ? sum.w : second);
    } else {
      pairs[0] = pair_at(row, col, sum.x, sum.y);
      pairs[1] = pair_at(row + 8, col, sum.z, sum.w);
    }
  }

  /// The partials of all warps in one slot make up a 1x128 block of each of 8 rows.
  FP8RT_DEVICE void store_as_fp8(const Pairs& pairs, int slot) const {
    float multipliers[2]{fixed_multiplier_, fixed_multiplier_};
    if (params_.out.scaling == OutScaling::blocks) {
      // The parts have been added, so the amaxes can take their place.
      const auto amax_of = [&](u32 warp, int i) -> float& {
        return shared_at<float>(place_of(slot, warp))[lane() % 4 * 2 + i];
      };
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float amax = fmaxf(finite_magnitude(pairs[i].low), finite_magnitude(pairs[i].high));
        for (int apart = 4; apart < kWarpSize; apart *= 2) {
          amax = fmaxf(amax, shuffle_xor(amax, apart));
        }
        if (lane() < 4) amax_of(consumer_.warp, i) = amax;
      }
      sync_consumers();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float amax = 0;
        for (int warp = 0; warp < kConsumerWarps; ++warp) amax = fmaxf(amax, amax_of(warp, i));
        const bool writes = threadIdx.x < 4 && pairs[i].count > 0;
        multipliers[i] =
            choose_block_multiplier(params_.out, amax, pairs[i].row, pairs[i].col, writes);
      }
    }
    store_codes(params_.out, pairs[0], multipliers[0]);
    store_codes(params_.out, pairs[1], multipliers[1]);
  }

  const MatmulParams& params_;
  Consumer consumer_;
  int split_;
  int first_owned_;
  int owned_;
  float fixed_multiplier_;
};

}  // namespace fp8rt::sm90
