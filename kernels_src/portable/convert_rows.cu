// Casts from one real dtype to another, or from e8m0 to float32.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kOutput = DType{FP8RT_OUTPUT};
using Output = Values<kOutput>;

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_convert_rows(const CopyRowsParams params) {
  follow_previous_kernel();
  for_each_tile(params.teams.tiles, [&](const Tile& tile) {
    const Place place = aligned_to<Output>(params.out, place_in_team<Output>(params.teams, tile));
    if (place.row >= params.out.rows) return;
    Values<kInput> vectors[kVectorsPerThread];
    load_vectors(vectors, params.x, place);
#pragma unroll
    for (int vector = 0; vector < kVectorsPerThread; ++vector) {
      const auto value = [&](int i) { return value_of<kInput>(vectors[vector], i); };
      store_vector(round_values<kOutput>(value), params.out, place, vector);
    }
  });
}

}  // namespace fp8rt::portable
