// out = code * scale, for every format and block.
#include "common/convert.cuh"
#include "portable/elementwise.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

constexpr DType kOutput = DType{FP8RT_OUTPUT};
using Codes = Vector<1>;
using Output = Vector<size_of(kOutput)>;

/// The scales of the vector that starts at (row, col). Columns outside the matrix get their nearest
/// neighbour's.
FP8RT_DEVICE void load_scales(float (&scales)[kVectorLength], const DequantizeParams& params,
                              i64 row, i64 col) {
  const auto block_of = [&](int index) {
    return block_index(min(max(col + index, i64{0}), params.codes.cols - 1), params.block.across);
  };
  const auto scale_of = [&](int index) {
    const i64 down = block_index(row, params.block.down);
    if (params.is_mx) {
      return widen<DType::e8m0>(global<u8>(params.scales.at<1>(down, block_of(index))));
    }
    return load_scale(params.scales, down, block_of(index));
  };
  const float first = scale_of(0);
#pragma unroll
  for (float& scale : scales) scale = first;
  if (block_of(0) == block_of(kVectorLength - 1)) return;
#pragma unroll
  for (int i = 1; i < kVectorLength; ++i) scales[i] = scale_of(i);
}

template <DType Type>
FP8RT_DEVICE Output decode(const Codes& codes, const float (&scales)[kVectorLength], DType format) {
  const Decoder decoder(format);
  const auto value = [&](int index) { return decoder(codes.element(index)) * scales[index]; };
  Output out;
#pragma unroll
  for (int i = 0; i < Output::kWords; ++i) {
    if constexpr (Type == DType::float32) {
      out.words[i] = bits_of(value(i));
    } else {
      out.words[i] = pack_pair<Type>(value(2 * i), value(2 * i + 1));
    }
  }
  return out;
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    fp8rt_dequantize(const DequantizeParams params) {
  follow_previous_kernel();
  for_each_tile(params.teams.tiles, [&](const Tile& tile) {
    const Place place = aligned_to<Output>(params.out, place_in_team<Output>(params.teams, tile));
    if (place.row >= params.out.rows) return;
    Codes vectors[kVectorsPerThread];
    load_vectors(vectors, params.codes, place);
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      float scales[kVectorLength];
      load_scales(scales, params, place.row, place.col + i * place.col_step);
      store_vector(decode<kOutput>(vectors[i], scales, params.format), params.out, place, i);
    }
  });
}

}  // namespace fp8rt::portable
