// An activation's forward or backward pass in square tiles, whose results leave as FP8 in both
// orientations. Amaxes of whole rows and columns come from a launch before it that `measures`.
#define FP8RT_ALIGNED 1

#include "portable/activation.cuh"
#include "portable/tile_scales.cuh"

namespace fp8rt::portable {

using InputFragment = Fragment<size_of(kInput)>;

/// A fragment is computed in halves, since all of its inputs would not fit the registers.
constexpr int kHalves = kVectorLength / kVectorsPerThread;

/// Calls `work(i, vector)` for each of a thread's vectors that lies in the view, from `place` down.
template <int Count, class Work>
FP8RT_DEVICE void for_each_vector(const View& view, const Place& place, Work work) {
  Address address = view.address + (place.row * view.row_stride + place.col) * Input::kSize;
  const int rows = place.col < view.cols ? min(view.rows - place.row, i64{Count}) : 0;
#pragma unroll
  for (int i = 0; i < Count; ++i, address += view.row_stride * Input::kSize) {
    if (i < rows) work(i, address);
  }
}

/// Leaves the first result in `held`, and the others in the cache.
FP8RT_DEVICE void compute_tile(InputFragment& held, const ActivationParams& params, Place place) {
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half, place.row += kVectorsPerThread) {
    Inputs results[kResults];
    compute_results(results, params, [&](Inputs& vectors, const View& view) {
#pragma unroll
      for (int i = 0; i < kVectorsPerThread; ++i) vectors[i] = Input{};
      for_each_vector<kVectorsPerThread>(
          view, place, [&](int i, Address address) { vectors[i] = global<Input>(address); });
    });
#pragma unroll
    for (int index = 0; index < kResults; ++index) {
      const ResultParams& result = params.results[index];
      if (result.values.cols != 0) {
        for_each_vector<kVectorsPerThread>(result.values, place, [&](int i, Address address) {
          global<Input>(address) = results[index][i];
        });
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

FP8RT_DEVICE void raise_line_amax(const CastOutput& out, const Line& line, float amax) {
  const i64 down = line.is_column ? 0 : line.row;
  const i64 across = line.is_column ? line.col : 0;
  if (line.lies_along(out.block) && out.amaxes.contains(down, across)) {
    atomic_max(out.amaxes.at<sizeof(float)>(down, across), amax);
  }
}

FP8RT_DEVICE void quantize_tile(InputFragment& fragment, const ResultParams& result,
                                const Tile& tile, float tensor_multiplier, bool measures) {
  __shared__ Multipliers by_rows;
  __shared__ Multipliers by_columns;
  __shared__ SharedTile staged;

  if (result.scaler.source == ScaleSource::blocks) {
    const bool has_tables = (result.by_rows.amaxes.cols | result.by_columns.amaxes.cols) != 0;
    float amax = measures || !has_tables ? line_amax<kInput>(fragment) : 0;
    if (measures) {
      raise_line_amax(result.by_rows, Line(tile), amax);
      raise_line_amax(result.by_columns, Line(tile), amax);
      return sync_block();
    }
    if (is_square(result.by_rows) || is_square(result.by_columns)) amax = max_over(kThreads, amax);
    by_rows.of_line[threadIdx.x] = line_multiplier(result.scaler, result.by_rows, tile, amax);
    by_columns.of_line[threadIdx.x] = line_multiplier(result.scaler, result.by_columns, tile, amax);
  } else {
    if (measures) return;
    by_rows.of_line[threadIdx.x] = by_columns.of_line[threadIdx.x] =
        Line(tile).is_column ? 1 : tensor_multiplier;
    mark_overflows(result, fragment, tensor_multiplier);
  }
  sync_block();

  const int first = result.by_rows.codes.cols != 0 ? 0 : 1;
  const int last = result.by_columns.codes.cols != 0 ? 1 : 0;
  const bool same_codes = result.by_rows.block.down == result.by_rows.block.across;
  Fragment<1> codes;
#pragma unroll 1
  for (int transposed = first; transposed <= last; ++transposed) {
    if (transposed == first || !same_codes) {
      const Multipliers& multipliers = transposed ? by_columns : by_rows;
      if (result.is_e5m2) {
        encode<kInput, kE5m2>(fragment, multipliers, codes);
      } else {
        encode<kInput, kE4m3>(fragment, multipliers, codes);
      }
    }
    if (transposed) {
      staged.put_transposed(codes);
    } else {
      staged.put(codes);
    }
    staged.store(transposed ? result.by_columns.codes.transposed() : result.by_rows.codes,
                 transposed ? tile.transposed() : tile);
  }
}

/// A fragment's rows are spread over the threads that share them, one cache line each.
FP8RT_DEVICE void prefetch_tile(const View& view, const Place& place) {
  constexpr int kVectorsOfLine = 128 / sizeof(Input);
#pragma unroll
  for (int first = 0; first < kVectorLength; first += kVectorsOfLine) {
    const i64 row = place.row + first + threadIdx.x % kVectorsOfLine;
    if (view.contains(row, place.col)) prefetch(view.at<Input::kSize>(row, place.col));
  }
}

FP8RT_DEVICE Tile in_order(const ActivationParams& params, Tile tile) {
  if (params.measures) tile = tile.mirrored(params.tiles);
  return tile;
}

/// With two, backward would spill in float16, or where it converts to FP8 in software.
constexpr bool kIsLight = !kBackward || (kInput == DType::bfloat16 && has_native_conversion(kE4m3));
constexpr int kResidentBlocks = kIsLight ? 4 / size_of(kInput) : 1;

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_activation_tiles(const FP8RT_GRID_CONSTANT ActivationParams params) {
  const Place first = place_in_tile(in_order(params, {blockIdx.y, blockIdx.x}));
  prefetch_tile(params.x, first);
  prefetch_tile(params.up, first);
  if (kBackward) prefetch_tile(params.grad_y, first);
  follow_previous_kernel();

  // Each warp's copy, in shared memory since registers are short and the index is not constant.
  __shared__ ResultScale of_warps[kMostWarps][kResults];
  ResultScale* scales = of_warps[threadIdx.x / kWarpSize];
  const bool leads_warp = threadIdx.x % kWarpSize == 0;
  bool has_work = false;
#pragma unroll 1
  for (int i = 0; i < kResults; ++i) {
    ResultScale scale{};
    has_work |= scale.begin(params.results[i], params.measures);
    if (leads_warp) scales[i] = scale;
  }
  if (!has_work) return;
  sync_block();

  for_each_tile(params.tiles, [&](const Tile& numbered) {
    const Tile tile = in_order(params, numbered);
    InputFragment fragment = {};
    compute_tile(fragment, params, place_in_tile(tile));
    // A loop, so that the code to quantize is compiled once.
#pragma unroll 1
    for (int index = 0; index < kResults; ++index) {
      const ResultParams& result = params.results[unhoisted_uniform(index)];
      if (!result.has_fp8) continue;
      if (index > 0) {
        SegmentCache::take(fragment, (index - 1) * kHalves);
        SegmentCache::take(fragment + kVectorsPerThread, (index - 1) * kHalves + 1);
      }
      infinities_to_nan<kInput>(fragment);
      if (result.scaler.source != ScaleSource::blocks) {
        const float amax = warp_max(amax_of<kInput, kVectorLength>(fragment));
        if (leads_warp) scales[index].amax = fmaxf(scales[index].amax, amax);
      }
      quantize_tile(fragment, result, tile, scales[index].multiplier, params.measures);
    }
  });
  sync_block();
#pragma unroll 1
  for (int i = 0; i < kResults; ++i) scales[i].end(params.results[i], params.measures);
}

}  // namespace fp8rt::portable
