// The work that a back end can be given. Steps are plain values, already validated: shapes agree,
// outputs overlap nothing, and every dtype is one that the step takes. Any matrix may be empty.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "common/activation.h"
#include "core/matrix.hpp"
#include "core/recipe.hpp"

namespace fp8rt {

/// Both outputs are in x's orientation: the second is the transposed view of the caller's
/// `out_transposed`, so its block is the first one's, transposed. Without outputs, the scaler is
/// delayed and only records. A static scaler ignores the amaxes.
struct Quantize {
  ScalerView scaler;
  Matrix x;
  std::array<std::optional<Quantized>, 2> outs;
  /// Supplied amaxes, shaped like each output's scales. With tensor or 128x128 blocks the two are
  /// the same, whichever outputs there are.
  std::array<std::optional<Matrix>, 2> amaxes;
  std::string config;        ///< Pinned by the caller, unchecked; or empty.
  bool has_partner = false;  ///< The next step is a Quantize that may run at the same time.
};

struct Dequantize {
  Quantized x;
  Matrix out;
};

struct Amax {
  Matrix x;
  Block block;
  Matrix out;
};

/// Moves bits, unless it is between two real dtypes.
struct Copy {
  Matrix x;
  Matrix out;

  bool casts() const { return is_real(x.dtype) && x.dtype != out.dtype; }
};

/// Turns e4m3fn codes and their scales, where they lie, into e4m3fnuz ones of the same values.
struct ToFnuz {
  Quantized x;
};

/// out[0, j] = the sum of x's column j, formed in float32 or better and rounded once.
struct SumRows {
  Matrix x;
  Matrix out;
  bool accumulate = false;
};

/// out[i, j] = x[i, j] * factors[0, j]. The factors are float32, and so is out, which is row-major.
struct ScaleColumns {
  Matrix x;
  Matrix factors;
  Matrix out;
};

/// out[0, j] = the scale of x's column j, or 0 if its codes are all zero.
struct LiveScales {
  Quantized x;
  Matrix out;

  /// Those of a code that are clear if it is zero. The fnuz formats have no -0.
  u8 value_bits() const { return is_fnuz(x.codes.dtype) ? 0xFF : 0x7F; }
};

/// Sets consecutive float32 values.
struct Fill {
  Address address = 0;
  i64 count = 0;
  float value = 0;
  i64 kept = -1;  ///< The index of one that stays as it is.
};

/// `count` entries on the device, or `single` when there is no table.
struct ScalerTable {
  Address table = 0;
  i64 count = 0;
  ScalerEntry single{};
};

struct Update {
  ScalerTable scalers;
  std::optional<Matrix> amaxes;  ///< 1 x count.
};

struct Gather {
  ScalerTable scalers;
  Matrix out;  ///< 1 x count.
};

/// Quantizing done by the matmul itself, into `Matmul::out`'s codes and these scales.
struct FusedOutput {
  ScalerView scaler;
  Matrix scales;
  Block block;
};

/// out[M, N] = a[M, K] @ b[N, K]^T + bias: both operands have K across, so each block is tensor,
/// row, 1x128 or 128x128. M and N are positive, and K may be 0.
struct Matmul {
  Quantized a;
  Quantized b;
  Matrix out;
  std::optional<Matrix> bias;  ///< 1 x N.
  bool accumulate = false;
  bool fast_accum = false;
  std::optional<FusedOutput> fused;  ///< Only where Backend::fuses agreed.
  std::string config;                ///< Pinned by the caller, unchecked; or empty.
  bool batch_is_k = false;           ///< It is K, and not M, that `prepare` lets shrink.

  i64 m() const { return a.codes.rows; }
  i64 n() const { return b.codes.rows; }
  i64 k() const { return a.codes.cols; }
};

/// Where one result of a norm or an activation goes. The FP8 outputs are as in Quantize, and get
/// what that step would make of the values, which a back end need not write for it.
struct Destination {
  std::optional<Matrix> values;
  ScalerView scaler;
  std::array<std::optional<Quantized>, 2> outs;

  bool has_fp8() const { return outs[0] || outs[1]; }
  /// Once it has values.
  Quantize quantizing() const { return {scaler, *values, outs}; }
};

struct Norm {
  Matrix x;  ///< Every real matrix of its shape in the step has its dtype.
  std::optional<Matrix> weight;
  std::optional<Matrix> bias;
  float epsilon = 0;
  bool centers = false;        ///< It is LayerNorm.
  bool zero_centered = false;  ///< It multiplies by 1 + weight.
};

struct NormForward {
  Norm norm;
  std::optional<Matrix> residual;
  std::optional<Matrix> sum;
  Destination y;
};

struct NormBackward {
  Norm norm;
  Matrix grad_y;
  std::optional<Matrix> grad_sum;
  Destination grad_x;
  std::array<std::optional<Matrix>, 2> sums;  ///< grad_weight and grad_bias.
  bool accumulate = false;
};

/// An activation's forward pass, or with `grad_y` its backward pass.
struct Activate {
  static constexpr size_t kY = 0;
  static constexpr size_t kGradX = 1;
  static constexpr size_t kGradUp = 2;

  Activation kind = Activation::silu;
  float clamp = 0;
  Matrix x;
  std::optional<Matrix> up;
  std::optional<Matrix> grad_y;
  std::array<Destination, 3> results;  ///< One that is not wanted is empty.
  /// The result kGradX is twice as wide, and has up's gradient as its second half.
  bool packed = false;

  /// The dtype and size of a result.
  Matrix shape_of(size_t result) const {
    return Matrix::dense(0, x.dtype, x.rows, packed && result == kGradX ? 2 * x.cols : x.cols);
  }

  /// Shaped like x, even if the gradients are packed.
  std::optional<Matrix> values_of(size_t result) const {
    if (!packed || result == kY) return results.at(result).values;
    const std::optional<Matrix>& both = results[kGradX].values;
    if (!both) return std::nullopt;
    return both->col_range(result == kGradX ? 0 : x.cols, x.cols);
  }
};

using Step =
    std::variant<Quantize, Dequantize, Amax, Copy, ToFnuz, SumRows, ScaleColumns, LiveScales, Fill,
                 Update, Gather, Matmul, NormForward, NormBackward, Activate>;

/// The steps of one call, in order.
using Steps = std::span<const Step>;

/// The step that may run at the same time as the one at `index`, or null.
inline const Quantize* partner_of(Steps steps, size_t index) {
  const auto* step = std::get_if<Quantize>(&steps[index]);
  return step != nullptr && step->has_partner ? &std::get<Quantize>(steps[index + 1]) : nullptr;
}

}  // namespace fp8rt
