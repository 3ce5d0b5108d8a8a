// Quantizes a tensor, or two, into outputs of both orientations, in one launch that also finds
// whatever amaxes the scales need.
#include "common/dependent_launch.cuh"
#include "portable/fragment_scales.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
constexpr DType kFormat = DType{FP8RT_FORMAT};
using Input = Fragment<size_of(kInput)>;
using Cache = SharedFragments<size_of(kInput)>;

#if FP8RT_ROWWISE
using Scaling = PerRow<kInput, kFormat>;
#else
using Scaling = PerTensor<kInput, kFormat>;
#endif

/// Every vector is aligned and lies wholly inside or outside, which saves registers.
constexpr bool kAligned = FP8RT_ALIGNED;
/// With one, its arguments are at fixed places, which saves a short launch a tenth of its time.
constexpr int kJobs = FP8RT_JOBS;

/// Of this thread's fragment, which may lie below the matrix.
FP8RT_DEVICE Place place_of(const Strips& strips, u32 tile) {
  const u32 fragment = tile * blockDim.x + threadIdx.x;
  const u32 line = fragment >> strips.log2_width;
  const u32 strip = line >> strips.log2_height;
  const u32 lane = fragment - (line << strips.log2_width);
  const i64 down = line + ((strip / strips.across - strip) << strips.log2_height);
  const i64 left = strip % strips.across << strips.log2_width;
  // One return: NVRTC 13.0 can loop for ever over a choice between two structs.
  const bool square = strips.square != 0;
  return {square ? down * kVectorLength : down,
          ((square ? left : left * kVectorLength) + lane) * kVectorLength, square ? 1 : 0,
          square ? 0 : kVectorLength << strips.log2_width};
}

/// How many of a fragment's vectors lie inside an aligned matrix, if not all do.
FP8RT_DEVICE int vectors_inside(const View& view, const Place& place) {
  if (!view.contains(place.row, place.col)) return 0;
  constexpr i64 kEnough = 1 << 20;
  if (place.row_step != 0) return min(view.rows - place.row, kEnough);
  const int last = static_cast<int>(min(view.cols - place.col, kEnough)) - 1;
  return (last >> log2_of(place.col_step)) + 1;
}

FP8RT_DEVICE void load(Input& values, const FragmentJob& job, const Place& place,
                       [[maybe_unused]] bool is_last_use = false) {
#if FP8RT_ALIGNED
  const Stride<Values<kInput>, kVectorLength> stride(job.x, place);
  const int count = vectors_inside(job.x, place);
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) values[i] = {};
  if (is_last_use) {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      if (i < count) load_for_last_time(values[i], stride[i]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    if (i < count) values[i] = global<Values<kInput>>(stride[i]);
  }
#else
  load_vectors(values, job.x, place, job.x_wraps);
#endif
}

FP8RT_DEVICE void prefetch(const FragmentJob& job, const Place& place) {
  if constexpr (kAligned) {
    // With the same arithmetic as `load`, which then need not repeat it after the wait.
    const int i = threadIdx.x % kVectorLength;
    const Stride<Values<kInput>, kVectorLength> stride(job.x, place);
    if (i < vectors_inside(job.x, place)) fp8rt::prefetch(stride[i]);
  } else {
    prefetch_vectors<Values<kInput>, kVectorLength>(job.x, place);
  }
}

/// For the first read of a fragment. A block that repeats another's work writes the same sums.
FP8RT_DEVICE void admit(Input& values, const FragmentJob& job, const Place& place) {
  if (job.sums.rows != 0) sum_columns<kInput, kStripWidth>(values, place, job.sums);
  infinities_to_nan<kInput>(values);
}

FP8RT_DEVICE void store(const Fragment<1>& codes, const View& out, const Place& place) {
  if constexpr (kAligned) {
    const Stride<Vector<1>, kVectorLength> stride(out, place);
    const int count = vectors_inside(out, place);
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      if (i < count) global<Vector<1>>(stride[i]) = codes[i];
    }
  } else {
    store_vectors(codes, out, place);
  }
}

FP8RT_DEVICE void cast(Input& values, const Scaling& scaling, const FragmentJob& job,
                       const Place& place) {
  scaling.encode(values, place, [&](const Fragment<1>& codes, int output) {
    if (output == 0) {
      store(codes, job.codes[0], place);
    } else {
      Fragment<1> columns;
      transpose(codes, columns);
      store(columns, job.codes[1], {place.col, place.row, 1, 0});
    }
  });
}

/// Leaves the block's last tile in `values`, and `place` at it. The first may be there already.
FP8RT_DEVICE void reduce(Input& values, Place& place, bool is_loaded, Scaling& scaling,
                         TileScheduler& scheduler, const FragmentJob& job) {
  scaling.set_up(scheduler);
  for (;; is_loaded = false) {
    scheduler.request();
    if (!is_loaded) {
      place = place_of(job.strips, scheduler.tile());
      load(values, job, place, job.crowds_l2 && !scheduler.is_streamed());
    }
    scaling.wait_for_setup(scheduler);
    const bool has_next = scheduler.advance();
    admit(values, job, place);
    scaling.observe(values, place);
    if (!has_next) {
      // Any sooner, and what the next launch prefetches would compete with x.
      allow_next_kernel();
      if (scaling.settle(scheduler)) return;
    }
    if (scheduler.is_cached()) Cache::put(values, scheduler.slot());
  }
}

FP8RT_DEVICE void quantize(const CastFragmentsParams& params, int index, u32 block,
                           const Peers& peers) {
  const FragmentJob& job = params.jobs[index];
  TileScheduler scheduler(
      job.schedule, block, params.counters, index,
      reinterpret_cast<u16*>(dynamic_shared + params.cache_bytes / kAccessBytes));
  const bool has_own_tile = !FP8RT_ROWWISE && job.schedule.block_per_tile;
  Place place = place_of(job.strips, has_own_tile ? block : scheduler.tile());
  prefetch(job, place);
  if (!FP8RT_ROWWISE) prefetch_replay_counter(job.scaler);
  wait_for_previous_kernel();
  if (has_own_tile) allow_next_kernel();

  // An early load hides the wait for the scaler and the counters.
  const bool knows_tile = kAligned && !FP8RT_ROWWISE && scheduler.knows_first_tile();
  const DelayedState state(job.scaler);
  Input values;
  if (knows_tile || (kAligned && has_own_tile)) load(values, job, place);
  Scaling scaling(job, state, peers);
  const bool is_alone = has_own_tile && scaling.settle_alone();
  const bool records = is_alone && job.scaler.source == ScaleSource::delayed;
  if (is_alone && kAligned) {
    admit(values, job, place);
    if (records) scaling.observe(values, place);
    cast(values, scaling, job, place);
    return scaling.finish();
  }
  if (!is_alone) {
    if (!scheduler.start()) return;
    reduce(values, place, knows_tile, scaling, scheduler, job);
    scaling.load_amaxes(place);
  }

  // Misaligned accesses are slow to compile, so there a block that is alone takes this loop too.
  const bool loads_own = !kAligned && is_alone;
  for (bool in_hand = !loads_own;; in_hand = true) {
    if (in_hand) {
      cast(values, scaling, job, place);
      if (loads_own || !scheduler.next_to_cast()) break;
      place = place_of(job.strips, scheduler.tile());
    }
    scaling.load_amaxes(place);
    if (scheduler.is_cached()) {
      Cache::take(values, scheduler.slot());
    } else {
      load(values, job, place);
      if (loads_own) {
        admit(values, job, place);
      } else {
        infinities_to_nan<kInput>(values);
      }
      if (loads_own && records) scaling.observe(values, place);
    }
  }
  scaling.finish();
  if (!loads_own) scheduler.finish();
}

extern "C" __global__ void __launch_bounds__(resident_threads(kInput, kFormat, FP8RT_ROWWISE,
                                                              kAligned),
                                             1)
    fp8rt_cast_fragments(const FP8RT_GRID_CONSTANT CastFragmentsParams params) {
  const int index = kJobs == 2 && blockIdx.x >= params.jobs[0].schedule.launched() ? 1 : 0;
  const FragmentJob& job = params.jobs[index];
  const u32 block = blockIdx.x - index * params.jobs[0].schedule.launched();
  const Peers peers{block == 0, job.schedule.launched()};
  quantize(params, index, block, peers);
  if (!FP8RT_ROWWISE) count_replay(job.scaler, peers);
}

}  // namespace fp8rt::portable
