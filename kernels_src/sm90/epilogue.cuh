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
  const int end = by_row ? params.lhs().rows : params.rhs().rows;
  // The split schedule adds its partials afterwards, so only its first block adds the bias.
  const bool adds = out.bias_address != 0 && (!kSplit || cluster_rank() == 0);
#pragma unroll 2
  for (int index = lane(); index < kLongerSide; index += kWarpSize) {
    const Address from = out.bias_address + (first + index) * out.bias_bytes;
    const bool inside = first + index < end;
    to[index] = !inside ? float_of(kNanBits) : adds ? load_real(from, out.bias_dtype) : -0.0F;
  }
}

/// Consumers apply what shared memory holds in rounds, and nearly every tile takes one. If it has
/// an extreme scale, two rounds that apply each side's powers come first. So that case needs no
/// second copy of the consumers' code.
class EpilogueWriter {
 public:
  FP8RT_DEVICE explicit EpilogueWriter(const MatmulParams& params) : params_(params) {}

  FP8RT_DEVICE void load(Origin origin, int team) {
    const Barriers barriers(params_.layout);
    float* bias = tile_bias(params_.layout, team);
#pragma unroll 1
    for (int round = 0;; ++round) {
      parities_ ^= 1 << team;
      barrier_wait(barriers.epilogue_empty(team), parities_ >> team & 1);
      load_bias(bias, params_, origin);
      bool has_more = false;
      if constexpr (!kScalesAlongK) {
        float* scales = tile_scales(params_.layout, team);
        if (load_scales(shared_address(scales), origin)) {
          has_more = round < 2;
          factor(scales, bias, round);
        }
        if (lane() == 0) has_more_rounds(params_.layout, team) = has_more;
      }
      barrier_arrive(barriers.epilogue_full(team));
      if (!has_more) return;
    }
  }

 private:
  /// Tells whether any is extreme.
  FP8RT_DEVICE bool load_scales(SharedAddress scales, Origin origin) const {
    copy_scales(scales, Lhs(params_), origin, 0);
    copy_scales(scales, Rhs(params_), origin, 0);
    wait_for_words();
    __syncwarp();
    ScaleRange range;
    add_share<kRows + kCols>(range, scales);
    __syncwarp();
    return __any_sync(~0U, range.is_extreme());
  }

  static FP8RT_DEVICE void factor(float* scales, float* bias, int round) {
#pragma unroll 1
    for (int index = lane(); index < kRows + kCols; index += kWarpSize) {
      const FactoredScale scale(scales[index]);
      const int own_round = index < kRows ? 0 : 1;
      scales[index] = round == 2 ? scale.rest : round == own_round ? scale.power : 1;
      if (round < 2 && index < kLongerSide) bias[index] = -0.0F;
    }
  }

  const MatmulParams& params_;
  u32 parities_ = 0;  ///< A bit for each team.
};

/// Two tensor scales, in the kernels that apply them as one number.
class UniformScale {
 public:
  FP8RT_DEVICE explicit UniformScale(const MatmulParams& params) : params_(params) {
    if constexpr (kScalesAlongK || kHasScaleBias) return;
    product_ = of(0).rest * of(1).rest;
    first_round_ = of(0).power != 1 || of(1).power != 1 ? 0 : 2;
  }

  /// In the rounds of `EpilogueWriter`.
  FP8RT_DEVICE void apply(Totals& totals) const {
    int round = first_round_;
#pragma unroll 1
    do {
      const float factor = round < 2 ? of(round).power : product_;
      for_each_total([&](int fragment, int index) { totals[fragment][index] *= factor; });
    } while (++round <= 2);
  }

 private:
  FP8RT_DEVICE FactoredScale of(int side) const {
    return FactoredScale(global<float>(params_.operands[side].scales));
  }

  const MatmulParams& params_;
  float product_ = 1;
  int first_round_ = 2;
};

FP8RT_DEVICE void apply_scale_bias(Totals& totals, const MatmulParams& params, Consumer consumer,
                                   u32& parity) {
  const Barriers barriers(params.layout);
  const float* scales = tile_scales(params.layout, consumer.team());
  const float* bias = tile_bias(params.layout, consumer.team());
  bool has_more = false;
#pragma unroll 1
  do {
    barrier_wait(barriers.epilogue_full(consumer.team()), parity);
    parity ^= 1;
    has_more = !kScalesAlongK && has_more_rounds(params.layout, consumer.team()) != 0;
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
                    : scaled_sum<false>(total, scales[row], of_pair(col_scales, i), added);
      }
    }
    barrier_arrive(barriers.epilogue_empty(consumer.team()));
  } while (has_more);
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
