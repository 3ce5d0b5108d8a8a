// Quantizes aligned rows under row scales, where `cast_rows` would leave many threads idle: its
// teams are powers of two, and a long row's team fills an SM.
#define FP8RT_ALIGNED 1
#define FP8RT_BACKWARD 0

#include "portable/result.cuh"

namespace fp8rt::portable {

extern "C" __global__ void __launch_bounds__(kThreads, 8 / size_of(kInput))
    fp8rt_cast_long_rows(const CastLongRowsParams params) {
  const RowTeams& teams = params.teams;
  Segment(teams, row_in_group(teams, blockIdx.x), 0).prefetch_first(params.x);
  follow_previous_kernel();
  RowWriter writer(params.result, teams, false);
  for (i64 group = blockIdx.x; group < teams.groups; group += gridDim.x) {
    const i64 row = row_in_group(teams, group);
    for_each_segment(teams, row, [&](const Segment& segment, int index) {
      Inputs vectors;
      segment.stream(vectors, params.x);
      writer.put(vectors, segment, index);
    });
    writer.end_row(row);
  }
}

}  // namespace fp8rt::portable
