// Quantizes to MXFP8 in one pass, straight from registers. Four lanes share each block of 32. The
// kernel streams along rows, or if `square` takes groups of square tiles into both orientations.
#include "common/mx.h"
#include "common/reduce.cuh"
#include "portable/formats.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Input = Values<kInput>;

constexpr int kMxSharers = kMxLength / kVectorLength;

FP8RT_DEVICE u32 scale_for(float amax, const CastMxParams& params) {
  return e8m0_for(bits_of(amax), bits_of(params.largest));
}

#if !FP8RT_SQUARE

constexpr int kResidentBlocks = size_of(kInput) == 2 ? 4 : 3;
constexpr int kLoaded = kVectorsPerThread;
static_assert(kVectorsPerThread == kMxSharers, "each lane writes the scale of one of its vectors");

/// Teams take the segments of all the rows in turn, so a row's ragged end idles few lanes.
FP8RT_DEVICE Place place_of(const CastMxParams& params, const Tile& tile) {
  const u64 team = (tile.across * kThreads + threadIdx.x) >> params.log2_team;
  const u64 row = team / params.segments;
  const u64 first = (team - row * params.segments) * kVectorsPerThread << params.log2_team;
  const int size = 1 << params.log2_team;
  return {static_cast<i64>(row),
          static_cast<i64>(first + (threadIdx.x & (size - 1))) * kVectorLength, 0,
          size * kVectorLength};
}

FP8RT_DEVICE void cast(const CastMxParams& params, const Tile& tile) {
  const Place place = place_of(params, tile);
  Input vectors[kVectorsPerThread];
  load_vectors(vectors, params.x, place);
  infinities_to_nan<kInput>(vectors);
  const int own = threadIdx.x % kMxSharers;
  u32 scales[kVectorsPerThread];
  u32 own_scale = 0;
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    float amax = amax_of<kInput>(&vectors[i]);
    amax = fmaxf(amax, shuffle_xor(amax, 1));
    scales[i] = scale_for(fmaxf(amax, shuffle_xor(amax, 2)), params);
    if (i == own) own_scale = scales[i];
  }
  Vector<1> codes[kVectorsPerThread];
  with_format(params.is_e5m2, [&](auto tag) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const float multiplier = float_of(e8m0_multiplier_bits(scales[i]));
      codes[i] = round_vector<decltype(tag)::kFormat>(
          [&](int at) { return value_of<kInput>(vectors[i], at) * multiplier; });
    }
  });
  const MxOutput& out = params.outs[0];
  store_vectors(codes, out.codes, place);
  const i64 block = static_cast<u64>(place.col + own * place.col_step) / kMxLength;
  if (out.scales.contains(place.row, block)) {
    global<u8>(out.scales.at<1>(place.row, block)) = static_cast<u8>(own_scale);
  }
}

#else

/// Every vector is aligned and lies wholly inside or outside, no output is turned, and there are no
/// tables of amaxes.
constexpr bool kAligned = FP8RT_ALIGNED;
constexpr int kResidentBlocks = kAligned ? kAlignedThreads / kThreads : 2;
constexpr int kLoaded = kVectorLength;

/// 32 lanes hold fragments that lie 8 across and 4 down, which are whole blocks of both outputs.
FP8RT_DEVICE Place place_of(const CastMxParams& params, const Tile& group) {
  const int down = threadIdx.x / kStripWidth % kFragments;
  const int across = threadIdx.x / (kThreads / 2) * kStripWidth + threadIdx.x % kStripWidth;
  return {(group.down * kTileSide << params.log2_down) + down * kVectorLength,
          (group.across * kTileSide << params.log2_across) + across * kVectorLength, 1, 0};
}

/// A write of a few bytes costs L2 more than one of a whole sector, so scales gather here, and each
/// line of the group writes its own at once. They lie at their row and block modulo these sizes.
constexpr u32 kGroupSide = kTileSide << kLog2LargestMxGroup;
constexpr u32 kBlocksOfGroup = kGroupSide / kMxLength;
constexpr int kBlocksOfTile = kTileSide / kMxLength;
static_assert(kBlocksOfTile == sizeof(u32));

FP8RT_DEVICE u8& gathered(int output, i64 row, i64 block) {
  __shared__ u32 words[2][kGroupSide][kBlocksOfGroup / kBlocksOfTile];
  return reinterpret_cast<u8*>(
      words[output][static_cast<u32>(row) % kGroupSide])[static_cast<u32>(block) % kBlocksOfGroup];
}

/// Turns the amaxes of the fragment's rows, or if `Transposed` its columns, into their blocks'
/// multipliers. (row, col) is its place in that output. Each sharer looks after two of the blocks.
template <bool Transposed>
FP8RT_DEVICE void choose_scales(float (&multipliers)[kVectorLength], const Input& amaxes,
                                const CastMxParams& params, i64 row, i64 col) {
  constexpr int kLane = Transposed ? kStripWidth : 1;
  const int sharer = threadIdx.x / kLane % kMxSharers;
  const i64 block = static_cast<u64>(col) / kMxLength;
  const auto half = [&](int i) {
    return scatter_max(value_of<kInput>(amaxes, i), value_of<kInput>(amaxes, i + 4), 2 * kLane);
  };
  const View& table = params.outs[Transposed].amaxes;
  float own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float amax = scatter_max(half(i), half(i + 2), kLane);
    const i64 line = row + 2 * sharer + i;
    if (!kAligned && table.contains(line, block)) {
      float& entry = global<float>(table.at<sizeof(float)>(line, block));
      if (params.measures) {
        entry = amax;
      } else {
        amax = supplied_amax(entry);
      }
    }
    const u32 scale = scale_for(amax, params);
    gathered(Transposed, line, block) = static_cast<u8>(scale);
    own[i] = float_of(e8m0_multiplier_bits(scale));
  }
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    multipliers[i] = shuffle_xor(own[i % 2], (sharer ^ i / 2) * kLane);
  }
}

FP8RT_DEVICE void store_codes(Fragment<1>& codes, const MxOutput& out, i64 row, i64 col) {
  if constexpr (kAligned) {
    for_each_vector<1, kVectorLength>(out.codes, {row, col, 1, 0}, [&](int i, Address address) {
      global<Vector<1> >(address) = codes[i];
    });
  } else {
    if (out.is_turned) {
      Fragment<1> columns;
      transpose(codes, columns);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) codes[i] = columns[i];
    }
    store_vectors(codes, out.codes, {out.is_turned ? col : row, out.is_turned ? row : col, 1, 0});
  }
}

/// Takes the group's place and size in that output. Neighbouring lanes write a line's words.
FP8RT_DEVICE void store_scales(const View& scales, int output, const Tile& group, int log2_down,
                               int log2_across) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < kTileSide << log2_down << log2_across; i += kThreads) {
    const i64 row = (group.down * kTileSide << log2_down) + (i >> log2_across);
    const i64 block =
        ((group.across << log2_across) + (i & ((1 << log2_across) - 1))) * kBlocksOfTile;
    if (!scales.contains(row, block)) continue;
    const u32 word = reinterpret_cast<const u32&>(gathered(output, row, block));
    const Address first = scales.at<1>(row, block);
    const int count = min(scales.cols - block, i64{kBlocksOfTile});
    if (count == kBlocksOfTile && scales.col_stride == 1 && first % sizeof(u32) == 0) {
      global<u32>(first) = word;
      continue;
    }
#pragma unroll 1
    for (int at = 0; at < count; ++at)
      store_element<1>(first + at * scales.col_stride, word >> 8 * at);
  }
}

FP8RT_DEVICE void cast_tile(const CastMxParams& params, const Place& place) {
  Fragment<size_of(kInput)> fragment;
  if constexpr (kAligned) {
    load_down(fragment, params.x, place);
  } else {
    load_vectors(fragment, params.x, place);
  }
  if (params.sums.rows != 0) sum_columns<kInput, kStripWidth>(fragment, place, params.sums);
  infinities_to_nan<kInput>(fragment);
  float of_row[kVectorLength];
  float of_column[kVectorLength];
  const Input across = amax_across<kInput>(fragment);
  const Input down = amax_down<kInput>(fragment);
  choose_scales<false>(of_row, across, params, place.row, place.col);
  choose_scales<true>(of_column, down, params, place.col, place.row);
  if (!kAligned && params.measures) return;

  // Both outputs at once, even if one is absent, so that each value is widened once.
  Fragment<1> rows;
  Fragment<1> columns = {};
  with_format(params.is_e5m2, [&](auto tag) {
    constexpr DType kFormat = decltype(tag)::kFormat;
    const auto value = [&](int row, int col) { return value_of<kInput>(fragment[row], col); };
#pragma unroll
    for (int row = 0; row < kVectorLength; row += 2) {
#pragma unroll
      for (int i = row; i < row + 2; ++i) {
        rows[i] = round_vector<kFormat>([&](int col) { return value(i, col) * of_row[i]; });
      }
#pragma unroll
      for (int col = 0; col < kVectorLength; ++col) {
        columns[col].insert(row, round_pair<kFormat>(value(row, col) * of_column[col],
                                                     value(row + 1, col) * of_column[col]));
      }
    }
  });
  store_codes(rows, params.outs[0], place.row, place.col);
  store_codes(columns, params.outs[1], place.col, place.row);
}

FP8RT_DEVICE void cast(const CastMxParams& params, const Tile& group) {
  const Place first = place_of(params, group);
#pragma unroll 1
  for (int i = 0; i < 1 << params.log2_down << params.log2_across; ++i) {
    cast_tile(params, {first.row + (i >> params.log2_across) * kTileSide,
                       first.col + (i & ((1 << params.log2_across) - 1)) * kTileSide, 1, 0});
  }
  if (!kAligned && params.measures) return;
  sync_block();
  store_scales(params.outs[0].scales, 0, group, params.log2_down, params.log2_across);
  store_scales(params.outs[1].scales, 1, group.transposed(), params.log2_across, params.log2_down);
  sync_block();
}

#endif

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_cast_mx(const FP8RT_GRID_CONSTANT CastMxParams params) {
  prefetch_vectors<Input, kLoaded>(params.x, place_of(params, {blockIdx.y, blockIdx.x}));
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) { cast(params, tile); });
}

}  // namespace fp8rt::portable
