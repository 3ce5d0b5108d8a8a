#include <bit>
#include <cmath>

#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

void check_operands(const Quantized& a, const Quantized& b) {
  const DType dtype = a.codes.dtype;
  if (!is_fp8(dtype) && dtype != DType::float16 && dtype != DType::bfloat16) {
    invalid("a is ", dtype, ", but must be FP8, float16 or bfloat16");
  }
  check_fp8("b", b.codes);
  if (a.codes.cols != b.codes.rows) {
    invalid("a is ", a.codes, " and b is ", b.codes, ", but a's columns must equal b's rows");
  }
  check_product_sizes("a", a.codes, "b", b.codes);
  if (is_fp8(dtype) && is_fnuz(dtype) != is_fnuz(b.codes.dtype)) {
    unsupported("a is ", dtype, " and b is ", b.codes.dtype,
                ", but both must be OCP formats or both fnuz; quantize them to one family");
  }
  if (a.block.across == 1) {
    unsupported("a has ", a.block, " blocks, whose scale changes with every step along K; ",
                "quantize a with tensor, row, 1x32, 1x128 or 128x128 blocks");
  }
  if (b.block.down == 1) {
    unsupported("b has ", b.block, " blocks, whose scale changes with every step along K; ",
                "quantize b with tensor, column, 32x1, 128x1 or 128x128 blocks, or quantize the ",
                "weight [N, K] by rows and pass its transposed view");
  }
  if (is_fp8(dtype)) check_scales_pair("a", a.block, "b", b.block);
}

void check_output(const Quantized& out, const MatmulOptions& options) {
  if (!is_fp8(out.codes.dtype)) {
    check_real("out", out.codes);
    if (options.out_scaler != nullptr) {
      invalid("out_scaler is set, but out is ", out.codes.dtype, " and not FP8");
    }
    return;
  }
  if (options.out_scaler == nullptr) {
    invalid("out is ", out.codes.dtype, ", so out_scaler must be set to choose its scales");
  }
  if (options.accumulate) {
    unsupported("accumulate is set, but out is ", out.codes.dtype,
                "; accumulate in float32 and quantize at the end");
  }
  check_scaler_serves(*options.out_scaler, "out", out);
}

/// By its bits, since the caller's floating-point mode may take a subnormal for 0.
bool is_zero(float value) { return std::bit_cast<u32>(value) << 1 == 0; }

void check_epilogue(const MatmulOptions& options) {
  // GPUs multiply the unscaled sums by it, and those must stay in float32's range.
  const float magnitude = std::abs(options.alpha);
  const bool is_moderate = magnitude >= 0x1p-32F && magnitude <= 0x1p32F;
  if (!is_moderate && !is_zero(magnitude)) {
    invalid("alpha is ", double{options.alpha},
            ", but must be 0, or from 2^-32 to 2^32 in magnitude");
  }
  if (!std::isfinite(options.beta))
    invalid("beta is ", double{options.beta}, ", but must be finite");
  if (options.accumulate && options.residual != nullptr) {
    invalid("accumulate and residual are both set, but accumulate makes out the residual");
  }
  if (options.beta != 1 && !is_zero(options.beta) && !options.accumulate &&
      options.residual == nullptr) {
    invalid("beta is ", double{options.beta},
            ", but there is no residual; set that, or accumulate");
  }
}

bool are_same_elements(const Matrix& left, const Matrix& right) {
  return left.address == right.address && left.dtype == right.dtype &&
         (left.rows <= 1 || left.row_stride == right.row_stride) &&
         (left.cols <= 1 || left.col_stride == right.col_stride);
}

void add_with_fp8_output(Call& call, Matmul step, const ScalerView& scaler, const Quantized& out) {
  step.fused = FusedOutput{scaler, out.scales, out.block};
  if (!out.codes.empty() && !step.residual && !out.block.is_mx() && call.backend().fuses(step)) {
    call.add(std::move(step));
    return;
  }
  step.fused.reset();
  const Matrix exact = step.out = call.scratch().take_matrix(DType::float32, step.m(), step.n());
  if (step.residual && step.residual->dtype != DType::float32) {
    call.add(Copy{*step.residual, exact});
    step.residual.reset();
    step.accumulate = true;
  }
  if (!exact.empty()) call.add(std::move(step));
  call.add(Quantize{scaler, exact, {out}});
}

}  // namespace

void check_scales_pair(const char* name, Block block, const char* other_name, Block other) {
  if (block.is_mx() == other.is_mx()) return;
  unsupported(name, " has ", block, " blocks and ", other_name, " has ", other,
              " blocks, but MXFP8 meets no other FP8; quantize both with 1x32 blocks along their ",
              "sum, as a layer's mx recipe does");
}

void check_matmul(const Quantized& a, const Quantized& b, const Quantized& out,
                  const MatmulOptions& options) {
  check_operands(a, b);
  check_output(out, options);
  check_epilogue(options);
}

void use_residual(Call& call, const Tensor& residual, const char* out_name, Matmul& step) {
  const Matrix& matrix = residual.matrix();
  check_real("residual", matrix);
  check_shape_is("residual", matrix, {.rows = step.out.rows, .cols = step.out.cols},
                 "the shape of the result");
  if (is_real(step.out.dtype) && matrix.dtype != step.out.dtype) {
    invalid("residual is ", matrix.dtype, " and ", out_name, " is ", step.out.dtype,
            ", but they must be the same");
  }
  step.accumulate = are_same_elements(matrix, step.out);
  if (!step.accumulate) step.residual = matrix;
  // In place, the output's declaration stands for both.
  call.use("residual", residual.context(), step.accumulate ? Matrix{} : matrix, Access::read);
}

void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const MatmulOptions& options,
            const Run& run) {
  Call call("matmul", a.context(), run);
  check_matmul(a.quantized(), b.quantized(), out.quantized(), options);
  Matmul step{.a = a.quantized(),
              .b = b.quantized().transposed(),
              .out = out.matrix(),
              .accumulate = options.accumulate,
              .fast_accum = options.fast_accum,
              .config = std::string(options.config),
              .alpha = options.alpha,
              .beta = options.beta,
              .activation = options.activation};
  check_size("out", step.out, step.m(), step.n(), "a's rows by b's columns");
  call.use("a", a, Access::read);
  call.use("b", b, Access::read);
  if (options.bias != nullptr) {
    step.bias = options.bias->matrix();
    check_real("bias", *step.bias);
    check_size("bias", *step.bias, 1, step.n(), "with a value for each of b's columns");
    call.use("bias", *options.bias, Access::read);
  }
  if (options.residual != nullptr) use_residual(call, *options.residual, "out", step);
  if (is_zero(step.beta)) {
    step.residual.reset();
    step.accumulate = false;
  }
  call.use("out", out, Access::write);

  if (options.out_scaler != nullptr) {
    add_with_fp8_output(call, std::move(step), call.use("out_scaler", *options.out_scaler),
                        out.quantized());
  } else if (!step.out.empty()) {
    call.add(std::move(step));
  }
  call.submit();
}

}  // namespace fp8rt::ops
