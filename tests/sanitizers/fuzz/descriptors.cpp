// Descriptions of tensors, scalers and calls. Small calls run on the CPU. Calls of any size are
// planned for it and for GPUs, whose launches must be within their vendor's limits.
#include <array>

#include "operands.hpp"

namespace fp8rt::fuzz {
namespace {

struct Call {
  Choices& choose;
  Operands& make;
  Run run;
  int64_t m, n, k;

  bool maybe() const { return choose.below(2) == 1; }

  void quantize() const {
    const DType format = choose.fp8();
    const Block block = choose.block();
    QuantizeOptions options;
    if (maybe()) options.out_transposed = make.tensor(format, n, m, block);
    if (maybe()) options.amax = make.amaxes(m, n, block);
    if (choose.rarely()) options.amax_transposed = make.amaxes(n, m, block);
    const TensorOut out = maybe() ? TensorOut() : make.tensor(format, m, n, block);
    const Tensor& x = make.real(m, n);
    fp8rt::quantize(make.scaler(format), x, out, options, run);
  }

  void dequantize() const {
    const DType format = choose.fp8();
    const Tensor& x = make.tensor(format, m, n, choose.block());
    fp8rt::dequantize(x, make.real(m, n), run);
  }

  void amax() const {
    const Block block = choose.block();
    const Tensor& x = make.real(m, n);
    fp8rt::amax(x, block, make.amaxes(m, n, block), run);
  }

  void copy() const {
    const DType dtype = maybe() ? choose.real() : choose.fp8();
    const Block block = dtype >= DType::e4m3fn ? choose.block() : Block::tensor;
    const Tensor& x = make.tensor(dtype, m, n, block);
    fp8rt::copy(x, make.tensor(maybe() ? DType::e4m3fnuz : dtype, m, n, block), run);
  }

  void matmul() const {
    const DType format = choose.fp8();
    const Tensor& a = make.tensor(format, m, k, choose.block());
    const Tensor weight = make.tensor(format, n, k, choose.block()).transposed();
    MatmulOptions options{.accumulate = maybe(), .fast_accum = maybe()};
    if (maybe()) options.bias = make.real(1, n);
    const bool to_fp8 = maybe();
    if (to_fp8) options.out_scaler = make.scaler(format);
    Tensor& out = to_fp8 ? make.tensor(format, m, n, choose.block()) : make.real(m, n);
    fp8rt::matmul(a, weight, out, options, run);
  }

  void layer() const {
    const DType format = choose.fp8();
    LinearOptions options{.recipe = choose.one_of<Recipe>(4), .accumulate = maybe()};
    if (maybe()) options.input_scaler = make.scaler(format);
    const bool is_frozen = maybe();
    const Tensor& x = make.real(m, k);
    const Tensor& weight = is_frozen ? make.tensor(format, n, k, choose.block()) : make.real(n, k);
    const auto like = [&](const TensorDesc& desc) -> Tensor& {
      return make.tensor(desc.dtype, desc.rows, desc.cols, desc.block);
    };
    Tensor& saved_input = like(saved_input_desc(x, weight, options));
    Tensor transposed = weight.transposed();
    Tensor& saved_weight = is_frozen ? transposed : like(saved_weight_desc(x, weight, options));
    linear_forward({.x = x,
                    .weight = weight,
                    .y = make.real(m, n),
                    .saved_input = saved_input,
                    .saved_weight = is_frozen ? TensorOut() : saved_weight},
                   options, run);
    linear_backward({.grad_y = make.real(m, n),
                     .saved_input = saved_input,
                     .saved_weight = saved_weight,
                     .grad_x = make.real(m, k),
                     .grad_weight = make.real(n, k),
                     .grad_bias = make.real(1, n)},
                    options, run);
  }
};

}  // namespace

void test_input(std::string_view bytes) {
  constexpr std::array kCalls{&Call::quantize, &Call::dequantize, &Call::amax,
                              &Call::copy,     &Call::matmul,     &Call::layer};
  try_calls(bytes, [&](Choices& choose, Operands& make, const Run& run, bool runs) {
    const auto function = kCalls.at(static_cast<size_t>(choose.below(kCalls.size())));
    const Call call{choose, make, run, choose.size(runs), choose.size(runs), choose.size(runs)};
    (call.*function)();
  });
}

}  // namespace fp8rt::fuzz
