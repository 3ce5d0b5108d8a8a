// The matmul's compile-time options as constants, and where a thread stands in its block.
#pragma once

#include "common/intrinsics.cuh"
#include "common/mx.h"
#include "mma/matmul.h"

namespace fp8rt::mma {

constexpr DType kLhs{FP8RT_LHS};
constexpr DType kRhs{FP8RT_RHS};
/// The lhs has 16-bit values in place of codes, and no scales.
constexpr bool kWeightOnly = is_real(kLhs);

#ifdef FP8RT_MATRIX_INSTR_NONKDIM
constexpr int kSide = FP8RT_MATRIX_INSTR_NONKDIM;
#else
constexpr int kSide = 16;
#endif

constexpr Tile kTile{.rows = FP8RT_ROWS,
                     .cols = FP8RT_COLS,
                     .k = FP8RT_K,
                     .warps_down = FP8RT_WARPS_DOWN,
                     .warps_across = FP8RT_WARPS_ACROSS,
                     .split = FP8RT_SPLIT,
                     .stages = FP8RT_STAGES,
                     .widening = Widening{FP8RT_WIDEN},
                     .sums = Sums{FP8RT_SUMS},
                     .side = kSide,
                     .warp_size = kWarpSize};

constexpr int kRows = kTile.rows;
constexpr int kCols = kTile.cols;
constexpr int kDepth = kTile.k;
constexpr int kWarpsDown = kTile.warps_down;
constexpr int kWarpsAcross = kTile.warps_across;
constexpr int kSplit = kTile.split;
constexpr int kStages = kTile.stages;
constexpr int kThreads = kTile.threads();
constexpr int kTeamThreads = kTile.team_threads();
constexpr int kFragmentsDown = kTile.warp_rows() / kSide;
constexpr int kFragmentsAcross = kTile.warp_cols() / kSide;
constexpr int kStageBytes = kTile.stage_bytes();
constexpr int kSharedBytes = kTile.shared_bytes();
constexpr bool kWidens = Instruction{FP8RT_MMA} == Instruction::fp16;
/// In shared memory.
constexpr int kValueBytes = kTile.row_bytes() / kDepth;
constexpr bool kPromotes = kTile.sums != Sums::direct;
constexpr bool kScalesAlongK = kTile.scales_along_k();
constexpr bool kIsMx = kTile.sums == Sums::mx;
/// The blocks of MXFP8 in one row of a step.
constexpr int kStepBlocks = kDepth / kMxLength;

/// One lane's share of a fragment of sums, and of its warp's part of the tile.
constexpr int kLaneSums = kSide * kSide / kWarpSize;
using Totals = float[kFragmentsDown][kFragmentsAcross][kLaneSums];

FP8RT_DEVICE u32 lane() { return threadIdx.x % kWarpSize; }
FP8RT_DEVICE u32 team() { return kSplit == 1 ? 0 : threadIdx.x / kTeamThreads; }
FP8RT_DEVICE u32 thread_in_team() { return threadIdx.x % kTeamThreads; }

/// Where this warp's fragments start in the tile. Down the tile the warps' fragments alternate, so
/// that a strip is consecutive rows.
FP8RT_DEVICE u32 fragment_row(int down) {
  return thread_in_team() / kWarpSize / kWarpsAcross * kSide + down * kWarpsDown * kSide;
}
FP8RT_DEVICE u32 fragment_col(int across) {
  return thread_in_team() / kWarpSize % kWarpsAcross * kFragmentsAcross * kSide + across * kSide;
}

/// Which operand a fragment is of.
enum class Role : i32 { lhs, rhs };

/// Where a tile starts in the output.
struct Corner {
  u32 row;
  u32 col;
};

/// Values that move with one instruction.
#ifdef __AMDGCN__
// Clang would move a struct word by word, and wait for a load to do so.
template <class Element, int Count>
using Vector = Element __attribute__((ext_vector_type(Count)));
#else
template <class Element, int Count>
struct alignas(Count * sizeof(Element)) Vector {
  Element elements[Count];

  constexpr Element& operator[](int index) { return elements[index]; }
  constexpr Element operator[](int index) const { return elements[index]; }
};
#endif

using Chunk = Vector<u32, kChunkBytes / 4>;

/// A loop whose index is a constant once it is unrolled, as an index into registers must be.
template <int Count, class Body>
FP8RT_DEVICE void unrolled(Body body) {
#pragma unroll
  for (int index = 0; index < Count; ++index) body(index);
}

}  // namespace fp8rt::mma
