// An activation's forward or backward pass in square tiles, whose results leave as FP8 in both
// orientations. Amaxes of whole rows and columns come from `activation_amax`.
#define FP8RT_ALIGNED 1

#include "portable/activation.cuh"
#include "portable/tile_scales.cuh"

namespace fp8rt::portable {

using InputFragment = Fragment<size_of(kInput)>;

/// A fragment is computed in halves, since all of its inputs would not fit the registers.
constexpr int kHalves = kVectorLength / kVectorsPerThread;

/// Leaves the first result in `held`, and the others in the cache.
FP8RT_DEVICE void compute_tile(InputFragment& held, const ActivationParams& params, Place place) {
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half, place.row += kVectorsPerThread) {
    Inputs results[kResults];
    compute_results(results, params, [&](Inputs& vectors, const View& view) {
      load_down(vectors, read_late(view), place);
    });
#pragma unroll
    for (int index = 0; index < kResults; ++index) {
      const ResultParams& result = read_late(params.results[index]);
      if (result.values.cols != 0) {
        for_each_vector<Input::kSize, kVectorsPerThread>(
            result.values, place,
            [&](int i, Address address) { global<Input>(address) = results[index][i]; });
      }
      if (index > 0 && result.has_fp8)
        SegmentCache::put(results[index], (index - 1) * kHalves + half);
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      held[i] = held[kVectorsPerThread + i];
      held[kVectorsPerThread + i] = results[0][i];
    }
  }
}

/// Whether its blocks are larger than a tile, so that their multipliers do not wait for the tile.
FP8RT_DEVICE bool is_measured(const ResultParams& result) {
  return result.scaler.source != ScaleSource::blocks ||
         (result.by_rows.amaxes.cols | result.by_columns.amaxes.cols) != 0;
}

/// Of this thread's line. It writes the scales.
FP8RT_DEVICE float multiplier_of(const ResultParams& result, const Tile& tile, float amax) {
  return line_multiplier(result.scaler, read_late(result.by_rows), read_late(result.by_columns),
                         tile, amax);
}

FP8RT_DEVICE void quantize_tile(InputFragment& fragment, const ResultParams& result,
                                const Tile& tile, Multipliers& multipliers, ResultScale& of_warp) {
  infinities_to_nan<kInput>(fragment);
  if (result.scaler.source != ScaleSource::blocks) {
    const float amax = warp_max(amax_of<kInput, kVectorLength>(fragment));
    if (threadIdx.x % kWarpSize == 0) of_warp.amax = fmaxf(of_warp.amax, amax);
    mark_overflows(result, fragment, of_warp.multiplier);
  } else if (!is_measured(result)) {
    float amax = line_amax<kInput>(fragment);
    if (is_square(result.by_rows) || is_square(result.by_columns)) amax = max_over(kThreads, amax);
    multipliers.of_line[threadIdx.x] = multiplier_of(result, tile, amax);
    sync_block();
  }
  write_tile(read_late(result.by_rows), read_late(result.by_columns), tile,
             [&](bool of_columns, Fragment<1>& codes) {
               if (result.is_e5m2) {
                 encode<kInput, kE5m2>(fragment, multipliers, of_columns, codes);
               } else {
                 encode<kInput, kE4m3>(fragment, multipliers, of_columns, codes);
               }
             });
}

/// With two, backward would spill in float16, or where it converts to FP8 in software.
constexpr bool kIsLight = !kBackward || (kInput == DType::bfloat16 && has_native_conversion(kE4m3));
constexpr int kResidentBlocks = kIsLight ? 4 / size_of(kInput) : 1;

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_activation_tiles(const FP8RT_GRID_CONSTANT ActivationParams params) {
  follow_previous_kernel();

  // Each warp's copy, in shared memory since registers are short and the index is not constant.
  __shared__ ResultScale of_warps[kMostWarps][kResults];
  ResultScale* scales = of_warps[threadIdx.x / kWarpSize];
#pragma unroll 1
  for (int i = 0; i < kResults; ++i) {
    ResultScale scale{};
    scale.begin(params.results[i], false);
    if (threadIdx.x % kWarpSize == 0) scales[i] = scale;
  }
  sync_block();

  __shared__ Multipliers multipliers[kResults];
  for_each_tile(params.tiles, [&](const Tile& tile) {
#pragma unroll 1
    for (int index = 0; index < kResults; ++index) {
      const ResultParams& result = params.results[unhoisted_uniform(index)];
      if (!result.has_fp8 || !is_measured(result)) continue;
      const bool has_tables = result.scaler.source == ScaleSource::blocks;
      multipliers[index].of_line[threadIdx.x] =
          has_tables ? multiplier_of(result, tile, 0) : scales[index].multiplier;
    }
    InputFragment fragment = {};
    compute_tile(fragment, params, place_in_tile(tile));
    sync_block();
    // A loop, so that the code to quantize is compiled once.
#pragma unroll 1
    for (int index = 0; index < kResults; ++index) {
      const ResultParams& result = params.results[unhoisted_uniform(index)];
      if (!result.has_fp8) continue;
      if (index > 0) {
        SegmentCache::take(fragment, (index - 1) * kHalves);
        SegmentCache::take(fragment + kVectorsPerThread, (index - 1) * kHalves + 1);
      }
      quantize_tile(fragment, result, tile, multipliers[index], scales[index]);
    }
  });
  sync_block();
#pragma unroll 1
  for (int i = 0; i < kResults; ++i) scales[i].end(params.results[i], false);
}

}  // namespace fp8rt::portable
