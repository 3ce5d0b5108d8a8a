#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

void check_operands(const Quantized& a, const Quantized& b) {
  check_fp8("a", a.codes);
  check_fp8("b", b.codes);
  if (a.codes.cols != b.codes.rows) {
    invalid("a is ", a.codes, " and b is ", b.codes, ", but a's columns must equal b's rows");
  }
  check_product_sizes("a", a.codes, "b", b.codes);
  if (is_fnuz(a.codes.dtype) != is_fnuz(b.codes.dtype)) {
    unsupported("a is ", a.codes.dtype, " and b is ", b.codes.dtype,
                ", but both must be OCP formats or both fnuz; quantize them to one family");
  }
  if (a.block.across == 1) {
    unsupported("a has ", a.block, " blocks, whose scale changes with every step along K; ",
                "quantize a with tensor, row, 1x128 or 128x128 blocks");
  }
  if (b.block.down == 1) {
    unsupported("b has ", b.block, " blocks, whose scale changes with every step along K; ",
                "quantize b with tensor, column, 128x1 or 128x128 blocks, or quantize the ",
                "weight [N, K] by rows and pass its transposed view");
  }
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

void add_with_fp8_output(Call& call, Matmul step, const ScalerView& scaler, const Quantized& out) {
  step.fused = FusedOutput{scaler, out.scales, out.block};
  if (!out.codes.empty() && call.backend().fuses(step)) {
    call.add(std::move(step));
    return;
  }
  step.fused.reset();
  const Matrix exact = step.out = call.scratch().take_matrix(DType::float32, step.m(), step.n());
  if (!exact.empty()) call.add(std::move(step));
  call.add(Quantize{scaler, exact, {out}});
}

}  // namespace

void check_matmul(const Quantized& a, const Quantized& b, const Quantized& out,
                  const MatmulOptions& options) {
  check_operands(a, b);
  check_output(out, options);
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
              .config = std::string(options.config)};
  check_size("out", step.out, step.m(), step.n(), "a's rows by b's columns");
  call.use("a", a, Access::read);
  call.use("b", b, Access::read);
  if (options.bias != nullptr) {
    step.bias = options.bias->matrix();
    check_real("bias", *step.bias);
    check_size("bias", *step.bias, 1, step.n(), "with a value for each of b's columns");
    call.use("bias", *options.bias, Access::read);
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
