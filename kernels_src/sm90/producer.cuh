// The warps that bring data in. Issuing a copy takes a warp about as long as a small tile takes to
// multiply, so each operand's codes, and each one's scales along K, have a warp to themselves.
#pragma once

#include "sm90/scheduler.cuh"

namespace fp8rt::sm90 {

/// One of the two operands. The warps that load their codes run the same instructions.
struct Side {
  u32 index;
  const Operand& operand;
  const OperandMaps& maps;
  const GroupedOperand& grouped;

  FP8RT_DEVICE Side(const MatmulParams& params, u32 number)
      : index(number),
        operand(params.operands[number]),
        maps(params.maps[number]),
        grouped(params.grouped.operands[number]) {}

  FP8RT_DEVICE int pick(int of_lhs, int of_rhs) const { return index == 0 ? of_lhs : of_rhs; }
  FP8RT_DEVICE int tile_rows() const { return pick(kRows, kCols); }
  /// Where its part of a stage's codes, and of a stage's scales, starts.
  FP8RT_DEVICE int first_in_stage() const { return pick(0, kRows); }
  FP8RT_DEVICE int first_row(Origin origin) const { return pick(origin.row, origin.col); }
  FP8RT_DEVICE bool is_shared() const { return !kSplit && operand.multicast > 1; }

  FP8RT_DEVICE int end_row(Origin origin) const {
    return kGrouped && index == 0 ? origin.end_row : operand.rows;
  }

  /// Any scale will do for a row past the edge.
  FP8RT_DEVICE Address scale_address(Origin origin, int row) const {
    const int scale_row = min(row, end_row(origin) - 1) >> operand.scale_row_shift;
    return operand.scales + origin.group * grouped.scale_bytes +
           scale_row * operand.scale_row_bytes;
  }
};

/// A side that is known when compiling.
template <u32 Index>
struct FixedSide : Side {
  /// The rows that share one of its scales in shared memory, and how many of those a tile has.
  static constexpr int kSpan = Index == 0 || !kScalesAlongK ? 1 : kScaleSpan;
  static constexpr int kScales = (Index == 0 ? kRows : kCols) / kSpan;

  FP8RT_DEVICE explicit FixedSide(const MatmulParams& params) : Side(params, Index) {}
};

using Lhs = FixedSide<0>;
using Rhs = FixedSide<1>;

/// This block's part of an operand's tile, which it loads for all the blocks that share the tile.
struct Part {
  int offset;  ///< In rows, from the tile's first.
  int row;
  int stage_bytes;  ///< Of all the blocks' parts.
  bool is_inside;
  const TensorMap& map;
  int matrix = 0;
};

FP8RT_DEVICE Part part_of(Side side, Origin origin, ClusterCoordinates own) {
  const int half_rows = side.pick(half_box_rows(kRows), half_box_rows(kCols));
  const int box_rows = side.is_shared() ? half_rows : side.tile_rows();
  const int half = side.pick(own.across, own.down);
  const int offset = half * (side.tile_rows() - box_rows);
  const int rows = max(0, min(side.tile_rows(), side.end_row(origin) - side.first_row(origin)));
  if constexpr (kGrouped) {
    const int short_rows = side.grouped.last_box_rows;
    const auto loaded = [&](int of_half) {
      if (rows <= of_half * box_rows) return 0;
      return rows - of_half * (side.tile_rows() - box_rows) <= short_rows ? short_rows : box_rows;
    };
    return {offset,
            side.first_row(origin) + offset,
            (loaded(0) + loaded(1)) * kDepth,
            loaded(half) > 0,
            loaded(half) < box_rows ? side.maps.last_box : side.maps.whole_boxes,
            side.grouped.code_bytes != 0 ? origin.group : 0};
  }
  const int overlap = rows > box_rows ? 2 * box_rows - side.tile_rows() : 0;
  return {offset, side.first_row(origin) + offset, (rows + overlap) * kDepth,
          rows > half * box_rows,
          rows - offset < box_rows ? side.maps.last_box : side.maps.whole_boxes};
}

/// The cluster's blocks that share this one's tile of an operand, as a bit for each rank.
FP8RT_DEVICE u16 multicast_mask(const MatmulParams& params, Side side) {
  const ClusterCoordinates own = cluster_coordinates(params);
  const int height = params.rhs().multicast;
  return side.pick((1 | 1 << height) << own.down, 3 << own.across * height)
         << first_multicast_block(params);
}

FP8RT_DEVICE int scale_block(int step) { return step / (kScaleBlock / kDepth); }

/// Follows a tile's last load, which is a few steps before consumers need the residual. Any sooner,
/// and the operands of a long K would push it out of L2 again.
FP8RT_DEVICE void prefetch_residual(const MatmulParams& params, Origin origin) {
  constexpr int kLineBytes = 128;
  const Residual& residual = params.epilogue.residual;
  if (!residual.exists() || !residual.aligned) return;
  const int rows = min(lhs_end(params, origin) - origin.row, kRows);
  const int cols = min(params.rhs().rows - origin.col, kCols);
  const Address first =
      (kTransposed ? residual.at(origin.col, origin.row) : residual.at(origin.row, origin.col)) +
      origin.group * params.grouped.out_bytes;
  const int bytes = (kTransposed ? rows : cols) * static_cast<int>(residual.col_bytes);
#pragma unroll 1
  for (int row = lane(); row < (kTransposed ? cols : rows); row += kWarpSize) {
    const Address start = first + row * residual.row_bytes;
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += kLineBytes - (start + byte) % kLineBytes) {
      prefetch_line(start + byte);
    }
  }
  __syncwarp();
}

FP8RT_DEVICE void load_codes(const MatmulParams& params, Side side) {
  StageWriter writer(params);
  for_each_tile(params, side.index == 0, [&](WorkTile tile, u32 count) {
    const Origin origin = tile.origin();
    const Part part = part_of(side, origin, cluster_coordinates(params));
    const SharedAddress first = shared_base() + (side.first_in_stage() + part.offset) * kDepth;
    // Each kind of copy gets its own loop, which need not choose among them.
    const auto run = [&](auto copy) {
      writer.for_each_step(tile.steps(), count, [&](int step, u32 stage, SharedAddress full) {
        if (!elect_one()) return;
        barrier_expect(full, part.stage_bytes);
        copy(first + stage * kStageBytes, Box{part.map, step * kDepth, part.row, part.matrix},
             full);
      });
    };
    const auto run_with = [&](auto eviction) {
      if (side.is_shared()) {
        const u16 ranks = multicast_mask(params, side);
        run([&](SharedAddress to, Box box, SharedAddress full) {
          multicast_box(to, box, full, ranks, eviction);
        });
      } else {
        run([&](SharedAddress to, Box box, SharedAddress full) {
          load_box(to, box, full, eviction);
        });
      }
    };
    if (origin.side_by_side && side.is_shared()) {
      const Part other = part_of(side, origin, {1 - cluster_coordinates(params).down, 0});
      run([&](SharedAddress to, Box box, SharedAddress full) {
        if (part.is_inside) load_box(to, box, full, KeepAsUsual{});
        if (!other.is_inside) return;
        load_box(to + (other.offset - part.offset) * kDepth,
                 {other.map, box.col, other.row, box.matrix}, full, KeepAsUsual{});
      });
    } else if (part.is_inside) {
      with_eviction(side.operand.read_once, run_with);
    } else {
      run([](SharedAddress, Box, SharedAddress) {});
    }
    if (kTakesResidual && side.index == 1) prefetch_residual(params, tile.origin());
  });
  // Any sooner, and what the next kernel prefetches would hold up this one's loads.
  allow_next_kernel();
  // This block must not end while another's release is on its way.
  if (side.index == 0 && multicast_blocks(params) > 1) writer.drain();
}

/// Copies a tile's scales for one step, one for every `kSpan` rows. They may have any strides.
template <u32 Index>
FP8RT_DEVICE void copy_scales(SharedAddress scales, FixedSide<Index> side, Origin origin,
                              int step) {
  constexpr int kCount = FixedSide<Index>::kScales;
  const i64 along_k = scale_block(step) * side.operand.scale_k_bytes;
#pragma unroll(kCount <= 128 ? 4 : 1)
  for (int first = 0; first < kCount; first += kWarpSize) {
    const int index = first + lane();
    if (kCount % kWarpSize == 0 || index < kCount) {
      const Address from = side.scale_address(origin, side.first_row(origin) + index * side.kSpan);
      copy_word_async(scales + 4 * (side.first_in_stage() + index), from + along_k);
    }
  }
}

/// Where in a stage the scale of a tile's first row lies.
FP8RT_DEVICE int scales_shift(Origin origin) {
  return kGrouped ? origin.row & (kScalesPerChunk - 1) : 0;
}

/// Brings one tile's scales along K.
template <u32 Index>
FP8RT_DEVICE void load_stage_scales(const MatmulParams& params, FixedSide<Index> side,
                                    WorkTile tile, u32 count, StageWriter& writer) {
  const Origin origin = tile.origin();
  constexpr int kBoxed = Index == 0 ? kTile.boxed_lhs_scales() : FixedSide<Index>::kScales;
  const int shift = Index == 0 ? scales_shift(origin) : 0;
  const auto scales = [&](u32 stage) {
    return shared_base() + stage_scales(params.layout, stage) +
           (Index == 0 ? 0 : 4 * (kFirstRhsScale - kRows));
  };
  if (side.kSpan == 1 && side.operand.scales_by_tma) {
    writer.for_each_step(tile.steps(), count, [&](int step, u32 stage, SharedAddress full) {
      if (!elect_one()) return;
      barrier_expect(full, 4 * kBoxed);
      const Box box{side.maps.scales, side.first_row(origin) - shift, scale_block(step),
                    side.grouped.scale_bytes != 0 ? origin.group : 0};
      load_box(scales(stage) + 4 * side.first_in_stage(), box, full, KeepAsUsual{});
    });
  } else {
    writer.for_each_step(tile.steps(), count, [&](int step, u32 stage, SharedAddress full) {
      copy_scales(scales(stage) + 4 * shift, side, origin, step);
      if (lane() < side.kScales) barrier_arrive_after_words(full);
      // A lane that never arrives could otherwise fall a lap behind.
      __syncwarp();
    });
  }
}

// A block's first data are fetched into L2 while the previous kernel ends. That kernel may still
// write them: a prefetch reads nothing that this one sees, and L2 is where those writes land.

FP8RT_DEVICE void prefetch_codes(const MatmulParams& params, Side side) {
  const Operand& operand = side.operand;
  const Origin origin = first_tile(params).origin();
  const Part part = part_of(side, origin, cluster_coordinates(params));
  const StepRange steps = first_tile(params).steps();
  // The clusters that start on this same tile take its steps in turn.
  const u32 turn = side.pick(origin.col / kCols, origin.row / kRows) >> side.is_shared();
  const int end = part.is_inside ? min(steps.first + params.prefetch_steps, steps.end) : 0;
  with_eviction(operand.read_once, [&](auto eviction) {
#pragma unroll 1
    for (int step = steps.first + operand.prefetchers.remainder(turn); step < end;
         step += operand.prefetchers.value) {
      if (elect_one()) prefetch_box({part.map, step * kDepth, part.row}, eviction);
    }
  });
}

FP8RT_DEVICE void prefetch_scales(const MatmulParams& params, Side side) {
  const Origin origin = first_tile(params).origin();
  const Address scales =
      side.scale_address(origin, side.first_row(origin) + lane() * side.tile_rows() / kWarpSize);
  const StepRange steps = first_tile(params).steps();
  const int end = min(steps.first + (kScalesAlongK ? params.layout.stages : 1), steps.end);
#pragma unroll 1
  for (int step = steps.first; step < end; ++step) {
    prefetch_line(scales + scale_block(step) * side.operand.scale_k_bytes);
  }
}

/// Consumers do it, because they have nothing else to do until the first stage arrives.
FP8RT_DEVICE void prefetch_first_data(const MatmulParams& params, Consumer consumer) {
  const Side side(params, consumer.warp % 2);
  if (consumer.warp < 2) {
    prefetch_codes(params, side);
  } else if (consumer.warp < 4) {
    prefetch_scales(params, side);
  }
}

/// One thread calls it.
FP8RT_DEVICE void prefetch_maps(Side side) {
  if (side.operand.has_whole_boxes) prefetch_map(side.maps.whole_boxes);
  if (side.operand.has_last_box) prefetch_map(side.maps.last_box);
  if (kScalesAlongK && side.operand.scales_by_tma) prefetch_map(side.maps.scales);
}

}  // namespace fp8rt::sm90
