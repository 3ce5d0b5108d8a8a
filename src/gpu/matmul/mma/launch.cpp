// The kernels on mma.sync, MFMA and WMMA, and their arguments.
#include <algorithm>
#include <array>

#include "gpu/matmul/hopper/config.hpp"
#include "gpu/matmul/mma/fit.hpp"
#include "mma/matmul.h"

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
    if (HopperConfig::supports(problem, traits)) continue;
    for (const MmaConfig& config : space == Space::exhaustive
                                       ? every_mma_kernel(problem, traits)
                                       : MmaConfig::shortlist(problem, traits)) {
      if (config.kernel_obstacle(problem, traits) || occupancy_obstacle(config, problem, traits)) {
        continue;
      }
      kernels.push_back(config.kernel(problem));
    }
  }
  return kernels;
}

const KernelFamily kMmaSyncMatmul{"matmul_sm80", "sm80/matmul.cu",
                                  std::span(kOptions).first(kOptions.size() - kAmdKnobs),
                                  list_kernels<Vendor::nvidia>};
const KernelFamily kAmdMatmul{"matmul_amd", "amd/matmul.cu", kOptions, list_kernels<Vendor::amd>};

/// HIP counts a grid's threads in 32 bits.
constexpr i64 kMostBlocks = i64{1} << 22;

mma::Operand operand_of(const Quantized& operand, const std::optional<Matrix>& bias) {
  const ScaleSteps steps(operand);
  return {.codes = operand.codes.address,
          .pitch = operand.codes.pitch_bytes(),
          .scales = operand.scales.address,
          .scale_row_bytes = steps.row_bytes,
          .scale_k_bytes = steps.k_bytes,
          .bias = bias ? bias->address : 0,
          .bias_bytes = bias ? bias->transposed().pitch_bytes() : 0,
          .bias_dtype = bias ? bias->dtype : DType::float32,
          .scale_row_shift = steps.row_shift,
          .rows = static_cast<i32>(operand.codes.rows)};
}

mma::Output output_of(const Matmul& step, const Oriented& view) {
  const Matrix& out = view.out;
  const int vector_bytes = mma::kStoreWidth * size_of(out.dtype);
  return {.address = out.address,
          .row_bytes = out.pitch_bytes(),
          .col_bytes = out.transposed().pitch_bytes(),
          .dtype = out.dtype,
          .aligned = out.has_aligned_rows(vector_bytes) ? 1 : 0,
          .epilogue = epilogue_params(step, view.exchanged, vector_bytes)};
}

}  // namespace

std::span<const KernelFamily* const> MmaConfig::kernel_families() {
  static constexpr std::array kFamilies{&kMmaSyncMatmul, &kAmdMatmul};
  return kFamilies;
}

Kernel MmaConfig::kernel(const Problem& problem) const {
  const AmdKnobs knobs = amd.value_or(AmdKnobs{0, 0, 0});
  return {
      amd ? &kAmdMatmul : &kMmaSyncMatmul,
      {static_cast<i32>(problem.a), static_cast<i32>(problem.b), static_cast<i32>(instruction()),
       static_cast<i32>(widening), static_cast<i32>(sums_for(instruction(), problem)), rows, cols,
       k, warps_down, warps_across, split, stages, knobs.waves_per_eu, knobs.kpack,
       knobs.matrix_instr_nonkdim}};
}

void MmaConfig::launch(const Matmul& step, Sequence& sequence) const {
  const Traits& traits = sequence.traits();
  const Problem problem = Problem::of(step);
  const Oriented view(step);
  const mma::Tile tile = tile_of(*this, problem, traits);
  const i64 tiles_down = ceil_div(problem.m, rows);
  const mma::MatmulParams params{
      .lhs = operand_of(view.a, view.exchanged ? step.bias : std::nullopt),
      .rhs = operand_of(view.b, view.exchanged ? std::nullopt : step.bias),
      .out = output_of(step, view),
      .k = static_cast<u32>(problem.k),
      .tiles_down = static_cast<u32>(tiles_down),
      .tiles_across = static_cast<u32>(ceil_div(problem.n, cols)),
      .band = static_cast<u32>(std::min<i64>(band, tiles_down))};

  const i64 blocks =
      std::min(tile_count(*this, problem), traits.limited ? traits.multiprocessors : kMostBlocks);
  sequence.launch(kernel(problem),
                  {.grid = {static_cast<u32>(blocks), 1, 1},
                   .threads = static_cast<u32>(tile.threads()),
                   .shared_bytes = amd ? 0 : static_cast<u32>(tile.shared_bytes()),
                   .dependent = true},
                  params);
  sequence.note(*this);
}

}  // namespace fp8rt::gpu::matmul
