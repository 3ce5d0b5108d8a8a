// out = code * scale, for every format and block.
#include "common/convert.cuh"
#include "portable/elementwise.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

constexpr DType kOutput = DType{FP8RT_OUTPUT};
using Codes = Vector<1>;
using Output = Vector<size_of(kOutput)>;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kResidentBlocks = 3;  ///< With four, Blackwell spills.
#else
constexpr int kResidentBlocks = 4;
#endif

/// The scales of the vector that starts at (row, col). Columns outside the matrix get their nearest
/// neighbour's.
FP8RT_DEVICE void load_scales(float (&scales)[kVectorLength], const DequantizeParams& params,
                              i64 row, i64 col) {
  const BlockShape block = params.block;
  const i64 start = min(max(col, i64{0}), params.codes.cols - 1);
  // From there on 32 bits do, which spares registers.
  const int skipped = static_cast<int>(max(-col, i64{0}));
  const int last = static_cast<int>(min(params.codes.cols - 1 - start, i64{kVectorLength}));
  const auto block_of = [&](int index) {
    const int within = (static_cast<int>(start % kBlockLength) & (block.across - 1)) +
                       min(max(index - skipped, 0), last);
    return block.across == kWhole ? 0 : within >> log2_of(block.across);
  };
  const int size = params.is_mx ? 1 : sizeof(float);
  const View& view = params.scales;
  const Address base = view.address + (block_index(row, block.down) * view.row_stride +
                                       block_index(start, block.across) * view.col_stride) *
                                          size;
  const auto scale_of = [&](int index) {
    const Address address = base + block_of(index) * (view.col_stride * size);
    return params.is_mx ? widen<DType::e8m0>(global<u8>(address)) : global<float>(address);
  };
  const float first = scale_of(0);
#pragma unroll
  for (float& scale : scales) scale = first;
  if (block_of(kVectorLength - 1) == 0) return;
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

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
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
