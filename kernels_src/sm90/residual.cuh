// Adds a residual to a wide tile. The registers that held sums are free by then, so a thread has
// most or all of its loads in flight at once. A producer has already brought them to L2.
#pragma once

#include "common/epilogue.cuh"
#include "sm90/scheduler.cuh"

namespace fp8rt::sm90 {

template <DType Type>
class TileResidual {
  static constexpr bool kIsWide = size_of(Type) == 4;
  /// What a lane loads at once. The four lanes of a row load a run of neighbouring vectors.
  static constexpr int kWords = kIsWide ? 2 : 4;
  static constexpr int kVectorCols = kWords * 4 / size_of(Type);
  static constexpr int kRunCols = 4 * kVectorCols;
  static constexpr int kRunsAcross = ceil_div(kCols, kRunCols);
  static constexpr int kRuns = 2 * kFragments * kRunsAcross;
  static constexpr int kBatches = ceil_div(kRuns * kWords, kTile.residual_registers());
  static constexpr int kBatchRuns = ceil_div(kRuns, kBatches);

  struct alignas(4 * kWords) Vector {
    u32 words[kWords];
  };
  using Batch = Vector[kBatchRuns];

  /// One of a thread's rows, and the tile's column at which the run starts.
  struct Run {
    int fragment;
    int half;
    int col;
  };

 public:
  FP8RT_DEVICE TileResidual(const MatmulParams& params, Consumer consumer, Origin origin)
      : residual_(params.epilogue.residual) {
    const int row = origin.row + consumer.row(0, 0);
    const int cols = min(params.rhs().rows - origin.col, kCols);
    first_ = residual_.at(row, origin.col + lane() % 4 * kVectorCols) +
             origin.group * params.grouped.out_bytes;
    rows_left_ = lhs_end(params, origin) - row;
    cols_left_ = cols - lane() % 4 * kVectorCols;
    has_whole_vectors_ = residual_.aligned && cols % kVectorCols == 0;
  }

  FP8RT_DEVICE void add_to(Totals& totals) const {
    unrolled<kBatches>([&](auto number) {
      Batch batch{};
      if (has_whole_vectors_) {
        load_vectors<number.value>(batch);
      } else {
        load_elements<number.value>(batch);
      }
      for_each_run<number.value>([&](int slot, Run run) { add(totals, batch[slot], run); });
    });
  }

 private:
  template <int Number, class Body>
  static FP8RT_DEVICE void for_each_run(Body body) {
#pragma unroll
    for (int slot = 0; slot < kBatchRuns; ++slot) {
      const int index = Number * kBatchRuns + slot;
      const int row = index / kRunsAcross;
      if (index < kRuns) body(slot, Run{row / 2, row % 2, index % kRunsAcross * kRunCols});
    }
  }

  static FP8RT_DEVICE int rows_down(Run run) { return run.fragment * kMmaRows + run.half * 8; }

  FP8RT_DEVICE bool has(Run run, int element) const {
    return rows_down(run) < rows_left_ && run.col < cols_left_ - element;
  }

  FP8RT_DEVICE Address row_of(Run run) const {
    return first_ + rows_down(run) * residual_.row_bytes;
  }

  template <int Number>
  FP8RT_DEVICE void load_vectors(Batch& batch) const {
    for_each_run<Number>([&](int slot, Run run) {
      if (has(run, 0)) batch[slot] = global<Vector>(row_of(run) + run.col * size_of(Type));
    });
  }

  /// For any strides. Each round shifts one more element into every vector.
  template <int Number>
  FP8RT_DEVICE void load_elements(Batch& batch) const {
#pragma unroll 1
    for (int element = 0; element < kVectorCols; ++element) {
      for_each_run<Number>([&](int slot, Run run) {
        const Address from = row_of(run) + (run.col + element) * residual_.col_bytes;
        u32 bits = 0;
        if (has(run, element)) bits = kIsWide ? global<u32>(from) : global<u16>(from);
        u32* words = batch[slot].words;
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          const u32 next = i + 1 < kWords ? words[i + 1] : bits;
          words[i] = kIsWide ? next : funnel_shift(words[i], next, 16);
        }
      });
    }
  }

  /// Lane i's word j becomes lane j's word i, among a row's four lanes.
  static FP8RT_DEVICE void transpose(u32 (&words)[4]) {
#pragma unroll
    for (int apart = 1; apart <= 2; apart *= 2) {
      const bool is_upper = (lane() & apart) != 0;
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        u32& low = words[pair * 2 / apart];
        u32& high = words[pair * 2 / apart + apart];
        const u32 received = __shfl_xor_sync(~0U, is_upper ? low : high, apart);
        low = is_upper ? received : low;
        high = is_upper ? high : received;
      }
    }
  }

  FP8RT_DEVICE void add(Totals& totals, Vector vector, Run run) const {
    if constexpr (!kIsWide) transpose(vector.words);
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) {
      const int col = run.col + i / 2 * 8;
      if (col >= kCols) continue;
      const u32 bits = kIsWide ? vector.words[i % kWords] : vector.words[i / 2] >> i % 2 * 16;
      float& total = totals[run.fragment][col / 2 + 2 * run.half + i % 2];
      total = fmaf(widen<Type>(bits), residual_.beta, total);
    }
  }

  const Residual& residual_;
  Address first_;
  int rows_left_;
  int cols_left_;
  bool has_whole_vectors_;
};

}  // namespace fp8rt::sm90
