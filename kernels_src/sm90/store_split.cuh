// How the split schedule adds its partials and stores the tile. Each warp's partials are dealt out
// to the blocks. A block receives every part of its share, and adds them in the order of the ranks,
// so the bits never depend on timing.
#pragma once

#include "sm90/epilogue.cuh"
#include "sm90/fp8_output.cuh"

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
  if (out.dtype != DType::float32) return store_halves(out, pair);
  store_if<u32>(pair.count > 0, pair.first, bits_of(pair.low));
  store_if<u32>(pair.count > 1, pair.first + out.col_bytes, bits_of(pair.high));
}

FP8RT_DEVICE void store_codes(const MatmulParams& params, Pair pair, float multiplier) {
  const Output& out = params.out;
  const float low = scaled_for_fp8(params.fp8, pair.low, multiplier);
  const float high = scaled_for_fp8(params.fp8, pair.high, multiplier);
  const u32 bits = out.dtype == DType::e4m3fn ? round_pair<DType::e4m3fn>(low, high)
                                              : round_pair<DType::e5m2>(low, high);
  if (pair.count > 0) global<u8>(pair.first) = bits;
  if (pair.count > 1) global<u8>(pair.first + out.col_bytes) = bits >> 8;
}

class SplitStore {
 public:
  static constexpr int kElementBytes = 4;
  static constexpr int kLateParts = 0;
  static constexpr bool kMayWriteFp8 = kTransposed && kRows == kScaleBlock;
  static constexpr bool kActivates = true;

  FP8RT_DEVICE SplitStore(const MatmulParams& params, Consumer consumer)
      : params_(params),
        consumer_(consumer),
        split_(params.split.value),
        first_owned_(cluster_rank() * params.partials_per_block),
        owned_(max(0, min(params.partials_per_block, kPartials - first_owned_))),
        tensor_multiplier_(kMayWriteFp8 ? choose_tensor_multiplier(params.fp8) : 1) {
    if (threadIdx.x == 0) {
      barrier_expect(partials_full(), owned_ * kConsumerWarps * (split_ - 1) * kPartialBytes);
    }
  }

  /// It adds the partials once they are scaled, as it stores them.
  static FP8RT_DEVICE bool reduce(Totals& /*totals*/) { return true; }

  FP8RT_DEVICE void take(const Totals& totals, Origin origin) {
    // Not before the sum: racecheck holds a thread here until the producers come too, and they may
    // be waiting for a stage.
    if (split_ > 1) cluster_wait();
    deal_out(totals);
    if (split_ > 1) barrier_wait(partials_full(), 0);
    const Output& out = params_.out;
    const EpilogueParams& epilogue = params_.epilogue;
    const bool writes_fp8 = kMayWriteFp8 && params_.fp8.scaling != OutScaling::none;
    if (writes_fp8 || out.dtype == DType::float32 || epilogue.residual.exists() ||
        epilogue.activates) {
      for_each_sum<1>(origin, [&](Pairs& pairs, int slot) {
        add_residual_and_activate(pairs);
        if (writes_fp8) return store_as_fp8(pairs, slot);
        for (const Pair& pair : pairs) store_reals(out, pair);
      });
    } else {
      for_each_sum<kSlotsAtOnce>(origin, [&](const Pairs& pairs, int) {
        for (const Pair& pair : pairs) store_halves(out, pair);
      });
    }
  }

  FP8RT_DEVICE void finish() const {
    if constexpr (kMayWriteFp8) record_amax(params_, amax_);
  }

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

  FP8RT_DEVICE void add_residual_and_activate(Pairs& pairs) const {
    const EpilogueParams& epilogue = params_.epilogue;
    float values[4]{pairs[0].low, pairs[0].high, pairs[1].low, pairs[1].high};
    if (epilogue.residual.exists()) {
      // No load waits for another.
      u32 bits[4]{};
      const DType dtype = params_.out.dtype;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair& pair = pairs[i / 2];
        const Address from = epilogue.residual.at(pair.row, pair.col + i % 2);
        if (pair.count > i % 2 && dtype == DType::float32) bits[i] = global<u32>(from);
        if (pair.count > i % 2 && dtype != DType::float32) bits[i] = global<u16>(from);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float added = dtype == DType::float16
                                ? widen<DType::float16>(bits[i])
                                : float_of(bits[i] << (dtype == DType::float32 ? 0 : 16));
        values[i] = fmaf(added, epilogue.residual.beta, values[i]);
      }
    }
    apply_activation(values, epilogue);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pairs[i].low = values[2 * i];
      pairs[i].high = values[2 * i + 1];
    }
  }

  /// The partials of all warps in one slot make up a 1x128 block of each of 8 rows.
  FP8RT_DEVICE void store_as_fp8(const Pairs& pairs, int slot) {
    float multipliers[2]{tensor_multiplier_, tensor_multiplier_};
    for (const Pair& pair : pairs) {
      if (pair.count > 0) amax_ = fmaxf(amax_, finite_magnitude(pair.low));
      if (pair.count > 1) amax_ = fmaxf(amax_, finite_magnitude(pair.high));
    }
    if (params_.fp8.scaling == OutScaling::blocks) {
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
            choose_block_multiplier(params_.fp8, amax, pairs[i].row, pairs[i].col, writes);
      }
    }
    store_codes(params_, pairs[0], multipliers[0]);
    store_codes(params_, pairs[1], multipliers[1]);
  }

  const MatmulParams& params_;
  Consumer consumer_;
  int split_;
  int first_owned_;
  int owned_;
  float tensor_multiplier_;
  float amax_ = 0;  ///< Of this thread's results, for a delayed scaler.
};

}  // namespace fp8rt::sm90
