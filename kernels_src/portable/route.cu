// Sorts pairs by their experts. The sort is stable and has no atomics, so its result is always the
// same. A pair whose id names no expert gets no row.
#include "portable/ragged.cuh"

namespace fp8rt::portable {

FP8RT_DEVICE u32 pairs_of(const RouteParams& params) {
  return params.routes.tokens * params.routes.top_k;
}

/// A pair's expert, or else the number of experts, which sorts last.
FP8RT_DEVICE u32 key_of(const RouteParams& params, u32 pair) {
  if (pair >= pairs_of(params)) return params.experts;
  const u32 token = pair / params.routes.top_k;
  const u32 choice = pair % params.routes.top_k;
  const i64 id = params.ids_are_wide ? global<i64>(params.ids.at<sizeof(i64)>(token, choice))
                                     : global<i32>(params.ids.at<sizeof(i32)>(token, choice));
  return id >= 0 && id < params.experts ? id : params.experts;
}

FP8RT_DEVICE u32 shuffle_count(u32 count, int mask) {
  return bits_of(shuffle_xor(float_of(count), mask));
}

/// Every block reads all the keys. A pair's row is the number of pairs that sort before it, and an
/// expert's end is that of a pair that would come last among its own.
FP8RT_DEVICE void sort_few(const RouteParams& params) {
  __shared__ u32 keys[kFewPairs];
  const u32 pairs = pairs_of(params);
#pragma unroll 4
  for (u32 pair = threadIdx.x; pair < pairs; pair += kThreads) keys[pair] = key_of(params, pair);
  sync_block();

  constexpr u32 kItems = kThreads / kLanesOfPair;
  const u32 items = pairs + params.experts;
  for (u32 first = blockIdx.x * kItems; first < items; first += gridDim.x * kItems) {
    const u32 item = first + threadIdx.x / kLanesOfPair;
    const u32 key = item < pairs ? keys[item] : item - pairs;
    u32 row = 0;
#pragma unroll 4
    for (u32 other = threadIdx.x % kLanesOfPair; other < pairs; other += kLanesOfPair) {
      row += keys[other] < key + (other < item ? 1 : 0) ? 1 : 0;
    }
#pragma unroll
    for (int mask = kLanesOfPair / 2; mask > 0; mask /= 2) row += shuffle_count(row, mask);
    if (threadIdx.x % kLanesOfPair != 0) continue;
    if (item >= pairs) {
      if (item < items) entry_of(params.ends, key) = row;
    } else if (key == params.experts) {
      entry_of(params.routes.rows, item) = -1;
    } else {
      entry_of(params.routes.rows, item) = row;
      entry_of(params.routes.pairs, row) = item;
    }
  }
}

FP8RT_DEVICE i32& count_of(const RouteParams& params, u32 expert, u32 chunk) {
  return entry_of(params.counts, i64{expert} * params.chunks + chunk);
}

FP8RT_DEVICE i32& total_of(const RouteParams& params, u32 expert) {
  return count_of(params, params.experts, expert);
}

/// Counts each expert's pairs in this block's chunk, and leaves each pair's rank among them as its
/// row. The counts lie in global memory, which has room for any number of experts.
FP8RT_DEVICE void count_chunk(const RouteParams& params) {
  alignas(kAccessBytes) __shared__ u32 keys[kThreads];
  for (u32 expert = threadIdx.x; expert < params.experts; expert += kThreads) {
    count_of(params, expert, blockIdx.x) = 0;
  }
  const u32 first = blockIdx.x * params.pairs_of_chunk;
  for (u32 done = 0; done < params.pairs_of_chunk; done += kThreads) {
    const u32 pair = first + done + threadIdx.x;
    const u32 key = keys[threadIdx.x] = key_of(params, pair);
    sync_block();
    const bool is_routed = key != params.experts;
    const u32 earlier = is_routed ? count_of(params, key, blockIdx.x) : 0;
    u32 before = 0;
    u32 equal = 0;
#pragma unroll 16
    for (u32 other = 0; other < kThreads; ++other) {
      if (keys[other] != key) continue;
      ++equal;
      if (other < threadIdx.x) ++before;
    }
    sync_block();
    if (is_routed && before == 0) count_of(params, key, blockIdx.x) = earlier + equal;
    if (pair < pairs_of(params)) {
      entry_of(params.routes.rows, pair) = is_routed ? static_cast<i32>(earlier + before) : -1;
    }
  }
}

/// Calls `put(i, sum, value)` with the sum of `get(0)` to `get(i - 1)`, for each i below `count`.
/// Returns the sum of all.
template <class Get, class Put>
FP8RT_DEVICE u32 scan(u32 count, Get get, Put put) {
  __shared__ u32 of_warps[kThreads / kWarpSize];
  u32 total = 0;
  for (u32 first = 0; first < count; first += kThreads) {
    const u32 index = first + threadIdx.x;
    const u32 value = index < count ? get(index) : 0;
    u32 sum = total;
    u32 of_lanes = value;
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      const u32 of_others = shuffle_count(of_lanes, mask);
      if ((threadIdx.x & mask) != 0) sum += of_others;
      of_lanes += of_others;
    }
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_lanes;
    sync_block();
#pragma unroll
    for (u32 warp = 0; warp < kThreads / kWarpSize; ++warp) {
      if (warp < threadIdx.x / kWarpSize) sum += of_warps[warp];
      total += of_warps[warp];
    }
    if (index < count) put(index, sum, value);
    sync_block();
  }
  return total;
}

/// Replaces each count with the sum of its expert's counts in earlier chunks.
FP8RT_DEVICE void scan_chunks(const RouteParams& params) {
  for (u32 expert = blockIdx.x; expert < params.experts; expert += gridDim.x) {
    const u32 total = scan(
        params.chunks, [&](u32 chunk) { return count_of(params, expert, chunk); },
        [&](u32 chunk, u32 sum, u32) { count_of(params, expert, chunk) = sum; });
    if (threadIdx.x == 0) total_of(params, expert) = total;
  }
}

FP8RT_DEVICE void place_chunk(const RouteParams& params) {
  scan(
      params.experts, [&](u32 expert) { return total_of(params, expert); },
      [&](u32 expert, u32 start, u32 total) {
        count_of(params, expert, blockIdx.x) += start;
        if (blockIdx.x == 0) entry_of(params.ends, expert) = start + total;
      });
  const u32 first = blockIdx.x * params.pairs_of_chunk;
  for (u32 done = threadIdx.x; done < params.pairs_of_chunk; done += kThreads) {
    const u32 pair = first + done;
    const u32 key = key_of(params, pair);
    if (key == params.experts) continue;
    const i32 row = entry_of(params.routes.rows, pair) += count_of(params, key, blockIdx.x);
    entry_of(params.routes.pairs, row) = pair;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) fp8rt_route(const RouteParams params) {
  follow_previous_kernel();
  // Testing bits keeps the compiler from making a jump table.
  const auto is = [&](RoutePass pass) {
    return (static_cast<u32>(params.pass) & static_cast<u32>(pass)) != 0;
  };
  if (is(RoutePass::few)) sort_few(params);
  if (is(RoutePass::count)) count_chunk(params);
  if (is(RoutePass::scan)) scan_chunks(params);
  if (is(RoutePass::place)) place_chunk(params);
}

}  // namespace fp8rt::portable
