// What finishes a tile: its bias, its scales where they are constant along K, and the scaling of an
// FP8 output. A producer warp brings the first two to shared memory.
#pragma once

#include "common/convert.cuh"
#include "sm90/producer.cuh"

namespace fp8rt::sm90 {

FP8RT_DEVICE bool has_bias_by_row(const Output& out) {
  return kSplit ? out.bias_by_row : kTransposed;
}

/// Where there is no bias, -0 changes no value. Past the edge, NaN keeps results out of an amax.
FP8RT_DEVICE void load_bias(float* to, const MatmulParams& params, Origin origin) {
  const Output& out = params.out;
  const bool by_row = has_bias_by_row(out);
  const int first = by_row ? origin.row : origin.col;
  const int end = by_row ? params.lhs.rows : params.rhs.rows;
  // The split schedule adds its partials afterwards, so only its first block adds the bias.
  const bool adds = out.bias_address != 0 && (!kSplit || cluster_rank() == 0);
#pragma unroll 2
  for (int index = lane(); index < kLongerSide; index += kWarpSize) {
    const Address from = out.bias_address + (first + index) * out.bias_bytes;
    const bool inside = first + index < end;
    to[index] = !inside ? float_of(kNanBits) : adds ? load_real(from, out.bias_dtype) : -0.0F;
  }
}

/// `count` is how many tiles came before.
FP8RT_DEVICE void load_scale_bias(const MatmulParams& params, Origin origin, u32 count) {
  const Barriers barriers(params.layout);
  const int team = count % kTeams;
  barrier_wait(barriers.epilogue_empty(team), count / kTeams % 2 ^ 1);
  if constexpr (!kScalesAlongK) {
    const SharedAddress scales = shared_address(tile_scales(params.layout, team));
    copy_scales(scales, Lhs(params), origin, 0);
    copy_scales(scales, Rhs(params), origin, 0);
  }
  load_bias(tile_bias(params.layout, team), params, origin);
  if constexpr (!kScalesAlongK) {
    wait_for_words();
    __syncwarp();
    ScaleRange range;
    add_share<kRows + kCols>(range, shared_address(tile_scales(params.layout, team)));
    const bool extreme = __any_sync(~0U, range.is_extreme());
    if (lane() == 0) has_extreme_scale(params.layout, team) = extreme;
  }
  barrier_arrive(barriers.epilogue_full(team));
}

/// Two tensor scales, in the kernels that apply them as one number.
class UniformScale {
 public:
  FP8RT_DEVICE explicit UniformScale(const MatmulParams& params) : params_(params) {
    if constexpr (kScalesAlongK || kHasScaleBias) return;
    product_ = of(params.lhs).rest * of(params.rhs).rest;
    is_factored_ = of(params.lhs).power != 1 || of(params.rhs).power != 1;
  }

  FP8RT_DEVICE void apply(Totals& totals) const {
    if (__builtin_expect(is_factored_, false)) {
#pragma unroll 1
      for (int side = 0; side < 2; ++side)
        multiply(totals, of(side == 0 ? params_.lhs : params_.rhs).power);
    }
    multiply(totals, product_);
  }

 private:
  static FP8RT_DEVICE FactoredScale of(const Operand& operand) {
    return FactoredScale(global<float>(operand.scales));
  }

  static FP8RT_DEVICE void multiply(Totals& totals, float factor) {
    for_each_total([&](int fragment, int index) { totals[fragment][index] *= factor; });
  }

  const MatmulParams& params_;
  float product_ = 1;
  bool is_factored_ = false;
};

template <bool Careful>
FP8RT_DEVICE void scale_and_add_bias(Totals& totals, const MatmulParams& params,
                                     Consumer consumer) {
  const float* scales = tile_scales(params.layout, consumer.team());
  const float* bias = tile_bias(params.layout, consumer.team());
#pragma unroll
  for (int first = 0; first < kCols / 2; first += 4) {
    const float2 col_scales = kScalesAlongK ? float2{} : column_pair(scales + kRows, first);
    const float2 col_biases = column_pair(bias, first);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const int row = consumer.row(i / 4, i % 4);
      const float added = has_bias_by_row(params.out) ? bias[row] : of_pair(col_biases, i);
      float& total = totals[i / 4][first + i % 4];
      total = kScalesAlongK
                  ? total + added
                  : scaled_sum<Careful>(total, scales[row], of_pair(col_scales, i), added);
    }
  }
}

/// `count` is how many tiles this team has finished.
FP8RT_DEVICE void apply_scale_bias(Totals& totals, const MatmulParams& params, Consumer consumer,
                                   u32 count) {
  const Barriers barriers(params.layout);
  barrier_wait(barriers.epilogue_full(consumer.team()), count % 2);
  if (!kScalesAlongK &&
      __builtin_expect(has_extreme_scale(params.layout, consumer.team()), false)) {
    scale_and_add_bias<true>(totals, params, consumer);
  } else {
    scale_and_add_bias<false>(totals, params, consumer);
  }
  barrier_arrive(barriers.epilogue_empty(consumer.team()));
}

/// The multiplier of a static FP8 output, whose scale the grid's first thread stores.
FP8RT_DEVICE float choose_fixed_multiplier(const Output& out) {
  if (out.scaling != OutScaling::fixed) return 1;
  const float stored = global<float>(out.fixed_scale);
  const float scale = stored != 0 ? stored : out.described_scale;
  if (blockIdx.x == 0 && threadIdx.x == 0) global<float>(out.scales) = scale;
  return 1 / scale;
}

/// The multiplier for a 1x128 block of an FP8 output. With `writes`, its scale is stored.
FP8RT_DEVICE float choose_block_multiplier(const Output& out, float amax, int row, int col,
                                           bool writes) {
  const float multiplier = multiplier_for(amax, out.ceiling, out.power_of_two != 0);
  if (writes) {
    global<float>(out.scales + row * out.scale_row_bytes +
                  col / kScaleBlock * out.scale_col_bytes) = 1 / multiplier;
  }
  return multiplier;
}

/// Multiplies a result for an FP8 output, and makes it NaN wherever its code must be.
FP8RT_DEVICE float scaled_for_fp8(const Output& out, float value, float multiplier) {
  const float scaled = nan_if_infinite(value) * multiplier;
  return fabsf(scaled) > out.nan_above ? float_of(kNanBits) : scaled;
}

}  // namespace fp8rt::sm90
