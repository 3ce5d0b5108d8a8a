// Computes an activation's results only for their amaxes: of rows and columns, which it raises in
// their tables, or of the whole tensor. It ends at once if all their scalers prove to be seeded.
#define FP8RT_ALIGNED 1
#define FP8RT_FNUZ 0

#include "portable/activation.cuh"
#include "portable/square_tile.cuh"

namespace fp8rt::portable {

/// A tile's rows are shared out in bands, each of which kAmaxLanes threads walk down.
constexpr int kBands = kThreads / kAmaxLanes;
constexpr int kBandRows = kTileSide / kBands;

static_assert(kAmaxLanes * kVectorLength == kThreads, "each thread finishes one column");

FP8RT_DEVICE void measure_tile(const ActivationParams& params, const Tile& tile,
                               ResultScale (&scales)[kResults]) {
  __shared__ Input of_bands[kResults][kBands][kAmaxLanes];
  const int lane = threadIdx.x % kAmaxLanes;
  const int band = threadIdx.x / kAmaxLanes;
  const Place top{tile.down * kTileSide + band * kBandRows,
                  tile.across * kThreads + lane * kVectorLength};

  Input of_columns[kResults] = {};
  float of_row[kResults] = {};  // Each lane keeps that of one of the band's rows.
#pragma unroll 1
  for (int first = 0; first < kBandRows; first += kVectorsPerThread) {
    Inputs results[kResults];
    compute_results(results, params, [&](Inputs& vectors, const View& view) {
      load_down(vectors, view, {top.row + first, top.col});
    });
#pragma unroll
    for (int index = 0; index < kResults; ++index) {
      Inputs& vectors = results[index];
      infinities_to_nan<kInput>(vectors);
      of_columns[index] = amax_down<kInput>(vectors, of_columns[index]);
      if (params.results[index].by_rows.amaxes.cols == 0) continue;
#pragma unroll
      for (int i = 0; i < kVectorsPerThread; ++i) {
        const float amax = team_max(amax_of<kInput>(&vectors[i]), kAmaxLanes);
        if (lane == first + i) of_row[index] = amax;
      }
    }
  }

#pragma unroll
  for (int index = 0; index < kResults; ++index) of_bands[index][band][lane] = of_columns[index];
  sync_block();
#pragma unroll
  for (int index = 0; index < kResults; ++index) {
    const ResultParams& result = params.results[unhoisted_uniform(index)];
    const View& rows = result.by_rows.amaxes;
    const View& columns = result.by_columns.amaxes;
    if (lane < kBandRows && top.row + lane < rows.rows) {
      atomic_max(rows.at<sizeof(float)>(top.row + lane, 0), of_row[index]);
    }
    const float amax = column_max<kInput>(of_bands[index], threadIdx.x);
    const i64 col = tile.across * kThreads + threadIdx.x;
    if (col < columns.cols) atomic_max(columns.at<sizeof(float)>(0, col), amax);
    scales[index].amax = fmaxf(scales[index].amax, amax);
  }
  sync_block();
}

extern "C" __global__ void __launch_bounds__(kThreads, resident_amax_blocks(kInput, kBackward))
    fp8rt_activation_amax(const FP8RT_GRID_CONSTANT ActivationParams params) {
  follow_previous_kernel();
  ResultScale scales[kResults] = {};
  if (!begin_all(scales, params, true)) return;
  for_each_tile(params.tiles, [&](const Tile& tile) {
    measure_tile(params, tile.mirrored(params.tiles), scales);
  });
#pragma unroll
  for (int i = 0; i < kResults; ++i) scales[i].end(params.results[unhoisted_uniform(i)], true);
}

}  // namespace fp8rt::portable
