// out = x * factors, with a factor for each column, into aligned rows of float32.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Floats = Values<DType::float32>;

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fp8rt_scale_columns(const ScaleColumnsParams params) {
  follow_previous_kernel();
  for_each_tile(params.teams.tiles, [&](const Tile& tile) {
    const Place place = place_in_team<Floats>(params.teams, tile);
    if (place.row >= params.out.rows) return;
    Values<kInput> vectors[kVectorsPerThread];
    Floats products[kVectorsPerThread];
    load_vectors(vectors, params.x, place);
    load_vectors(products, params.factors, {0, place.col, 0, place.col_step});
#pragma unroll
    for (int vector = 0; vector < kVectorsPerThread; ++vector) {
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        u32& word = products[vector].words[i];
        word = bits_of(value_of<kInput>(vectors[vector], i) * float_of(word));
      }
      store_vector(products[vector], params.out, place, vector);
    }
  });
}

}  // namespace fp8rt::portable
