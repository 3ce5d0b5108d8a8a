// Stacks, grouped calls and experts, with any offsets and ids. As in descriptors.cpp, small calls
// run on the CPU, and calls of any size are planned for every device.
#include <array>

#include "operands.hpp"

namespace fp8rt::fuzz {
namespace {

/// Wraps around, since sizes may be wild.
int64_t times(int64_t size, int64_t by) {
  return static_cast<int64_t>(static_cast<uint64_t>(size) * static_cast<uint64_t>(by));
}

struct GroupedCall {
  Choices& choose;
  Operands& make;
  Run run;
  int64_t t, n, k, groups;

  bool maybe() const { return choose.below(2) == 1; }

  template <class Options>
  void group(Options& options) const {
    options.ends = make.indices(DType::int32, 1, groups, t);
    if (maybe()) options.counts = make.indices(DType::int32, 1, groups, t);
  }

  Tensor& padded(DType format, Block block) const {
    return make.stack(format, 1, k, times(t / 128 + groups, 128), block,
                      block == Block::row ? groups : 0);
  }

  Tensor& projection(bool is_frozen, int64_t rows, int64_t cols) const {
    if (!is_frozen) return make.stack(choose.real(), groups, rows, cols);
    return make.stack(DType::e4m3fn, groups, rows, cols, choose.block());
  }

  void quantize() const {
    const DType format = choose.fp8();
    const Block block = choose.block();
    const int64_t matrices = maybe() ? groups : 1;
    QuantizeOptions options;
    if (matrices == 1) group(options);
    if (maybe()) {
      options.out_transposed =
          matrices == 1 ? padded(format, block) : make.stack(format, matrices, k, t, block);
    }
    const Tensor& x = make.stack(choose.real(), matrices, t, k);
    Tensor& out = make.stack(format, matrices, t, k, block);
    fp8rt::quantize(make.scaler(format), x, out, options, run);
    fp8rt::copy(out, make.stack(format, matrices, t, k, block), run);
  }

  void matmul() const {
    const DType format = choose.fp8();
    const int64_t matrices = maybe() ? groups : 1;
    MatmulOptions options{.accumulate = maybe()};
    if (matrices == 1) group(options);
    if (matrices == 1 && maybe()) options.expected_rows = choose.size(false);
    if (maybe()) options.bias = make.real(groups, n);
    const Tensor& a = make.stack(format, matrices, t, k, choose.block());
    const Tensor b = make.stack(format, groups, n, k, choose.block()).transposed();
    fp8rt::matmul(a, b, make.stack(choose.real(), matrices, t, n), options, run);
  }

  void layer() const {
    LinearOptions options{.recipe = choose.one_of<Recipe>(4), .accumulate = maybe()};
    group(options);
    const bool is_frozen = maybe();
    const Tensor& x = make.real(t, k);
    const Tensor& weight = projection(is_frozen, n, k);
    const TensorDesc input = saved_input_desc(x, weight, options);
    Tensor& saved_input = padded(input.dtype, input.block);
    Tensor transposed = weight.transposed();
    Tensor& saved_weight = is_frozen ? transposed
                                     : make.stack(input.dtype, groups, k, n,
                                                  saved_weight_desc(x, weight, options).block);
    linear_forward({.x = x,
                    .weight = weight,
                    .y = make.real(t, n),
                    .saved_input = saved_input,
                    .saved_weight = is_frozen ? TensorOut() : saved_weight},
                   options, run);
    linear_backward({.grad_y = make.real(t, n),
                     .saved_input = saved_input,
                     .saved_weight = saved_weight,
                     .grad_x = make.real(t, k),
                     .grad_weight = projection(false, n, k),
                     .grad_bias = make.real(groups, n)},
                    options, run);
  }

  void experts() const {
    const DType dtype = choose.real();
    const int64_t top_k = choose.below(4);
    const int64_t wide = times(n, 1 + choose.below(2));
    const ExpertsInputs inputs{
        make.tensor(dtype, t, k),
        make.indices(maybe() ? DType::int64 : DType::int32, t, top_k, groups), make.real(t, top_k),
        projection(maybe(), wide, k), projection(maybe(), k, n)};
    ExpertsOptions options{.recipe = choose.one_of<Recipe>(4)};
    if (maybe()) options.up_bias = make.real(groups, wide);
    if (maybe()) options.down_bias = make.real(groups, k);
    Tensor& y = make.tensor(dtype, t, k);
    Tensor& saved = make.tensor(dtype, times(t, top_k), wide);
    experts_forward(inputs, y, saved, options, run);
    ExpertsGradients gradients;
    if (!maybe()) gradients.x = make.tensor(dtype, t, k);
    if (!maybe()) gradients.weights = make.real(t, top_k);
    if (!maybe()) gradients.up = projection(false, wide, k);
    if (!maybe()) gradients.down = projection(false, k, n);
    if (maybe()) gradients.up_bias = make.real(groups, wide);
    if (maybe()) gradients.down_bias = make.real(groups, k);
    experts_backward(y, inputs, saved, gradients, options, run);
  }
};

}  // namespace

void test_input(std::string_view bytes) {
  constexpr std::array kCalls{&GroupedCall::quantize, &GroupedCall::matmul, &GroupedCall::layer,
                              &GroupedCall::experts};
  try_calls(bytes, [&](Choices& choose, Operands& make, const Run& run, bool runs) {
    const auto function = kCalls.at(static_cast<size_t>(choose.below(kCalls.size())));
    const GroupedCall call{choose,
                           make,
                           run,
                           choose.size(runs),
                           choose.size(runs),
                           choose.size(runs),
                           1 + choose.below(runs ? 4 : 256)};
    (call.*function)();
  });
}

}  // namespace fp8rt::fuzz
