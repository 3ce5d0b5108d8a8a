#include "gpu/matmul/families.hpp"

#include <array>

#include "gpu/matmul/choice.hpp"
#include "gpu/matmul/heuristic.hpp"
#include "gpu/matmul/mma/families.hpp"
#include "gpu/matmul/portable.hpp"
#include "gpu/matmul/space.hpp"

namespace fp8rt::gpu {
namespace matmul {
namespace {

using OptionKind = KernelOption::Kind;

constexpr std::array<std::string_view, 4> kSums{"fast", "promoted", "blocks", "rows"};
constexpr std::array<std::string_view, 2> kPersistentSchedules{"cooperative", "pingpong"};
constexpr std::array<std::string_view, 3> kEpilogues{"plain", "terms", "accumulate"};

constexpr std::array<KernelOption, 9> kPersistentOptions{
    {{"lhs", OptionKind::dtype},
     {"rhs", OptionKind::dtype},
     {"sums", OptionKind::label, kSums},
     {"rows"},
     {"cols"},
     {"k"},
     {"schedule", OptionKind::label, kPersistentSchedules},
     {"epilogue", OptionKind::label, kEpilogues},
     {"out", OptionKind::dtype}}};
constexpr std::array<KernelOption, 7> kSplitOptions{{{"lhs", OptionKind::dtype},
                                                     {"rhs", OptionKind::dtype},
                                                     {"sums", OptionKind::label, kSums},
                                                     {"rows"},
                                                     {"cols"},
                                                     {"k"},
                                                     {"transposed"}}};

/// One problem for each combination of the things that choose a kernel.
std::vector<Problem> kinds_of_problem() {
  constexpr Block kRows{1, Block::kLength};
  constexpr Block kBlocks{Block::kLength, Block::kLength};
  constexpr std::array<Problem, 4> kScalings{{{.fast_accum = true},
                                              {},
                                              {.a_block = kBlocks, .b_block = kBlocks},
                                              {.a_block = kRows, .b_block = kRows}}};
  constexpr std::array kFormats{DType::e4m3fn, DType::e5m2};
  constexpr std::array kOutputs{DType::bfloat16, DType::float16, DType::float32, DType::e4m3fn,
                                DType::e5m2};
  std::vector<Problem> problems;
  for (Problem problem : kScalings) {
    for (size_t pair = 0; pair < 4; ++pair) {
      problem.a = kFormats.at(pair / 2);
      problem.b = kFormats.at(pair % 2);
      for (const DType out : kOutputs) {
        for (int extras = 0; extras < (is_fp8(out) ? 1 : 3); ++extras) {
          problem.out = out;
          problem.bias = extras == 1;
          problem.accumulate = extras == 2;
          problems.push_back(problem);
        }
      }
    }
  }
  return problems;
}

template <bool Split>
std::vector<Kernel> list_kernels(const Traits& traits, Space space) {
  std::vector<Kernel> kernels;
  if (!traits.is_hopper() || traits.forced_mma) return kernels;
  for (const Problem& problem : kinds_of_problem()) {
    for (const Config& shape : kernel_shapes(space)) {
      const Config config = is_fp8(problem.out) ? with_fp8_output(shape) : shape;
      if (config.is_split() == Split && !kernel_obstacle(config, problem)) {
        kernels.push_back(kernel_for(config, problem));
      }
    }
  }
  return kernels;
}

const KernelFamily kPersistent{"matmul_sm90", "sm90/matmul.cu", kPersistentOptions,
                               list_kernels<false>};
const KernelFamily kSplit{"matmul_sm90_split", "sm90/matmul_split.cu", kSplitOptions,
                          list_kernels<true>};

}  // namespace

Kernel kernel_for(const Config& config, const Problem& problem) {
  Kernel kernel{config.is_split() ? &kSplit : &kPersistent,
                {static_cast<i32>(config.swap ? problem.b : problem.a),
                 static_cast<i32>(config.swap ? problem.a : problem.b),
                 static_cast<i32>(problem.sums(config.swap)), config.rows, config.cols, config.k}};
  if (config.is_split()) {
    kernel.values[6] = config.swap ? 1 : 0;
  } else {
    kernel.values[6] = static_cast<i32>(config.schedule);
    kernel.values[7] = static_cast<i32>(problem.epilogue());
    kernel.values[8] = static_cast<i32>(problem.out);
  }
  return kernel;
}

}  // namespace matmul

std::span<const KernelFamily* const> matmul_families() {
  static constexpr std::array kFamilies{&matmul::kPersistent, &matmul::kSplit,
                                        &matmul::kMmaSyncMatmul, &matmul::kAmdMatmul,
                                        &kPortableMatmul};
  return kFamilies;
}

std::vector<std::string> config_lines(const Matmul& step, const Traits& traits, Space space) {
  std::vector<std::string> lines;
  for (const matmul::Choice& choice : matmul::choices_for(step, traits, space).valid) {
    lines.push_back(concat(choice));
  }
  return lines;
}

}  // namespace fp8rt::gpu
