// An activation's forward or backward pass, whose results leave as FP8 in both orientations under
// scales that are known beforehand: a tensor's, or those of rows from `activation_amax`. Each
// thread then quantizes and transposes its fragment by itself.
#define FP8RT_ALIGNED 1

#include "portable/activation.cuh"
#include "portable/tile_scales.cuh"

namespace fp8rt::portable {

using Codes = Vector<1>[kVectorsPerThread];
/// In shared memory, for each thread: a word of each column of its fragment.
using Upper = Bytes16[2][kThreads];

/// Of this thread's fragment in the tile. 32 threads lie 8 across and 4 down, and so fill whole
/// sectors of both outputs.
FP8RT_DEVICE int own_row() { return (threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4) * kVectorLength; }
FP8RT_DEVICE int own_col() { return (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * kVectorLength; }

/// Where this thread's line has its entry in a table of scales or amaxes, or 0 if it has none.
FP8RT_DEVICE Address entry_of(const Line& line, const View& of_rows, const View& of_columns) {
  if (line.is_column)
    return line.col < of_columns.cols ? of_columns.at<sizeof(float)>(0, line.col) : 0;
  return line.row < of_rows.rows ? of_rows.at<sizeof(float)>(line.row, 0) : 0;
}

/// Of this thread's line. It writes the scale.
FP8RT_DEVICE float multiplier_of(const ResultParams& result, const Tile& tile, u32 amax) {
  const Line line(tile);
  const float multiplier =
      multiplier_for(float_of(amax), result.scaler.ceiling, result.scaler.power_of_two);
  if ((line.is_column ? tile.down : tile.across) == 0) {
    const Address scale = entry_of(line, result.by_rows.scales, result.by_columns.scales);
    if (scale != 0) global<float>(scale) = 1 / multiplier;
  }
  return multiplier;
}

/// `multipliers` are those of the thread's rows, or of its columns.
template <DType Format, bool OfColumns>
FP8RT_DEVICE void encode_as(const Inputs& vectors, const float* multipliers, Codes& codes) {
#pragma unroll
  for (int row = 0; row < kVectorsPerThread; ++row) {
    Floats scaled;
    unpack<kInput>(vectors[row], scaled);
#pragma unroll
    for (int col = 0; col < kVectorLength; ++col) scaled[col] *= multipliers[OfColumns ? col : row];
    codes[row] = round_vector<Format>([&](int col) { return scaled[col]; });
  }
}

template <bool OfColumns>
FP8RT_DEVICE void encode_half(const Inputs& vectors, bool is_e5m2, const float* multipliers,
                              Codes& codes) {
  if (is_e5m2) {
    encode_as<kE5m2, OfColumns>(vectors, multipliers, codes);
  } else {
    encode_as<kE4m3, OfColumns>(vectors, multipliers, codes);
  }
}

/// `out` is in x's orientation, and its columns are aligned.
FP8RT_DEVICE void store_columns(const Fragment<1>& columns, const View& out, i64 row, i64 col) {
  if (col >= out.cols) return;
  Address address = out.address + col * out.col_stride + row;
  if (row + kVectorLength <= out.rows) {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i)
      global<Vector<1>>(address + i * out.col_stride) = columns[i];
    return;
  }
#pragma unroll 1
  for (int down = 0; row + down < out.rows; ++down, ++address) {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      const u64 codes = u64{columns[i].words[1]} << 32 | columns[i].words[0];
      global<u8>(address + i * out.col_stride) = static_cast<u8>(codes >> down * 8);
    }
  }
}

/// Takes the upper or the lower half of a fragment. The upper one's transposed codes wait in
/// `upper`.
FP8RT_DEVICE void write_half(Inputs& vectors, const ResultParams& result, const Place& place,
                             int half, const Multipliers& multipliers, float& amax, Upper& upper) {
  if (result.values.cols != 0) {
    for_each_vector<Input::kSize, kVectorsPerThread>(
        result.values, place, [&](int i, Address address) { global<Input>(address) = vectors[i]; });
  }
  if (!result.has_fp8) return;
  const float* of_row = multipliers.of_line + own_row() + half * kVectorsPerThread;
  const float* of_column = multipliers.of_line + kTileSide + own_col();
  const bool has_lines = result.scaler.source == ScaleSource::blocks;
  infinities_to_nan<kInput>(vectors);
  if (!has_lines) {
    amax = fmaxf(amax, amax_of<kInput, kVectorsPerThread>(vectors));
    mark_overflows(result, vectors, *of_row);
  }
  Codes codes = {};
  if (!has_lines || result.by_rows.codes.cols != 0) {
    encode_half<false>(vectors, result.is_e5m2, of_row, codes);
    for_each_vector<1, kVectorsPerThread>(
        read_late(result.by_rows.codes), place,
        [&](int i, Address address) { global<Vector<1>>(address) = codes[i]; });
  }
  if (result.by_columns.codes.cols == 0) return;
  if (has_lines) encode_half<true>(vectors, result.is_e5m2, of_column, codes);
  Fragment<1> columns;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Vector<1>* four = columns + 4 * i;
    transpose_words(codes[0].words[i], codes[1].words[i], codes[2].words[i], codes[3].words[i],
                    four, 1);
    if (half == 0) {
      upper[i][threadIdx.x] = {
          {four[0].words[1], four[1].words[1], four[2].words[1], four[3].words[1]}};
    }
  }
  if (half == 0) return;
  const Bytes16 kept[] = {upper[0][threadIdx.x], upper[1][threadIdx.x]};
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) columns[i].words[0] = kept[i / 4].words[i % 4];
  store_columns(columns, read_late(result.by_columns.codes), place.row - kVectorsPerThread,
                place.col);
}

FP8RT_DEVICE void activate_tile(const ActivationParams& params, const Tile& tile,
                                Multipliers (&multipliers)[kResults],
                                ResultScale (&scales)[kResults]) {
  __shared__ Upper upper[kResults];
  // Of this thread's line. Computing the first half hides their round trip.
  u32 amaxes[kResults] = {};
#pragma unroll
  for (int i = 0; i < kResults; ++i) {
    const ResultParams& result = params.results[unhoisted_uniform(i)];
    const Address entry = entry_of(Line(tile), result.by_rows.amaxes, result.by_columns.amaxes);
    if (entry != 0) load_now(amaxes[i], entry);
  }

  Place place{tile.down * kTileSide + own_row(), tile.across * kTileSide + own_col()};
#pragma unroll 1
  for (int half = 0; half < 2; ++half, place.row += kVectorsPerThread) {
    Inputs results[kResults];
    compute_results(results, params, [&](Inputs& vectors, const View& view) {
      load_down(vectors, read_late(view), place);
    });
    if (half == 0) {
#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        const ResultParams& result = params.results[unhoisted_uniform(i)];
        if (result.scaler.source != ScaleSource::blocks) continue;
        multipliers[i].of_line[threadIdx.x] = multiplier_of(result, tile, amaxes[i]);
      }
      sync_block();
    }
    // Not a loop, which LLVM unrolls too late to keep the results in registers.
    write_half(results[0], read_late(params.results[0]), place, half, multipliers[0],
               scales[0].amax, upper[0]);
    if constexpr (kBackward) {
      constexpr int kUp = kResults / 2;
      constexpr int kY = kResults - 1;
      write_half(results[kUp], read_late(params.results[kUp]), place, half, multipliers[kUp],
                 scales[kUp].amax, upper[kUp]);
      write_half(results[kY], read_late(params.results[kY]), place, half, multipliers[kY],
                 scales[kY].amax, upper[kY]);
    }
  }
  sync_block();
}

constexpr bool kIsLight = !kBackward || (kInput == DType::bfloat16 && has_native_conversion(kE4m3));

extern "C" __global__ void __launch_bounds__(kThreads, kIsLight ? 4 / size_of(kInput) : 1)
    fp8rt_activation_fragments(const FP8RT_GRID_CONSTANT ActivationParams params) {
  __shared__ Multipliers multipliers[kResults];
  follow_previous_kernel();
  ResultScale scales[kResults] = {};
  begin_all(scales, params, false);
#pragma unroll
  for (int i = 0; i < kResults; ++i) multipliers[i].of_line[threadIdx.x] = scales[i].multiplier;
  for_each_tile(params.tiles,
                [&](const Tile& tile) { activate_tile(params, tile, multipliers, scales); });
#pragma unroll
  for (int i = 0; i < kResults; ++i) scales[i].end(params.results[unhoisted_uniform(i)], false);
}

}  // namespace fp8rt::portable
