#include "gpu/matmul/mma/families.hpp"

#include <array>

#include "gpu/matmul/hopper.hpp"
#include "gpu/matmul/mma/fit.hpp"
#include "gpu/matmul/mma/heuristic.hpp"
#include "gpu/matmul/mma/instruction.hpp"
#include "gpu/matmul/mma/space.hpp"

namespace fp8rt::gpu::matmul {
namespace {

using OptionKind = KernelOption::Kind;

constexpr std::array<std::string_view, 3> kSums{"direct", "promoted", "scaled"};

constexpr size_t kAmdKnobs = 3;
constexpr std::array<KernelOption, 15> kOptions{{{"lhs", OptionKind::dtype},
                                                 {"rhs", OptionKind::dtype},
                                                 {"mma", OptionKind::label, kInstructionNames},
                                                 {"widen", OptionKind::label, kWideningNames},
                                                 {"sums", OptionKind::label, kSums},
                                                 {"rows"},
                                                 {"cols"},
                                                 {"k"},
                                                 {"warps_down"},
                                                 {"warps_across"},
                                                 {"split"},
                                                 {"stages"},
                                                 {"waves_per_eu"},
                                                 {"kpack"},
                                                 {"matrix_instr_nonkdim"}}};

/// One problem for each pair of formats and each kind of sums.
std::vector<Problem> kinds_of_problem() {
  constexpr std::array kFormats{DType::e4m3fn, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz};
  constexpr i64 kLongK = i64{1} << 30;
  std::vector<Problem> problems;
  for (const DType a : kFormats) {
    for (const DType b : kFormats) {
      if (is_fnuz(a) != is_fnuz(b)) continue;
      problems.push_back({.a = a, .b = b, .fast_accum = true});
      problems.push_back({.k = kLongK, .a = a, .b = b});
      problems.push_back({.a = a, .b = b, .a_block = {1, Block::kLength}});
    }
  }
  return problems;
}

template <Vendor Of>
std::vector<Kernel> list_kernels(const Traits& traits, Space space) {
  std::vector<Kernel> kernels;
  if (traits.vendor != Of) return kernels;
  for (const Problem& problem : kinds_of_problem()) {
    if (hopper_takes(problem.a, traits)) continue;
    for (const MmaConfig& config : space == Space::exhaustive ? every_mma_kernel(problem, traits)
                                                              : mma_shortlist(problem, traits)) {
      if (kernel_obstacle(config, problem, traits) || occupancy_obstacle(config, problem, traits)) {
        continue;
      }
      kernels.push_back(kernel_for(config, problem));
    }
  }
  return kernels;
}

}  // namespace

const KernelFamily kMmaSyncMatmul{"matmul_sm80", "sm80/matmul.cu",
                                  std::span(kOptions).first(kOptions.size() - kAmdKnobs),
                                  list_kernels<Vendor::nvidia>};
const KernelFamily kAmdMatmul{"matmul_amd", "amd/matmul.cu", kOptions, list_kernels<Vendor::amd>};

Kernel kernel_for(const MmaConfig& config, const Problem& problem) {
  const AmdKnobs knobs = config.amd.value_or(AmdKnobs{0, 0, 0});
  return {config.amd ? &kAmdMatmul : &kMmaSyncMatmul,
          {static_cast<i32>(problem.a), static_cast<i32>(problem.b),
           static_cast<i32>(config.instruction()), static_cast<i32>(config.widening),
           static_cast<i32>(sums_for(config.instruction(), problem)), config.rows, config.cols,
           config.k, config.warps_down, config.warps_across, config.split, config.stages,
           knobs.waves_per_eu, knobs.kpack, knobs.matrix_instr_nonkdim}};
}

}  // namespace fp8rt::gpu::matmul
