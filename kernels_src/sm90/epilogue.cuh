// What finishes a tile: its bias, its scales where they are constant along K, alpha and the
// activation. A producer warp brings the first two to shared memory.
#pragma once

#include "common/epilogue.cuh"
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
    const Address from = out.bias_address + origin.group * params.grouped.bias_bytes +
                         (first + index) * out.bias_bytes;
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

/// A consumer's side of `EpilogueWriter`.
template <class Body>
FP8RT_DEVICE void for_each_round(const MatmulParams& params, Consumer consumer, u32& parity,
                                 Body body) {
  const Barriers barriers(params.layout);
  bool has_more = false;
#pragma unroll 1
  do {
    barrier_wait(barriers.epilogue_full(consumer.team()), parity);
    parity ^= 1;
    has_more = !kScalesAlongK && has_more_rounds(params.layout, consumer.team()) != 0;
    body();
    barrier_arrive(barriers.epilogue_empty(consumer.team()));
  } while (has_more);
}

FP8RT_DEVICE void apply_scale_bias(Totals& totals, const MatmulParams& params, Consumer consumer,
                                   u32& parity) {
  const float* scales = tile_scales(params.layout, consumer.team());
  const float* bias = tile_bias(params.layout, consumer.team());
  for_each_round(params, consumer, parity, [&] {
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
  });
}

/// It comes before the scales that are constant along K, and so before the bias.
FP8RT_DEVICE void apply_alpha(Totals& totals, float alpha) {
  if (alpha == 1) return;
  for_each_total([&](int fragment, int index) { totals[fragment][index] *= alpha; });
}

/// Code for each activation of each total would double the kernel, and the time to compile it. So
/// quarters of the totals take turns at the front.
FP8RT_DEVICE void activate_tile(Totals& totals, const EpilogueParams& epilogue) {
  constexpr int kCount = kFragments * kCols / 2;
  constexpr int kTurns = 4;
  constexpr int kShare = kCount / kTurns;
  const auto total = [&](int i) -> float& { return totals[i / (kCols / 2)][i % (kCols / 2)]; };
#pragma unroll 1
  for (int turns = epilogue.activates ? kTurns : 0; turns > 0; --turns) {
    float front[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) front[i] = total(i);
    apply_activation(front, epilogue);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      total(i) = i + kShare < kCount ? total(i + kShare) : front[i % kShare];
    }
  }
}

}  // namespace fp8rt::sm90
