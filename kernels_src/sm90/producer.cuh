// The warps that bring data in. Issuing a copy takes a warp about as long as a small tile takes to
// multiply, so each operand's codes, and each one's scales along K, have a warp to themselves.
#pragma once

#include "common/dependent_launch.cuh"
#include "sm90/scheduler.cuh"

namespace fp8rt::sm90 {

/// What tells the two operands apart.
template <bool IsLhs>
struct Side {
  static constexpr int kTileRows = IsLhs ? kRows : kCols;
  static constexpr int kSpan = IsLhs || !kScalesAlongK ? 1 : kScaleSpan;
  /// Where its part of a stage's codes, and of a stage's scales, starts.
  static constexpr int kFirst = IsLhs ? 0 : kRows;

  const Operand& operand;
  const OperandMaps& maps;

  FP8RT_DEVICE explicit Side(const MatmulParams& params)
      : operand(IsLhs ? params.lhs : params.rhs), maps(IsLhs ? params.lhs_maps : params.rhs_maps) {}

  static FP8RT_DEVICE int first_row(Origin origin) { return IsLhs ? origin.row : origin.col; }
  FP8RT_DEVICE bool is_shared() const { return !kSplit && operand.multicast > 1; }

  /// Any scale will do for a row past the edge.
  FP8RT_DEVICE Address scale_address(int row) const {
    const int scale_row = min(row, operand.rows - 1) >> operand.scale_row_shift;
    return operand.scales + scale_row * operand.scale_row_bytes;
  }
};

using Lhs = Side<true>;
using Rhs = Side<false>;

/// This block's part of an operand's tile, which it loads for all the blocks that share the tile.
struct Part {
  int offset;  ///< In rows, from the tile's first.
  int row;
  bool is_inside;
  const TensorMap& map;
};

template <bool IsLhs>
FP8RT_DEVICE Part part_of(const MatmulParams& params, Side<IsLhs> side, Origin origin) {
  const ClusterCoordinates own = cluster_coordinates(params);
  const int box_rows = side.is_shared() ? half_box_rows(side.kTileRows) : side.kTileRows;
  const int half = IsLhs ? own.across : own.down;
  const int offset = half * (side.kTileRows - box_rows);
  const int tile_rows = side.operand.rows - side.first_row(origin);
  return {offset, side.first_row(origin) + offset, tile_rows > half * box_rows,
          tile_rows - offset < box_rows ? side.maps.last_box : side.maps.whole_boxes};
}

/// The cluster's blocks that share this one's tile of an operand, as a bit for each rank.
template <bool IsLhs>
FP8RT_DEVICE u16 multicast_mask(const MatmulParams& params) {
  const ClusterCoordinates own = cluster_coordinates(params);
  const int height = params.rhs.multicast;
  const int mask = IsLhs ? (1 | 1 << height) << own.down : 3 << own.across * height;
  return mask << first_multicast_block(params);
}

FP8RT_DEVICE int scale_block(int step) { return step / (kScaleBlock / kDepth); }

template <bool IsLhs>
FP8RT_DEVICE void load_codes(const MatmulParams& params, Side<IsLhs> side) {
  StageWriter writer(params);
  for_each_tile<IsLhs>(params, [&](WorkTile tile, u32 count) {
    const Origin origin = tile.origin();
    const Part part = part_of(params, side, origin);
    const int tile_rows = max(0, min(side.kTileRows, side.operand.rows - side.first_row(origin)));
    constexpr int kHalf = half_box_rows(Side<IsLhs>::kTileRows);
    const int overlap = side.is_shared() && tile_rows > kHalf ? 2 * kHalf - side.kTileRows : 0;
    const SharedAddress first = shared_base() + (side.kFirst + part.offset) * kDepth;
    // Each kind of copy gets its own loop, with no branch in it.
    const auto run = [&](auto copy) {
      writer.for_each_step(tile.steps(), [&](int step, u32 stage, SharedAddress full) {
        if (!elect_one()) return;
        barrier_expect(full, (tile_rows + overlap) * kDepth);
        copy(first + stage * kStageBytes, Box{part.map, step * kDepth, part.row}, full);
      });
    };
    if (count == 0) wait_for_previous_kernel();
    if (!part.is_inside) return run([](SharedAddress, Box, SharedAddress) {});
    with_eviction(side.operand.read_once, [&](auto eviction) {
      if (side.is_shared()) {
        const u16 ranks = multicast_mask<IsLhs>(params);
        run([&](SharedAddress to, Box box, SharedAddress full) {
          multicast_box(to, box, full, ranks, eviction);
        });
      } else {
        run([&](SharedAddress to, Box box, SharedAddress full) {
          load_box(to, box, full, eviction);
        });
      }
    });
  });
  // Any sooner, and what the next kernel prefetches would hold up this one's loads.
  allow_next_kernel();
}

/// Copies a tile's scales for one step, one for every `kSpan` rows. They may have any strides.
template <bool IsLhs>
FP8RT_DEVICE void copy_scales(SharedAddress scales, Side<IsLhs> side, Origin origin, int step) {
  constexpr int kCount = side.kTileRows / side.kSpan;
  const i64 along_k = scale_block(step) * side.operand.scale_k_bytes;
#pragma unroll(kCount <= 128 ? 4 : 1)
  for (int first = 0; first < kCount; first += kWarpSize) {
    const int index = first + lane();
    if (kCount % kWarpSize == 0 || index < kCount) {
      const Address from = side.scale_address(side.first_row(origin) + index * side.kSpan);
      copy_word_async(scales + 4 * (side.kFirst + index), from + along_k);
    }
  }
}

/// Brings one tile's scales along K.
template <bool IsLhs>
FP8RT_DEVICE void load_stage_scales(const MatmulParams& params, Side<IsLhs> side, WorkTile tile,
                                    StageWriter& writer) {
  const Origin origin = tile.origin();
  const auto scales = [&](u32 stage) { return shared_base() + stage_scales(params.layout, stage); };
  if (side.kSpan == 1 && side.operand.scales_by_tma) {
    writer.for_each_step(tile.steps(), [&](int step, u32 stage, SharedAddress full) {
      if (!elect_one()) return;
      barrier_expect(full, 4 * side.kTileRows);
      const Box box{side.maps.scales, side.first_row(origin), scale_block(step)};
      load_box(scales(stage) + 4 * side.kFirst, box, full, KeepAsUsual{});
    });
  } else {
    writer.for_each_step(tile.steps(), [&](int step, u32 stage, SharedAddress full) {
      copy_scales(scales(stage), side, origin, step);
      if (lane() < side.kTileRows / side.kSpan) barrier_arrive_after_words(full);
      // A lane that never arrives could otherwise fall a lap behind.
      __syncwarp();
    });
  }
}

// A block's first data are fetched into L2 while the previous kernel ends. That kernel may still
// write them: a prefetch reads nothing that this one sees, and L2 is where those writes land.

template <bool IsLhs>
FP8RT_DEVICE void prefetch_codes(const MatmulParams& params, Side<IsLhs> side) {
  const Operand& operand = side.operand;
  const Origin origin = first_tile(params).origin();
  const Part part = part_of(params, side, origin);
  const StepRange steps = first_tile(params).steps();
  // The clusters that start on this same tile take its steps in turn.
  const u32 turn = (IsLhs ? origin.col / kCols : origin.row / kRows) >> side.is_shared();
  const int end = part.is_inside ? min(steps.first + params.prefetch_steps, steps.end) : 0;
  with_eviction(operand.read_once, [&](auto eviction) {
#pragma unroll 1
    for (int step = steps.first + operand.prefetchers.remainder(turn); step < end;
         step += operand.prefetchers.value) {
      if (elect_one()) prefetch_box({part.map, step * kDepth, part.row}, eviction);
    }
  });
}

template <bool IsLhs>
FP8RT_DEVICE void prefetch_scales(const MatmulParams& params, Side<IsLhs> side) {
  const int first_row = side.first_row(first_tile(params).origin());
  const Address scales = side.scale_address(first_row + lane() * side.kTileRows / kWarpSize);
  const StepRange steps = first_tile(params).steps();
  const int end = min(steps.first + (kScalesAlongK ? params.layout.stages : 1), steps.end);
#pragma unroll 1
  for (int step = steps.first; step < end; ++step) {
    prefetch_line(scales + scale_block(step) * side.operand.scale_k_bytes);
  }
}

/// Consumers do it, because they have nothing else to do until the first stage arrives.
FP8RT_DEVICE void prefetch_first_data(const MatmulParams& params, Consumer consumer) {
  if (consumer.warp == 0) prefetch_codes(params, Lhs(params));
  if (consumer.warp == 1) prefetch_codes(params, Rhs(params));
  if (consumer.warp == 2) prefetch_scales(params, Lhs(params));
  if (consumer.warp == 3) prefetch_scales(params, Rhs(params));
}

/// One thread calls it.
template <bool IsLhs>
FP8RT_DEVICE void prefetch_maps(Side<IsLhs> side) {
  if (side.operand.has_whole_boxes) prefetch_map(side.maps.whole_boxes);
  if (side.operand.has_last_box) prefetch_map(side.maps.last_box);
  if (kScalesAlongK && side.operand.scales_by_tma) prefetch_map(side.maps.scales);
}

}  // namespace fp8rt::sm90
