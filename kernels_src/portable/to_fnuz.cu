// Turns e4m3fn codes into e4m3fnuz ones where they lie, or else changes their scales to suit.
#include "common/fnuz.h"
#include "common/mx.h"
#include "portable/elementwise.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

template <int Size, class Convert>
FP8RT_DEVICE void convert(const ToFnuzParams& params, const Tile& tile, Convert converted) {
  const Place place =
      aligned_to<Vector<Size>>(params.x, place_in_team<Vector<Size>>(params.teams, tile));
  Vector<Size> vectors[kVectorsPerThread];
  load_vectors(vectors, params.x, place);
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    Vector<Size> vector{};
#pragma unroll
    for (int at = 0; at < kVectorLength; ++at) vector.insert(at, converted(vectors[i].element(at)));
    store_vector(vector, params.x, place, i);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) fp8rt_to_fnuz(const ToFnuzParams params) {
  follow_previous_kernel();
  for_each_tile(params.teams.tiles, [&](const Tile& tile) {
    if (params.dtype == DType::float32) {
      convert<4>(params, tile, [](u32 bits) { return bits_of(float_of(bits) * kFnuzScaleFactor); });
    } else {
      convert<1>(params, tile, [&](u32 byte) -> u32 {
        return params.dtype == DType::e8m0 ? e8m0_doubled(static_cast<u8>(byte)) : as_fnuz(byte);
      });
    }
  });
}

}  // namespace fp8rt::portable
