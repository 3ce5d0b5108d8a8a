// Operations that convert or move one matrix.
#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

/// The block that both outputs have, each in its own orientation.
Block shared_block(const QuantizeArguments& arguments) {
  const Tensor* first = arguments.out != nullptr ? arguments.out : arguments.out_transposed;
  if (first == nullptr) return {};
  const Block block = first->quantized().block;
  if (arguments.out_transposed != nullptr) {
    check_same_block("out", block, "out_transposed", arguments.out_transposed->quantized().block);
  }
  return block;
}

Matrix use_amax(Call& call, const char* name, const Tensor& amax, const Matrix& source,
                Block block) {
  check_amaxes(name, amax.matrix(), block.count_down(source.rows), block.count_across(source.cols),
               "with a value for each block");
  call.use(name, amax, Access::read);
  return amax.matrix();
}

void use_amaxes(Call& call, const QuantizeArguments& arguments, Quantize& step) {
  const Block block = shared_block(arguments);
  const bool symmetric = block == block.transposed();
  if (arguments.amax != nullptr) {
    if (!symmetric && arguments.out == nullptr) {
      invalid("amax is set without out; with ", block,
              " blocks, out_transposed takes amax_transposed");
    }
    step.amaxes[0] = use_amax(call, "amax", *arguments.amax, step.x, block);
    if (symmetric) step.amaxes[1] = step.amaxes[0];
  }
  if (arguments.amax_transposed != nullptr) {
    if (symmetric) {
      invalid("amax_transposed is set, but with ", block, " blocks amax serves both outputs");
    }
    if (arguments.out_transposed == nullptr) invalid("amax_transposed is set without its output");
    step.amaxes[1] =
        use_amax(call, "amax_transposed", *arguments.amax_transposed, step.x.transposed(), block)
            .transposed();
  }
}

/// The low or the high words of int64 elements, since back ends move at most four bytes at a time.
Matrix words_of(const Matrix& matrix, int word) {
  return {matrix.address + word * sizeof(i32),
          DType::int32,
          matrix.rows,
          matrix.cols,
          2 * matrix.row_stride,
          2 * matrix.col_stride};
}

bool can_copy(DType from, DType to) {
  if (from == to || (is_real(from) && is_real(to))) return true;
  if (from == DType::e8m0) return to == DType::float32 || to == DType::uint8;
  return from == DType::uint8 && to == DType::e8m0;
}

void add_matrix_copy(Call& call, const Matrix& x, const Matrix& out) {
  if (x.dtype != DType::int64) {
    call.add(Copy{x, out});
    return;
  }
  for (const int word : {0, 1}) call.add(Copy{words_of(x, word), words_of(out, word)});
}

}  // namespace

void add_copy(Call& call, const Matrix& x, const Matrix& out) {
  for (const Copy& copy : {Copy{x, out}, Copy{x.transposed(), out.transposed()}}) {
    const std::optional<Matrix> from = copy.x.folded();
    const std::optional<Matrix> to = copy.out.folded();
    if (!from || !to) continue;
    add_matrix_copy(call, *from, *to);
    return;
  }
  for (i64 i = 0; i < x.matrices; ++i) add_matrix_copy(call, x.matrix(i), out.matrix(i));
}

void check_margin_suits(const char* name, const Recipe& recipe, Block block) {
  if (recipe.margin == 0 || !block.is_mx()) return;
  unsupported(name, " has a margin of ", recipe.margin, ", but MXFP8's ", block,
              " blocks take none, since their scales are rounded up");
}

void check_scaler_serves(const Scaler& scaler, const char* name, const Quantized& out) {
  const Recipe& recipe = scaler.recipe();
  if (out.codes.dtype != recipe.format) {
    invalid(name, " is ", out.codes.dtype, ", but must have the scaler's format, ", recipe.format);
  }
  if (recipe.scaling != Scaling::dynamic && !out.block.is_tensor()) {
    unsupported(name, " has ", out.block, " blocks, but a ", recipe.scaling,
                " scaler has one scale for the whole tensor; use a dynamic scaler");
  }
  check_margin_suits("the scaler", recipe, out.block);
}

Quantized use_output(Call& call, const Scaler& scaler, const char* name, const Tensor& out,
                     const Matrix& source, const char* reason) {
  check_scaler_serves(scaler, name, out.quantized());
  check_shape_is(name, out.matrix(), source, reason);
  call.use(name, out, Access::write, Form::stack);
  return out.quantized();
}

void quantize(const Scaler& scaler, const Tensor& x, const QuantizeArguments& arguments,
              const Run& run) {
  Call call("quantize", x.context(), run);
  check_real("x", x.matrix());
  call.use("x", x, Access::read);
  Quantize step{.scaler = call.use("the scaler", scaler),
                .x = x.matrix(),
                .config = std::string(arguments.config)};
  if (arguments.out != nullptr) {
    step.outs[0] = use_output(call, scaler, "out", *arguments.out, step.x, "the shape of x");
  }
  if (arguments.out_transposed != nullptr) {
    step.outs[1] = use_output(call, scaler, "out_transposed", *arguments.out_transposed,
                              step.x.transposed(), "the shape of x transposed")
                       .transposed();
  }
  use_amaxes(call, arguments, step);
  if (step.outs[0] || step.outs[1] || scaler.recipe().scaling == Scaling::delayed) call.add(step);
  call.submit();
}

void dequantize(const Tensor& x, const Tensor& out, const Run& run) {
  Call call("dequantize", x.context(), run);
  check_fp8("x", x.matrix());
  check_real("out", out.matrix());
  check_shape_is("out", out.matrix(), x.matrix(), "the shape of x");
  call.use("x", x, Access::read, Form::stack);
  call.use("out", out, Access::write, Form::stack);
  for (i64 i = 0; i < x.matrix().matrices; ++i) {
    call.add(Dequantize{x.quantized().matrix(i), out.matrix().matrix(i)});
  }
  call.submit();
}

void amax(const Tensor& x, Block block, const Tensor& out, const Run& run) {
  Call call("amax", x.context(), run);
  const Matrix& source = x.matrix();
  check_real("x", source);
  check_amaxes("out", out.matrix(), block.count_down(source.rows), block.count_across(source.cols),
               "with a value for each block");
  if (out.matrix().matrices != source.matrices) {
    invalid("x is ", source, " and out is ", out.matrix(), ", but they must have as many matrices");
  }
  call.use("x", x, Access::read, Form::stack);
  call.use("out", out, Access::write, Form::stack);
  for (i64 i = 0; i < source.matrices; ++i) {
    call.add(Amax{source.matrix(i), block, out.matrix().matrix(i)});
  }
  call.submit();
}

void copy(const Tensor& x, const Tensor& out, const Run& run) {
  Call call("copy", x.context(), run);
  const Quantized& from = x.quantized();
  const Quantized& to = out.quantized();
  const bool to_fnuz = x.dtype() == DType::e4m3fn && out.dtype() == DType::e4m3fnuz;
  if (!to_fnuz && !can_copy(x.dtype(), out.dtype())) {
    invalid("x is ", x.dtype(), " and out is ", out.dtype(),
            ", but a copy keeps the dtype, casts among float32, float16 and bfloat16, or goes ",
            "from e4m3fn to e4m3fnuz, from e8m0fnu to float32, or between e8m0fnu and uint8");
  }
  if (from.block != to.block) {
    invalid("x has ", from.block, " blocks and out has ", to.block,
            " blocks, but a copy keeps the block");
  }
  check_shape_is("out", to.codes, from.codes, "the shape of x");
  if (is_fp8(x.dtype())) check_shape_is("out's scales", to.scales, from.scales, "as x's are");
  call.use("x", x, Access::read, Form::any);
  call.use("out", out, Access::write, Form::any);
  add_copy(call, from.codes, to.codes);
  if (is_fp8(x.dtype())) add_copy(call, from.scales, to.scales);
  for (i64 i = 0; to_fnuz && i < to.codes.matrices; ++i) call.add(ToFnuz{to.matrix(i)});
  call.submit();
}

}  // namespace fp8rt::ops
