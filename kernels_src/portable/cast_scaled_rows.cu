// Quantizes x * factors under row scales, with a factor for each column. It gives the codes of
// `scale_columns` and a cast, but makes the products twice and never stores them.
#define FP8RT_ALIGNED 1
#define FP8RT_BACKWARD 0

#include "portable/result.cuh"

namespace fp8rt::portable {

constexpr DType kProduct = DType::float32;
using Products = Values<kProduct>[1];

/// Calls `work(products, segment)` for each vector of x, which the segment starts with.
template <class Work>
FP8RT_DEVICE void for_each_product(const Inputs& x, const View& factors, const Segment& segment,
                                   Work work) {
#pragma unroll
  for (int vector = 0; vector < kVectorsPerThread; ++vector) {
    Segment of_factors = segment.from(vector);
    of_factors.row = 0;
    Products products;
    of_factors.load(products, factors);
    products[0] = round_values<kProduct>(
        [&](int i) { return value_of<kInput>(x[vector], i) * value_of<kProduct>(products[0], i); });
    infinities_to_nan<kProduct>(products);
    work(products, segment.from(vector));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 8 / size_of(kInput))
    fp8rt_cast_scaled_rows(const CastLongRowsParams params) {
  const RowTeams& teams = params.teams;
  const CastOutput& out = params.result.by_rows;
  const CastScaler& scaler = params.result.scaler;
  follow_previous_kernel();
  for (i64 group = blockIdx.x; group < teams.groups; group += gridDim.x) {
    const i64 row = row_in_group(teams, group);
    Inputs x;
    float amax = 0;
    for_each_segment(teams, row, [&](const Segment& segment, int /*index*/) {
      segment.stream(x, params.x);
      for_each_product(x, params.factors, segment, [&](const Products& products, const Segment&) {
        amax = fmaxf(amax, amax_of<kProduct>(products));
      });
    });
    const float multiplier =
        multiplier_for(max_over(teams.size, amax), scaler.ceiling, scaler.power_of_two);
    if (lane_in_team(teams) == 0 && row < teams.rows) {
      store_scale(out.scales, row, 0, 1 / multiplier);
    }
    for_each_segment(teams, row, [&](const Segment& segment, int /*index*/) {
      if (teams.segments > 1) segment.load(x, params.x);
      for_each_product(x, params.factors, segment,
                       [&](const Products& products, const Segment& at) {
                         Vector<1> codes[1];
                         if (params.result.is_e5m2) {
                           encode_vectors<kProduct, kE5m2>(products, multiplier, codes);
                         } else {
                           encode_vectors<kProduct, kE4m3>(products, multiplier, codes);
                         }
                         if (at.has(0)) *at.first_in<Vector<1>>(out.codes) = codes[0];
                       });
    });
  }
}

}  // namespace fp8rt::portable
