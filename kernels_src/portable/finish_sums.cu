// A matmul's whole epilogue, for the bare float32 sums that a vendor's library has left.
#include "common/epilogue.cuh"
#include "common/scale_product.cuh"
#include "portable/finish_sums.h"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kOutput = DType{FP8RT_OUTPUT};
constexpr int kRows = kVectorsPerThread;
using Floats = Values<DType::float32>;
using Results = float[kRows * kVectorLength];

/// Adding -0 changes nothing, not even a -0.
FP8RT_DEVICE float bias_at(const View& bias, DType dtype, i64 index) {
  if (!bias.contains(0, index)) return -0.0F;
  return load_real(bias.address + index * bias.col_stride * size_of(dtype), dtype);
}

FP8RT_DEVICE void scale_and_add_bias(const FinishSumsParams& params, const Place& place,
                                     Results& results) {
  // Rows past the end repeat the last one, and are not stored.
  const auto row_of = [&](int i) { return min(place.row + i, params.out.rows - 1); };
  Floats sums[kRows];
  float row_scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    sums[i] = global<Floats>(params.sums.at<sizeof(float)>(row_of(i), place.col));
    row_scales[i] = global<float>(params.row_scales.at<sizeof(float)>(0, row_of(i)));
  }
  Floats col_scales[1];
  load_vectors(col_scales, params.col_scales, {0, place.col, 0, 0});
  float col_bias[kVectorLength];
#pragma unroll
  for (int j = 0; j < kVectorLength; ++j) {
    col_bias[j] = bias_at(params.col_bias, params.bias_dtype, place.col + j);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float row_bias = bias_at(params.row_bias, params.bias_dtype, row_of(i));
#pragma unroll
    for (int j = 0; j < kVectorLength; ++j) {
      results[i * kVectorLength + j] =
          scaled_sum<true>(float_of(sums[i].words[j]) * params.epilogue.alpha, row_scales[i],
                           float_of(col_scales[0].words[j]), row_bias + col_bias[j]);
    }
  }
}

FP8RT_DEVICE void add_residual(const FinishSumsParams& params, const Place& place,
                               Results& results) {
  Values<kOutput> residuals[kRows];
  load_vectors(residuals, params.residual, place);
#pragma unroll
  for (int i = 0; i < kRows * kVectorLength; ++i) {
    results[i] = fmaf(value_of<kOutput>(residuals[i / kVectorLength], i % kVectorLength),
                      params.epilogue.residual.beta, results[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_finish_sums(const FinishSumsParams params) {
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& own) {
    const Tile tile = own.mirrored(params.tiles);  // The last sums are still in L2.
    const Place place{
        tile.down * kFinishRows + threadIdx.x / kFinishThreadsAcross * kRows,
        tile.across * kFinishCols + threadIdx.x % kFinishThreadsAcross * kVectorLength, 1, 0};
    if (!params.out.contains(place.row, place.col)) return;
    Results results;
    scale_and_add_bias(params, place, results);
    if (params.residual.rows != 0) add_residual(params, place, results);
    apply_activation(results, params.epilogue);
    Values<kOutput> rounded[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rounded[i] = round_values<kOutput>([&](int j) { return results[i * kVectorLength + j]; });
    }
    store_vectors(rounded, params.out, place);
  });
}

}  // namespace fp8rt::portable
