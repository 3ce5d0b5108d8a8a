// The compile-time shape of Hopper's matmul, and what follows from it. The host and the kernel both
// read it from here.
//
// The kernel computes out[i, j] = sum over k of lhs[i, k] * rhs[j, k]. `rows` count i and `cols`
// count j, whichever of the caller's operands is the lhs.
#pragma once

#include "common/types.h"

namespace fp8rt::sm90 {

enum class Schedule : i32 {
  /// Persistent blocks, all of whose consumers share each tile. With split-K, a cluster takes one.
  cooperative,
  /// The same, but two consumers take whole tiles in turn, so one stores while the other
  /// multiplies.
  pingpong,
  /// For narrow tiles and any output. A cluster takes one tile, and its blocks share out both K
  /// and the adding of their partials.
  split,
};

enum class Sums : i32 {
  /// In the tensor cores' short accumulator for all of K.
  fast,
  /// Moved to float32 after every step along K.
  promoted,
  /// Promoted, and scaled on the way: by row of the lhs, and by 128 rows of the rhs.
  blocks,
  /// Promoted, and scaled on the way by row of both.
  rows,
};

/// What follows the sums. A branch there would make the compiler keep two sets of totals.
enum class Epilogue : i32 {
  /// At most one scale for the whole output.
  plain,
  /// Scales by row and by column, and a bias.
  scale_bias,
  /// Those, alpha, a residual and an activation.
  full,
};

constexpr int kWarpgroupThreads = 128;
constexpr int kMmaRows = 64;
constexpr int kMmaK = 32;
constexpr int kScaleBlock = 128;
constexpr int kMostSplit = 8;
constexpr int kMostStages = 24;
constexpr int kLongestBox = 256;
constexpr int kScalesPerChunk = 4;

/// Each of two blocks loads this many rows of a tile that they share. The swizzle needs multiples
/// of 8 rows, so the two boxes may overlap by 8.
constexpr int kSwizzleRows = 8;
constexpr int half_box_rows(int tile_rows) { return round_up(tile_rows / 2, kSwizzleRows); }

/// A warp's results leave through slots of shared memory, each one TMA box.
constexpr int kSlotRows = 16;
constexpr int kSlotRowBytes = 128;
constexpr int kSlotBytes = kSlotRows * kSlotRowBytes;
constexpr int kFewestSlots = 2;
constexpr int kMostSlots = 4;

/// A partial is the float32 sums of 16 rows by 8 columns, over one part of K.
constexpr int kPartialBytes = 16 * 8 * 4;

struct Tile {
  static constexpr int kMostRegisters = 232;

  i32 rows;
  i32 cols;
  i32 k;
  Schedule schedule;
  Sums sums;
  bool transposed;  ///< Its rows are the output's columns.
  bool grouped = false;

  constexpr bool scales_along_k() const { return sums >= Sums::blocks; }

  /// Warpgroups that share one tile, and how many instructions high each one's part is.
  constexpr int team() const {
    if (schedule == Schedule::pingpong) return 1;
    return rows == 4 * kMmaRows ? 2 : rows / kMmaRows;
  }
  constexpr int fragments() const { return rows / kMmaRows / team(); }
  constexpr int teams() const { return schedule == Schedule::pingpong ? 2 : 1; }
  constexpr int consumers() const { return team() * teams(); }
  constexpr int threads() const { return (consumers() + 1) * kWarpgroupThreads; }

  /// The columns promoted at a time: all where the registers allow, or else half.
  constexpr int piece_cols() const {
    if (sums == Sums::fast) return cols;
    const int both = (fragments() + 1) * cols / 2;
    return both + kOtherRegisters <= consumer_registers(1) ? cols : cols / 2;
  }

  /// Whether there are two sets of sums, so that one is promoted while the other is multiplied.
  constexpr bool double_buffers() const {
    // With block scales it gains nothing once a second consumer fills the gaps.
    const bool gains = sums == Sums::promoted ? team() <= 2 : sums == Sums::blocks && team() == 1;
    return gains && schedule == Schedule::cooperative && fragments() == 1 && cols <= 128;
  }

  constexpr int registers_needed() const {
    const int totals = fragments() * cols / 2;
    if (sums == Sums::fast) return totals + kOtherRegisters;
    return totals + (double_buffers() ? 2 : 1) * piece_cols() / 2 + kOtherRegisters;
  }

  /// With 32, each of three consumers can promote 128 columns at once.
  constexpr int producer_registers() const { return grouped && consumers() == 3 ? 32 : 40; }
  /// What each thread starts with, and what a consumer has once the producer gives up its share.
  constexpr int entry_registers(int blocks) const { return 65536 / (blocks * threads()) / 8 * 8; }
  constexpr int consumer_registers(int blocks) const {
    const int pool = entry_registers(blocks) * (consumers() + 1) - producer_registers();
    const int share = pool / consumers() / 8 * 8;
    return share < kMostRegisters ? share : kMostRegisters;
  }
  /// The assembler wants each instruction's registers to fit in what a thread starts with.
  constexpr bool assembles(int blocks) const {
    return piece_cols() / 2 + kOtherRegisters <= entry_registers(blocks);
  }
  /// A second block on the multiprocessor lets the next kernel start while this one runs.
  constexpr int resident_blocks() const {
    return !grouped && assembles(2) && registers_needed() + 8 <= consumer_registers(2) ? 2 : 1;
  }
  /// Whether a finished tile can wait in registers, narrowed, while the next one is summed.
  constexpr bool holds_last_tile(int out_bytes) const {
    return sums == Sums::fast && schedule == Schedule::cooperative && out_bytes <= 2 &&
           registers_with_last_tile() <= consumer_registers(resident_blocks());
  }
  constexpr bool moves_registers(int out_bytes) const {
    const int entry = entry_registers(resident_blocks());
    return (grouped && consumers() > 1) || registers_needed() + kOtherRegisters > entry ||
           (holds_last_tile(out_bytes) && registers_with_last_tile() > entry);
  }

  /// Those that can hold a residual beside the totals.
  constexpr int residual_registers() const {
    const int spare = consumer_registers(resident_blocks()) - fragments() * cols / 2 -
                      kOtherRegisters - (grouped ? 8 : 0);
    return spare > 64 ? 64 : spare;
  }

  /// Whether a kernel for wide tiles has split-K. The others have no registers to spare for it.
  constexpr bool can_split(int out_bytes) const {
    return schedule == Schedule::cooperative && out_bytes == 2 &&
           (sums != Sums::rows || cols <= 192);
  }

  constexpr int stage_bytes() const { return (rows + cols) * k; }

  /// Columns that are sure to share a scale, given that tiles start at multiples of `cols`.
  constexpr int scale_span() const {
    if (sums == Sums::rows) return 1;
    const int power = cols & -cols;
    return power < kScaleBlock ? power : kScaleBlock;
  }
  /// TMA reads from multiples of 16 bytes, so a group's scales may start a little way into the box.
  constexpr int boxed_lhs_scales() const {
    return grouped && rows < kLongestBox ? rows + kScalesPerChunk : rows;
  }
  /// A stage's scales: the lhs's, then the rhs's. TMA writes at multiples of 128 bytes.
  constexpr int first_rhs_scale() const {
    return grouped ? round_up(rows + kScalesPerChunk, sums == Sums::rows ? 32 : 1) : rows;
  }
  constexpr int stage_scales() const {
    return scales_along_k() ? round_up(first_rhs_scale() + cols / scale_span(), 32) : 0;
  }

  /// Besides a pair for each stage. A team has two for the epilogue's inputs and one for its turn,
  /// and split-K uses those for turns.
  constexpr int other_barriers() const { return schedule == Schedule::split ? 3 : 6; }

  /// The warps whose rows make up one box of the output.
  constexpr int warps_of_box() const { return transposed ? 4 : 1; }

  /// The partials of one warp.
  constexpr int partials() const { return fragments() * cols / 8; }
  /// The split schedule deals out each warp's partials among the blocks, and the others the
  /// warps of a box.
  constexpr int partials_per_block(int split) const { return ceil_div(partials(), split); }
  /// The room in which a block receives every part of its share.
  constexpr int reduction_bytes(int split) const {
    const int warps = consumers() * 4;
    const int owned_warps = round_up(ceil_div(warps, split), warps_of_box());
    const int share =
        schedule == Schedule::split ? partials_per_block(split) * warps : partials() * owned_warps;
    return share * split * kPartialBytes;
  }

 private:
  static constexpr int kOtherRegisters = 32;

  constexpr int registers_with_last_tile() const {
    return registers_needed() + fragments() * cols / 4 + 8;
  }
};

}  // namespace fp8rt::sm90
