// Comes before a matmul over ragged groups. It lists their shares, and writes the zeros of the
// outputs that no tile will cover.
#include "mma/groups.h"
#include "portable/ragged.cuh"

namespace fp8rt::mma {

using portable::entry_of;
using portable::GroupBounds;

/// The columns in a slot of a padded transpose.
constexpr int kSlot = 128;

/// Combines the values of the threads before this one. 0 changes nothing.
template <class Combine>
FP8RT_DEVICE i32 exclusive_scan(i32 value, Combine combine) {
  __shared__ i32 values[kListingThreads];
  const int own = threadIdx.x;
  for (int apart = 1; apart <= kListingThreads; apart *= 2) {
    sync_block();
    values[own] = value;
    sync_block();
    if (own >= apart) value = combine(values[own - apart], value);
  }
  return own > 0 ? values[own - 1] : 0;
}

/// For one block, each of whose threads takes a run of groups.
FP8RT_DEVICE void list_shares(const ListSharesParams& params) {
  const MatmulGroups& groups = params.groups;
  const u32 run = ceil_div(static_cast<u32>(groups.count), kListingThreads);
  const u32 first = threadIdx.x * run;
  const u32 last = min(first + run, static_cast<u32>(groups.count));
  const auto end_of = [&](u32 group, i32 start) {
    return min(max(start, entry_of(groups.ends, group)), groups.rows);
  };
  i32 furthest = 0;
  for (u32 group = first; group < last; ++group) furthest = end_of(group, furthest);
  const i32 first_start = exclusive_scan(furthest, [](i32 a, i32 b) { return max(a, b); });

  const bool by_k = groups.ragged == Ragged::k;
  const auto for_each_used = [&](auto work) {
    i32 start = first_start;
    for (u32 group = first; group < last; ++group) {
      const i32 end = end_of(group, start);
      const i32 size = min(end - start, groups.counts != 0 ? entry_of(groups.counts, group) : end);
      if (size > 0) work(group, start, size, by_k ? 1 : ceil_div(size, params.tile_rows));
      start = end;
    }
  };
  i32 count = 0;
  for_each_used([&](i32, i32, i32, i32 shares) { count += shares; });
  i32 next = exclusive_scan(count, [](i32 a, i32 b) { return a + b; });
  if (threadIdx.x == kListingThreads - 1) global<i32>(params.table.count()) = next + count;

  for_each_used([&](i32 group, i32 start, i32 size, i32 shares) {
    for (i32 i = 0; i < shares; ++i) {
      const i32 above = i * params.tile_rows;
      global<Share>(params.table.at(next++)) =
          by_k ? Share{group, (start / kSlot + group) * kSlot, round_up(size, kSlot)}
               : Share{group, start + above, min(size - above, params.tile_rows)};
    }
  });
}

/// This block is `part` of the `parts` whose warps take the rows in turn.
FP8RT_DEVICE void clear_rows(const ListSharesParams& params, Address matrix, i64 first, i64 end,
                             u32 part, u32 parts) {
  struct alignas(16) Zeros {
    u32 words[4];
  };
  constexpr int kWarps = kListingThreads / kWarpSize;
  const i64 lane = threadIdx.x % kWarpSize;
  const i64 in_vectors = params.aligned ? params.width_bytes / 16 * 16 : 0;
  for (i64 row = first + part * kWarps + threadIdx.x / kWarpSize; row < end;
       row += parts * kWarps) {
    const Address start = matrix + row * params.row_bytes;
    for (i64 byte = lane * 16; byte < in_vectors; byte += kWarpSize * 16) {
      global<Zeros>(start + byte) = {};
    }
    for (i64 byte = in_vectors + lane * 2; byte < params.width_bytes; byte += kWarpSize * 2) {
      global<u16>(start + byte) = 0;
    }
  }
}

FP8RT_DEVICE void clear_unused(const ListSharesParams& params) {
  const MatmulGroups& groups = params.groups;
  const portable::RaggedGroups ragged{groups.ends, groups.counts, groups.count, groups.rows};
  const bool by_k = groups.ragged == Ragged::k;
  if (!by_k) {
    const i32 end = portable::bounds_of(ragged, groups.count - 1).end;
    clear_rows(params, params.out, end, groups.rows, blockIdx.x, gridDim.x);
    if (groups.counts == 0) return;
  }
  const u32 part = blockIdx.x % params.parts;
  for (u32 group = blockIdx.x / params.parts; group < groups.count;
       group += gridDim.x / params.parts) {
    const GroupBounds bounds = portable::bounds_of(ragged, group);
    if (!by_k) {
      clear_rows(params, params.out, bounds.used, bounds.end, part, params.parts);
    } else if (bounds.used == bounds.start) {
      const Address matrix = params.out + group * params.matrix_bytes;
      clear_rows(params, matrix, 0, params.out_rows, part, params.parts);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kListingThreads)
    fp8rt_list_shares(const ListSharesParams params) {
  portable::follow_previous_kernel();
  if (blockIdx.x == 0) list_shares(params);
  if (params.groups.clears) clear_unused(params);
}

}  // namespace fp8rt::mma
