// The two ways in which `cast_fragments` scales: each gathers amaxes from fragments, and then turns
// fragments into the codes and scales of both outputs.
#pragma once

#include "portable/fragment.cuh"
#include "portable/scaling.cuh"
#include "portable/scheduler.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

/// One scale, so both outputs have the same codes.
template <DType Input, DType Format>
class PerTensor {
 public:
  using Source = Fragment<size_of(Input)>;

  FP8RT_DEVICE PerTensor(const FragmentJob& job, const DelayedState& state, const Peers& peers)
      : job_(job), scale_(job.scaler, state, peers) {}

  FP8RT_DEVICE void set_up(const TileScheduler& /*scheduler*/) const {}
  FP8RT_DEVICE void wait_for_setup(const TileScheduler& /*scheduler*/) const {}

  FP8RT_DEVICE void observe(const Source& values, const Place& /*place*/) {
    amax_ = fmaxf(amax_, amax_of<Input, kVectorLength>(values));
  }

  FP8RT_DEVICE bool settle(TileScheduler& scheduler) {
    if (!scheduler.reduce(amax_)) return false;
    scale_.settle(amax_);
    return true;
  }

  /// Returns false if the scale depends on what other blocks have yet to read.
  FP8RT_DEVICE bool settle_alone() {
    if (job_.schedule.scope != Scope::none && scale_.needs_amax()) return false;
    scale_.settle();
    return true;
  }

  FP8RT_DEVICE void load_amaxes(const Place& /*place*/) const {}

  /// Calls `store(codes, output)` for each output.
  template <class Store>
  FP8RT_DEVICE void encode(Source& values, const Place& place, Store store) const {
    if (job_.scaler.overflow_to_nan) overflows_to_nan<Input, Format>(values, scale_.multiplier());
    Fragment<1> codes;
    encode_vectors<Input, Format>(values, scale_.multiplier(), codes);
    if (job_.codes[0].rows != 0) store(codes, 0);
    if (job_.codes[1].rows != 0) store(codes, 1);
    if (place.row != 0 || place.col != 0) return;
    scale_.write(job_.scales[0]);
    scale_.write(job_.scales[1]);
  }

  FP8RT_DEVICE void finish() const {
    if (scale_.records()) scale_.record(amax_);
  }

 private:
  const FragmentJob& job_;
  TensorScale scale_;
  float amax_ = 0;
};

/// A scale for each row of each output, so x's columns have them too. Their amaxes are raised in a
/// table in global memory.
///
/// 32 consecutive threads hold fragments that lie 8 across and 4 down. Each of them looks after one
/// of those 32 rows and two of those 64 columns.
template <DType Input, DType Format>
class PerRow {
 public:
  using Source = Fragment<size_of(Input)>;

  FP8RT_DEVICE PerRow(const FragmentJob& job, const DelayedState& /*state*/, const Peers& /*peers*/)
      : job_(job) {}

  FP8RT_DEVICE void set_up(const TileScheduler& scheduler) const {
    if (scheduler.ticket() != 0) return;
    // Scratch comes in whole vectors.
    const i64 bytes = (job_.x.rows + job_.x.cols) * sizeof(float);
    for (i64 at = threadIdx.x * kAccessBytes; at < bytes; at += blockDim.x * kAccessBytes) {
      global<Bytes16>(job_.amaxes + at) = {};
    }
    scheduler.publish_setup();
  }

  FP8RT_DEVICE void wait_for_setup(const TileScheduler& scheduler) const {
    scheduler.wait_for_setup();
  }

  FP8RT_DEVICE void observe(const Source& values, const Place& place) const {
    if (job_.codes[0].rows != 0) {
      const auto half = [&](int i) {
        return scatter_max(amax_of<Input>(&values[i]), amax_of<Input>(&values[i + 4]), 4);
      };
      raise_amax(
          0, own_row(place),
          scatter_max(scatter_max(half(0), half(2), 2), scatter_max(half(1), half(3), 2), 1));
    }
    const Values<Input> columns = amax_down<Input>(values);
    const auto half = [&](int i) {
      return scatter_max(value_of<Input>(columns, i), value_of<Input>(columns, i + 4), 16);
    };
    raise_columns(place, scatter_max(half(0), half(2), 8), scatter_max(half(1), half(3), 8));
  }

  FP8RT_DEVICE bool settle(TileScheduler& scheduler) const {
    float unused = 0;
    return scheduler.reduce(unused, /*publish=*/true);
  }

  FP8RT_DEVICE bool settle_alone() const { return false; }

  /// Comes before the loads of the fragment to encode, so that they share a round trip.
  FP8RT_DEVICE void load_amaxes(const Place& place) {
    amaxes_[0] = amax(0, own_row(place));
    amaxes_[1] = amax(1, own_column(place));
    amaxes_[2] = amax(1, own_column(place) + 1);
  }

  template <class Store>
  FP8RT_DEVICE void encode(const Source& values, const Place& place, Store store) const {
    const i64 row = own_row(place);
    const i64 col = own_column(place);
    Fragment<1> codes;
    if (job_.codes[0].rows != 0) {
      const float own = multiplier(0, row, amaxes_[0], place.col < 64);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        const float of_row = shuffle_xor(own, across() ^ i);
        codes[i] =
            round_vector<Format>([&](int at) { return value_of<Input>(values[i], at) * of_row; });
      }
      store(codes, 0);
    }
    const float own[] = {multiplier(1, col, amaxes_[1], place.row < 32),
                         multiplier(1, col + 1, amaxes_[2], place.row < 32)};
    float of_column[kVectorLength];
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i)
      of_column[i] = shuffle_xor(own[i % 2], (down() ^ i / 2) * 8);
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      codes[i] = round_vector<Format>(
          [&](int at) { return value_of<Input>(values[i], at) * of_column[at]; });
    }
    store(codes, 1);
  }

  FP8RT_DEVICE void finish() const {}

 private:
  static FP8RT_DEVICE int across() { return threadIdx.x % 8; }
  static FP8RT_DEVICE int down() { return threadIdx.x / 8 % 4; }
  static FP8RT_DEVICE i64 own_row(const Place& place) { return place.row + across(); }
  static FP8RT_DEVICE i64 own_column(const Place& place) { return place.col + 2 * down(); }

  // These take an output and one of its rows.

  FP8RT_DEVICE Address entry(int output, i64 row) const {
    return job_.amaxes + (output * job_.x.rows + row) * sizeof(float);
  }

  FP8RT_DEVICE void raise_amax(int output, i64 row, float amax) const {
    if (row < job_.codes[output].rows) atomic_max(entry(output, row), amax);
  }

  /// Takes the amaxes of the thread's two columns. The atomics of a whole grid meet in a few cache
  /// lines, so the threads of a strip first agree in shared memory.
  FP8RT_DEVICE void raise_columns(const Place& place, float first, float second) const {
    constexpr u32 kColumns = 64;
    __shared__ float partials[kColumnPartials];
    sync_block();  // An earlier call may still be reading.
    float* own = partials + threadIdx.x / 32 * kColumns + across() * kVectorLength + 2 * down();
    own[0] = first;
    own[1] = second;
    sync_block();
    const u32 team = min(u32{blockDim.x}, 8U << job_.strips.log2_height);
    const u32 lane = threadIdx.x & (team - 1);
    const float* of_team = partials + 2 * (threadIdx.x - lane);
#pragma unroll 1
    for (u32 col = lane; col < kColumns; col += team) {
      float largest = 0;
      // A strip has up to 128 threads. A smaller team reads some partials again.
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        largest = fmaxf(largest, of_team[(i * kColumns + col) & (2 * team - 1)]);
      raise_amax(1, (place.col & -i64{kColumns}) + col, largest);
    }
  }

  FP8RT_DEVICE float amax(int output, i64 row) const {
    return row < job_.codes[output].rows ? global<float>(entry(output, row)) : 0;
  }

  FP8RT_DEVICE float multiplier(int output, i64 row, float amax, bool writes_scale) const {
    const float result = multiplier_for(amax, job_.scaler.ceiling, job_.scaler.power_of_two);
    if (writes_scale && row < job_.codes[output].rows)
      store_scale(job_.scales[output], row, 0, 1 / result);
    return result;
  }

  const FragmentJob& job_;
  float amaxes_[3];  ///< Of the thread's row and its two columns.
};

}  // namespace fp8rt::portable
