// Descriptions of tensors, scalers and calls. Small calls run on the CPU. Calls of any size are
// planned for it and for GPUs, whose launches must be within their vendor's limits.
#include <array>
#include <sstream>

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
    LinearOptions options{.recipe = choose.one_of<Recipe>(3), .accumulate = maybe()};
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

void require_launchable(const std::string& explanation, bool is_amd) {
  std::istringstream lines(explanation);
  for (std::string line; std::getline(lines, line);) {
    const size_t at = line.find("| grid ");
    if (at == std::string::npos) continue;
    std::istringstream numbers(line.substr(at + sizeof "| grid"));
    std::array<int64_t, 3> grid{1, 1, 1};
    char separator = 'x';
    for (size_t i = 0; separator == 'x'; ++i) numbers >> grid.at(i) >> separator;
    int64_t threads = 0;
    numbers >> threads;
    require(threads > 0 && threads <= 1024, line);
    // HIP counts a dimension's threads in 32 bits.
    require(grid[0] > 0 && grid[0] <= (is_amd ? UINT32_MAX / threads : INT32_MAX), line);
    require(grid[1] > 0 && grid[1] <= 65535 && grid[2] > 0 && grid[2] <= 65535, line);
  }
}

const Context& context_for(int place) {
  const auto offline = [](const char* architecture) {
    return Context({.offline_architecture = architecture, .cache_dir = cache_dir()});
  };
  static const std::array kGpus{offline("sm_90"), offline("sm_89"), offline("sm_80"),
                                offline("gfx942"), offline("gfx1201")};
  return place < 2 ? cpu() : kGpus.at(static_cast<size_t>(place) - 2);
}

}  // namespace

void test_input(std::string_view bytes) {
  constexpr std::array kCalls{&Call::quantize, &Call::dequantize, &Call::amax,
                              &Call::copy,     &Call::matmul,     &Call::layer};
  Choices choose(bytes);
  const int place = choose.below(7);
  const bool runs = place == 0;
  const Context& context = context_for(place);
  const auto function = kCalls.at(static_cast<size_t>(choose.below(kCalls.size())));
  Operands make(context, choose, runs);
  Plan plan(context);
  const Call call{choose,
                  make,
                  {.plan = runs ? PlanRef() : plan},
                  choose.size(runs),
                  choose.size(runs),
                  choose.size(runs)};
  is_accepted([&] {
    (call.*function)();
    if (runs) return;
    require_launchable(plan.explain(), context.info().architecture.starts_with("gfx"));
    require(plan.workspace_bytes() < uint64_t{1} << 62);
  });
}

}  // namespace fp8rt::fuzz
