// Mends the totals that block scales spoil when their product leaves float32's range. The main loop
// has no time for a branch, so it only notes the range of the scales. In that rare case the totals
// that may be wrong are summed again here, slowly, from global memory.
#pragma once

#include "sm90/producer.cuh"

namespace fp8rt::sm90 {

/// The dot product of `count` codes of each operand, from addresses that are multiples of 16.
FP8RT_DEVICE float dot_product(Address lhs, Address rhs, int count) {
  float sum = 0;
  const auto add_pair = [&](u16 lhs_codes, u16 rhs_codes) {
    u32 left;
    u32 right;
    asm("cvt.rn.f16x2" FP8RT_LHS_NAME "x2 %0, %1;" : "=r"(left) : "h"(lhs_codes));
    asm("cvt.rn.f16x2" FP8RT_RHS_NAME "x2 %0, %1;" : "=r"(right) : "h"(rhs_codes));
    sum = fmaf(convert_from_float16(left), convert_from_float16(right), sum);
    sum = fmaf(convert_from_float16(left >> 16), convert_from_float16(right >> 16), sum);
  };
  int k = 0;
#pragma unroll 1
  for (; k + 8 <= count; k += 8) {
    const u64 left = global<u64>(lhs + k);
    const u64 right = global<u64>(rhs + k);
#pragma unroll
    for (int bit = 0; bit < 64; bit += 16) add_pair(left >> bit, right >> bit);
  }
#pragma unroll 1
  for (; k < count; ++k) add_pair(global<u8>(lhs + k), global<u8>(rhs + k));
  return sum;
}

/// It depends on this element's own operands alone, so no row's bits depend on another's.
FP8RT_DEVICE float repaired(float total, const MatmulParams& params, Origin origin, int row,
                            int col, StepRange steps) {
  // What underflow can lose lies far below the last bit of this.
  const bool is_sound = fabsf(total) >= 0x1p-80F && fabsf(total) < float_of(kInfinityBits);
  if (is_sound || row >= lhs_end(params, origin) || col >= params.rhs().rows) return total;
  const auto scale = [&](auto side, int index, int step) {
    return global<float>(side.scale_address(origin, index) +
                         scale_block(step) * side.operand.scale_k_bytes);
  };
  bool left_range = false;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step) {
    left_range |= ScaleRange()
                      .add(fabsf(scale(Lhs(params), row, step)))
                      .may_leave_range(ScaleRange().add(fabsf(scale(Rhs(params), col, step))));
  }
  if (!left_range) return total;

  const auto codes = [&](Side side, int index) {
    return side.operand.codes + origin.group * side.grouped.code_bytes +
           index * side.operand.row_bytes;
  };
  total = 0;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step) {
    const int k = step * kDepth;
    const float sum = dot_product(codes(Lhs(params), row) + k, codes(Rhs(params), col) + k,
                                  min(kDepth, params.k - k));
    total =
        scaled_sum<true>(sum, scale(Lhs(params), row, step), scale(Rhs(params), col, step), total);
  }
  return total;
}

FP8RT_DEVICE void repair(Totals& totals, const MatmulParams& params, Consumer consumer,
                         WorkTile tile) {
  constexpr int kCount = kCols / 2;
  // Registers cannot be indexed, so the totals take turns at the front.
#pragma unroll 1
  for (int turn = 0; turn < kFragments * kCount; ++turn) {
    const Origin origin = tile.origin();
    const float first = repaired(totals[0][0], params, origin,
                                 origin.row + consumer.row(turn / kCount, turn % kCount),
                                 origin.col + Consumer::col(turn % kCount), tile.steps());
    for_each_total([&](int fragment, int index) {
      const int next = fragment * kCount + index + 1;
      totals[fragment][index] =
          next < kFragments * kCount ? totals[next / kCount][next % kCount] : first;
    });
  }
  __syncwarp();
}

}  // namespace fp8rt::sm90
