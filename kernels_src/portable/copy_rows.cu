// Copies between matrices of one orientation, whatever their pitches and alignments.
#include "portable/elementwise.h"
#include "portable/tiling.cuh"

namespace fp8rt::portable {

using Widest = Vector<FP8RT_SIZE, kAccessBytes / FP8RT_SIZE>;

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    fp8rt_copy_rows(const CopyRowsParams stack) {
  const CopyRowsParams params = stack.stacks.at(stack, blockIdx.z);
  follow_previous_kernel();
  for_each_tile(params.teams.tiles, [&](const Tile& tile) {
    const Place place = aligned_to<Widest>(params.out, place_in_team<Widest>(params.teams, tile));
    Widest vectors[kVectorsPerThread];
    load_vectors(vectors, params.x, place);
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) store_vector(vectors[i], params.out, place, i);
  });
}

}  // namespace fp8rt::portable
