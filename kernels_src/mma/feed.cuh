// Fills a team's stages with its steps along K.
//
// A round is one step of each team. The last round comes first, so that only the constructor has to
// mind where K ends, and the loop over the others has no branch.
#pragma once

#include "mma/stage.cuh"
#include "mma/vendor.cuh"

namespace fp8rt::mma {

constexpr int kRoundDepth = kSplit * kDepth;
/// Of codes, in one row of a step.
constexpr int kRowChunks = kDepth / kChunkBytes;

FP8RT_DEVICE Address scale_address(const Operand& operand, u32 row, u32 k) {
  return operand.scales + (row >> operand.scale_row_shift) * operand.scale_row_bytes +
         k / 128 * operand.scale_k_bytes;
}

/// Where this thread's chunks start, in a step and in a round.
FP8RT_DEVICE u32 depth_in_step() { return threadIdx.x % kRowChunks * kChunkBytes; }
FP8RT_DEVICE u32 depth_in_round() { return team() * kDepth + depth_in_step(); }

/// Copies `Rows` rows of one operand, in passes of a chunk for each thread. It does not read rows
/// past the operand's end: whatever takes their place reaches only results that are not stored.
template <int Rows, DType Format>
class PanelFeeder {
  static constexpr u32 kElementBytes = size_of(Format);
  static constexpr int kRowsPerPass = kTeamThreads / kRowChunks;
  static constexpr int kScalePasses =
      kScalesAlongK && !kIsMx && is_fp8(Format) ? ceil_div(Rows, kTeamThreads) : 0;
  static constexpr int kExponentRowsPerPass = kTeamThreads / kStepBlocks;
  static constexpr int kExponentPasses =
      kIsMx && is_fp8(Format) ? ceil_div(Rows, kExponentRowsPerPass) : 0;

 public:
  static constexpr int kPasses = ceil_div(Rows, kRowsPerPass);

  FP8RT_DEVICE PanelFeeder(const Operand& operand, u32 first_row)
      : operand_(operand),
        first_row_(first_row),
        rows_(min(operand.rows - static_cast<int>(first_row), Rows)),
        chunks_(operand.codes + (first_row + chunk_row()) * operand.pitch +
                depth_in_round() * kElementBytes) {}

  /// Zeros follow the first `count` elements of each of this thread's chunks.
  FP8RT_DEVICE void start_last_round(const Panel& panel, u32 round, int count) {
    unrolled<kPasses>([&](int pass) {
      codes_[pass].start_part(place(panel, pass), source(pass, round), count, has_row(pass));
    });
  }

  /// Only rounds that start before `end` are read.
  FP8RT_DEVICE void fill_codes(const Panel& panel, int pass, u32 round, u32 end) {
    if (Rows >= kRowsPerPass || chunk_row() < Rows) codes_[pass].finish(place(panel, pass));
    codes_[pass].start(place(panel, pass), source(pass, round), has_row(pass) && round < end);
  }

  FP8RT_DEVICE void start_scales(const Panel& panel, u32 k) {
    unrolled<kScalePasses>([&](int pass) {
      const int row = scale_row(pass);
      scales_[pass].start(panel.scales + row, scale_address(operand_, first_row_ + row, k),
                          row < rows_);
    });
  }

  FP8RT_DEVICE void fill_scales(const Panel& panel, u32 k) {
    unrolled<kScalePasses>([&](int pass) {
      if (scale_row(pass) < Rows) scales_[pass].finish(panel.scales + scale_row(pass));
    });
    start_scales(panel, k);
  }

  /// MXFP8's scales come a byte at a time, since they may have any strides. No copy in the
  /// background is so narrow, so they always wait in registers. Their padding is not read.
  FP8RT_DEVICE void start_exponents(u32 step, u32 last_k) {
    const u32 k = step + exponent_block() * kMxLength;
    Address from = operand_.scales + (first_row_ + exponent_row(0)) * operand_.scale_row_bytes +
                   k / kMxLength * operand_.scale_k_bytes;
    unrolled<kExponentPasses>([&](int pass) {
      exponents_[pass] = exponent_row(pass) < rows_ && k <= last_k ? global<u8>(from) : kE8m0One;
      from += kExponentRowsPerPass * operand_.scale_row_bytes;
    });
  }

  FP8RT_DEVICE void finish_exponents(const Panel& panel) const {
    unrolled<kExponentPasses>([&](int pass) {
      if (Rows < kExponentRowsPerPass && exponent_row(pass) >= Rows) return;
      panel.exponent(exponent_row(pass), exponent_block()) = exponents_[pass];
    });
  }

 private:
  static FP8RT_DEVICE int chunk_row() { return thread_in_team() / kRowChunks; }
  static FP8RT_DEVICE int scale_row(int pass) { return pass * kTeamThreads + thread_in_team(); }
  static FP8RT_DEVICE int exponent_row(int pass) {
    return pass * kExponentRowsPerPass + thread_in_team() / kStepBlocks;
  }
  static FP8RT_DEVICE u32 exponent_block() { return threadIdx.x % kStepBlocks; }

  FP8RT_DEVICE bool has_row(int pass) const { return pass * kRowsPerPass < rows_ - chunk_row(); }

  FP8RT_DEVICE Address source(int pass, u32 round) const {
    Address address = chunks_ + round * kElementBytes;
    for (int before = 0; before < pass; ++before) address += kRowsPerPass * operand_.pitch;
    return address;
  }

  /// Rows that are a multiple of 16 apart have one swizzle, and so are a constant apart.
  static FP8RT_DEVICE Place place(const Panel& panel, int pass) {
    const int within = pass * kRowsPerPass % 16;
    const int offset = (pass * kRowsPerPass - within) * kRowBytes;
    Place place;
    unrolled<kValueBytes>([&](int part) {
      const u32 byte = depth_in_step() * kValueBytes + part * kChunkBytes;
      place.chunks[part] = reinterpret_cast<Chunk*>(panel.at(within + chunk_row(), byte) + offset);
    });
    return place;
  }

  const Operand& operand_;
  u32 first_row_;
  int rows_;
  Address chunks_;  ///< This thread's first, in the first round.
  CodeTransfer<Format> codes_[kPasses];
  ScaleTransfer scales_[ceil_div(Rows, kTeamThreads)];
  u32 exponents_[ceil_div(Rows, kExponentRowsPerPass)];
};

class Feeder {
 public:
  /// Starts a step on its way: to `first`, or with kTransfersInRegisters to the next stage filled.
  FP8RT_DEVICE Feeder(const MatmulParams& params, Corner corner, const Stage& first)
      : lhs_(params.lhs, corner.row), rhs_(params.rhs, corner.col), last_k_(params.k - 1) {
    const int left = static_cast<int>(params.k - last_round() - depth_in_round());
    const int bytes = min(max(left, 0), kChunkBytes);
    lhs_.start_last_round(first.lhs, last_round(), bytes);
    rhs_.start_last_round(first.rhs, last_round(), bytes);
    lhs_.start_scales(first.lhs, scale_k(last_round()));
    rhs_.start_scales(first.rhs, scale_k(last_round()));
    commit_transfers();
    start_exponents(last_round());
    if constexpr (!kTransfersInRegisters) fill_exponents(first, 0);
  }

  /// Sends the next step to the stage, when called for each of `Pieces` in turn. If the step waited
  /// in registers, the one after it takes its place.
  template <int Pieces = 1>
  FP8RT_DEVICE void fill(const Stage& stage, int piece = 0) {
    constexpr int kLhsPasses = decltype(lhs_)::kPasses;
    constexpr int kPasses = kLhsPasses + decltype(rhs_)::kPasses;
    unrolled<kPasses>([&](int pass) {
      if (pass * Pieces / kPasses != piece) return;
      if (pass < kLhsPasses) {
        lhs_.fill_codes(stage.lhs, pass, round_, last_round());
      } else {
        rhs_.fill_codes(stage.rhs, pass - kLhsPasses, round_, last_round());
      }
    });
    if (piece < Pieces - 1) return;
    lhs_.fill_scales(stage.lhs, scale_k(round_));
    rhs_.fill_scales(stage.rhs, scale_k(round_));
    commit_transfers();
    fill_exponents(stage, kTransfersInRegisters ? round_ : round_ + kRoundDepth);
    round_ += kRoundDepth;
  }

 private:
  FP8RT_DEVICE void start_exponents(u32 round) {
    lhs_.start_exponents(round + team() * kDepth, last_k_);
    rhs_.start_exponents(round + team() * kDepth, last_k_);
  }

  /// Those that wait go to the stage, and those of the `next` round take their place.
  FP8RT_DEVICE void fill_exponents(const Stage& stage, u32 next) {
    lhs_.finish_exponents(stage.lhs);
    rhs_.finish_exponents(stage.rhs);
    start_exponents(next);
  }

  FP8RT_DEVICE u32 last_round() const { return last_k_ / kRoundDepth * kRoundDepth; }
  FP8RT_DEVICE u32 scale_k(u32 round) const { return min(round + team() * kDepth, last_k_); }

  PanelFeeder<kRows, kLhs> lhs_;
  PanelFeeder<kCols, kRhs> rhs_;
  u32 last_k_;
  u32 round_ = 0;  ///< Where the next one starts.
};

}  // namespace fp8rt::mma
