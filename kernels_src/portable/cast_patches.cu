// Quantizes a tensor with one scale, or two such tensors, into outputs of both orientations.
//
// With a known scale, each thread casts its patches from first to last. Otherwise it first reads
// them from last to first, for the amax: the end of x was written last, and is likeliest to be in
// the cache. The first patch then waits in registers, and the last few in shared memory. Those in
// between are read again, beginning with the ones that the cache still holds.
#include "common/dependent_launch.cuh"
#include "portable/meeting.cuh"
#include "portable/patch.cuh"
#include "portable/scaling.cuh"
#include "portable/values.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Patch<size_of(kInput)>;

/// Every patch is aligned and lies wholly inside or outside. That takes half the registers, which
/// leaves room for the next launch to start and prefetch while this one works.
constexpr bool kWholePatches = FP8RT_WHOLE;
/// With one, its arguments are at fixed places, which saves a short launch a tenth of its time.
constexpr int kJobs = FP8RT_JOBS;

/// May lie below the matrix.
FP8RT_DEVICE Place place_of(const PatchJob& job, u32 block, int turn) {
  const Strips& strips = job.strips;
  const u32 patch = (turn * job.blocks + block) * blockDim.x + threadIdx.x;
  const u32 line = patch >> strips.log2_width;
  const u32 strip = line >> strips.log2_height;
  const u32 lane = patch - (line << strips.log2_width);
  const i64 down = line + ((strip / strips.across - strip) << strips.log2_height);
  const i64 left = strip % strips.across << strips.log2_width;
  // One return: NVRTC 13.0 can loop for ever over a choice between two structs.
  const bool square = strips.square != 0;
  return {square ? down * kRunLength : down,
          ((square ? left : left * kRunLength) + lane) * kRunLength, square ? 1 : 0,
          square ? 0 : kRunLength << strips.log2_width};
}

FP8RT_DEVICE void load(Input& patch, const PatchJob& job, const Place& place) {
  if constexpr (kWholePatches) {
    const Stride<Values<kInput>, kRunLength> stride(job.x, place);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      patch[i] = {};
      if (job.x.contains(place.row, place.col)) patch[i] = global<Values<kInput>>(stride[i]);
    }
  } else {
    load_runs(patch, job.x, place, job.x_wraps);
  }
  spoil_infinities<kInput>(patch);
}

FP8RT_DEVICE void store(const Patch<1>& codes, const View& out, const Place& place) {
  if constexpr (kWholePatches) {
    if (!out.contains(place.row, place.col)) return;
    const Stride<Run<1>, kRunLength> stride(out, place);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) global<Run<1>>(stride[i]) = codes[i];
  } else {
    store_runs(codes, out, place);
  }
}

FP8RT_DEVICE void write(Input& patch, float multiplier, const PatchJob& job, const Place& place) {
  if (job.scaler.overflow_to_nan) spoil_overflows<kInput, kFormat>(patch, multiplier);
  Patch<1> codes;
  encode_runs<kInput, kFormat>(patch, multiplier, codes);
  if (job.by_rows.rows != 0) store(codes, job.by_rows, place);
  if (job.by_columns.rows != 0) {
    Patch<1> columns;
    transpose(codes, columns);
    store(columns, job.by_columns, {place.col, place.row, 1, 0});
  }
}

/// A grid meets as a whole, so one unseeded scaler takes both of its jobs the long way.
FP8RT_DEVICE float partner_multiplier(const CastPatchesParams& params, bool is_second) {
  const CastScaler& scaler = params.jobs[is_second ? 0 : 1].scaler;
  if (kJobs == 1 || scaler.source != ScaleSource::delayed) return 1;
  return (&global<float>(scaler.state))[kStateMultiplier];
}

extern "C" __global__ void __launch_bounds__(kPatchThreads, kWholePatches ? 2 : 1)
    fp8rt_cast_patches(const FP8RT_GRID_CONSTANT CastPatchesParams params) {
  const bool is_second = kJobs == 2 && blockIdx.x >= params.jobs[0].blocks;
  const PatchJob& job = params.jobs[is_second ? 1 : 0];
  const u32 block = blockIdx.x - (is_second ? params.jobs[0].blocks : 0);
  const int last = job.turns - 1;
  const bool can_meet = params.venue != Venue::none;
  const bool is_dynamic = can_meet && job.scaler.source == ScaleSource::tensor;
  int step = is_dynamic ? -last : 0;
  prefetch_runs<Values<kInput>, kRunLength>(job.x, place_of(job, block, -step));
  // Beside a grid that has to meet, an early successor costs more than it gains.
  if (kWholePatches && kJobs == 1 && !is_dynamic) allow_next_kernel();
  wait_for_previous_kernel();

  TensorScale scale(job.scaler);
  const float partner = partner_multiplier(params, is_second);
  Meeting meeting(job.scales[0], /*leads=*/block == 0);
  if (is_dynamic) meeting.open(params.venue);

  float amax = 0;
#pragma unroll 1
  for (; step <= last; ++step) {
    const int turn = max(step, -step);
    const int slot = last - turn;
    const Place place = place_of(job, block, turn);
    // Any sooner, and what the next launch prefetches could leave the cache again.
    if (step == last) allow_next_kernel();
    // Warps that share the lines of a transposed output must not drift apart.
    if (step > 0 && slot >= job.kept && job.by_columns.rows != 0) sync_block();

    Input patch;
    if (step > 0 && slot < job.kept) {
      Shelf<size_of(kInput)>::take(patch, slot);
    } else {
      load(patch, job, place);
      amax = fmaxf(amax, amax_of<kInput, kRunLength>(patch));
    }
    if (step < 0) {
      if (slot < job.kept) Shelf<size_of(kInput)>::put(patch, slot);
      continue;
    }
    if (step == 0) {
      if (can_meet && !meeting.is_open() && (scale.needs_amax() || partner == 0)) {
        // A scaler turns out to be unseeded, so begin again as a dynamic one does.
        meeting.open(params.venue);
        step = -last - 1;
        continue;
      }
      const bool meets = meeting.is_open() || scale.needs_amax();
      scale.settle(meets ? meeting.largest(can_meet ? amax : scale.given_amax()) : 0);
    }
    write(patch, scale.multiplier(), job, place);
  }

  if (scale.records()) scale.record(amax);
  if (meeting.close()) global<float>(job.scales[0]) = global<float>(job.scales[1]) = scale.scale();
}

}  // namespace fp8rt::portable
