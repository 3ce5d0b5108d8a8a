// Quantizes to MXFP8 in one pass, straight from registers. Four lanes share each block of 32.
#include "common/mx.h"
#include "portable/formats.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Input = Values<kInput>;

constexpr int kMxSharers = kMxLength / kVectorLength;

FP8RT_DEVICE u32 scale_for(float amax, const CastMxParams& params) {
  return e8m0_for(bits_of(amax), bits_of(params.largest));
}

/// `value(i, at)` is an element of vector i, and `scale(i)` that vector's scale.
template <int Count, class Value, class Scale>
FP8RT_DEVICE void encode(Vector<1> (&codes)[Count], const CastMxParams& params, Value value,
                         Scale scale) {
  with_format(params.is_e5m2, [&](auto tag) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float multiplier = float_of(e8m0_multiplier_bits(scale(i)));
      codes[i] =
          round_vector<decltype(tag)::kFormat>([&](int at) { return value(i, at) * multiplier; });
    }
  });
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

FP8RT_DEVICE void cast_tile(const CastMxParams& params, const Place& place) {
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
  encode(
      codes, params, [&](int i, int at) { return value_of<kInput>(vectors[i], at); },
      [&](int i) { return scales[i]; });
  const MxOutput& out = params.outs[0];
  store_vectors(codes, out.codes, place);
  const i64 block = static_cast<u64>(place.col + own * place.col_step) / kMxLength;
  if (out.scales.contains(place.row, block)) {
    global<u8>(out.scales.at<1>(place.row, block)) = static_cast<u8>(own_scale);
  }
}

#else

constexpr int kResidentBlocks = size_of(kInput) == 2 && has_native_conversion(kE4m3) ? 3 : 2;
constexpr int kLoaded = kVectorLength;
constexpr int kBlocksOfLine = kTileSide / kMxLength;

/// 32 lanes hold fragments that lie 8 across and 4 down, which are whole blocks of both outputs.
FP8RT_DEVICE int row_in_tile() { return threadIdx.x / kStripWidth % kFragments * kVectorLength; }
FP8RT_DEVICE int col_in_tile() {
  return (threadIdx.x / (kThreads / 2) * kStripWidth + threadIdx.x % kStripWidth) * kVectorLength;
}

/// Tiles are numbered down a band and then across. The parts of a sector of either output's scales
/// then meet in L2, and not in memory.
FP8RT_DEVICE Place place_of(const CastMxParams& params, const Tile& tile) {
  const i64 down = (tile.down << params.log2_band) + (tile.across & ((1 << params.log2_band) - 1));
  return {down * kTileSide + row_in_tile(),
          (tile.across >> params.log2_band) * kTileSide + col_in_tile(), 1, 0};
}

/// The tile's rows and then its columns, each with its scales in one word.
using TileScales = u32[2 * kTileSide];

/// Takes the place of a fragment in the output, whose rows are x's columns if it is `Transposed`.
template <bool Transposed>
FP8RT_DEVICE void cast_output(const Fragment<size_of(kInput)>& fragment, const CastMxParams& params,
                              i64 row, i64 col, TileScales& tile_scales) {
  const MxOutput& out = params.outs[Transposed];
  if (out.scales.rows == 0) return;
  Input amaxes;
  if constexpr (Transposed) {
    amaxes = amax_down<kInput>(fragment);
  } else {
    amaxes = amax_across<kInput>(fragment);
  }
  constexpr int kLaneStep = Transposed ? kStripWidth : 1;
#pragma unroll
  for (int i = 0; i < Input::kWords; ++i) {
    u32& word = amaxes.words[i];
    word = raise<kInput>(word, bits_of(shuffle_xor(float_of(word), kLaneStep)));
    word = raise<kInput>(word, bits_of(shuffle_xor(float_of(word), 2 * kLaneStep)));
  }
  const i64 block = static_cast<u64>(col) / kMxLength;
  const bool is_first = col % kMxLength == 0;
  Vector<1> scales{};
  if (out.amaxes.rows == 0) {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      scales.insert(i, scale_for(value_of<kInput>(amaxes, i), params));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      if (!out.amaxes.contains(row + i, block)) continue;
      float& amax = global<float>(out.amaxes.at<sizeof(float)>(row + i, block));
      if (params.measures) {
        if (is_first) amax = value_of<kInput>(amaxes, i);
      } else {
        scales.insert(i, scale_for(supplied_amax(amax), params));
      }
    }
    if (params.measures) return;
  }
  if (is_first) {
    u8* bytes = reinterpret_cast<u8*>(tile_scales + Transposed * kTileSide + row % kTileSide);
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      bytes[i * kBlocksOfLine + block % kBlocksOfLine] = static_cast<u8>(scales.element(i));
    }
  }

  Fragment<1> codes;
  encode(
      codes, params,
      [&](int i, int at) {
        return value_of<kInput>(fragment[Transposed ? at : i], Transposed ? i : at);
      },
      [&](int i) { return scales.element(i); });
  if (out.is_turned) {
    Fragment<1> columns;
    transpose(codes, columns);
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) codes[i] = columns[i];
  }
  store_vectors(codes, out.codes, {out.is_turned ? col : row, out.is_turned ? row : col, 1, 0});
}

/// Each thread writes the scales of one line of the tile whose corner is (top, left).
FP8RT_DEVICE void store_scales(const CastMxParams& params, i64 top, i64 left, u32 word) {
  const bool is_column = threadIdx.x >= kTileSide;
  const View& scales = params.outs[is_column].scales;
  const i64 row = (is_column ? left : top) + threadIdx.x % kTileSide;
  const i64 block = static_cast<u64>(is_column ? top : left) / kMxLength;
  const Address first = scales.at<1>(row, block);
  if (scales.contains(row, block + kBlocksOfLine - 1) && scales.col_stride == 1 &&
      first % sizeof(u32) == 0) {
    global<u32>(first) = word;
    return;
  }
#pragma unroll
  for (int i = 0; i < kBlocksOfLine; ++i) {
    if (scales.contains(row, block + i)) {
      global<u8>(first + i * scales.col_stride) = static_cast<u8>(word >> 8 * i);
    }
  }
}

FP8RT_DEVICE void cast_tile(const CastMxParams& params, const Place& place) {
  __shared__ TileScales tile_scales;
  const i64 top = place.row - row_in_tile();
  if (top >= params.x.rows) return;  // The last band may be short.
  Fragment<size_of(kInput)> fragment;
  load_vectors(fragment, params.x, place);
  if (params.sums.rows != 0) sum_columns<kInput, kStripWidth>(fragment, place, params.sums);
  infinities_to_nan<kInput>(fragment);
  cast_output<false>(fragment, params, place.row, place.col, tile_scales);
  cast_output<true>(fragment, params, place.col, place.row, tile_scales);
  if (params.measures) return;
  sync_block();
  store_scales(params, top, place.col - col_in_tile(), tile_scales[threadIdx.x]);
  sync_block();
}

#endif

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_cast_mx(const FP8RT_GRID_CONSTANT CastMxParams params) {
  prefetch_vectors<Input, kLoaded>(params.x, place_of(params, {blockIdx.y, blockIdx.x}));
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) { cast_tile(params, place_of(params, tile)); });
}

}  // namespace fp8rt::portable
