// Sums each token's weighted rows, in the order of its choices.
#include "portable/ragged.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Input = Values<kInput>;

/// The rows that a thread has in flight.
constexpr int kBatch = 16 / size_of(kInput);

FP8RT_DEVICE void combine_vector(const CombineParams& params, i32 token, i64 col) {
  const Routes& routes = params.routes;
  float sums[kVectorLength] = {};
#pragma unroll 1
  for (int first = 0; first < routes.top_k; first += kBatch) {
    i32 rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < routes.top_k;
      rows[i] = exists ? entry_of(routes.rows, token * routes.top_k + first + i) : -1;
      weights[i] = exists ? weight_of(params.weights, token, first + i) : 0;
    }
    Input vectors[kBatch];
    gather_vectors(vectors, params.x, params.is_aligned, col, [&](int i) { return rows[i]; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] < 0) continue;
#pragma unroll
      for (int at = 0; at < kVectorLength; ++at) {
        sums[at] = fmaf(weights[i], value_of<kInput>(vectors[i], at), sums[at]);
      }
    }
  }
  store_vector(round_values<kInput>([&](int at) { return sums[at]; }), params.out,
               {token, col, 0, 0}, 0);
}

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    fp8rt_combine(const CombineParams params) {
  follow_previous_kernel();
  for_each_tile(params.tiles, [&](const Tile& tile) {
    const i64 token = (tile.down * kThreads + threadIdx.x) >> params.log2_team;
    const int lane = threadIdx.x & ((1 << params.log2_team) - 1);
    const i64 col = ((tile.across << params.log2_team) + lane) * kVectorLength;
    if (params.out.contains(token, col)) combine_vector(params, token, col);
  });
}

}  // namespace fp8rt::portable
