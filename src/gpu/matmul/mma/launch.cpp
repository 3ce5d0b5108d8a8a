// The kernels on mma.sync, MFMA and WMMA, and their arguments.
#include <algorithm>
#include <array>

#include "gpu/matmul/hopper/config.hpp"
#include "gpu/matmul/mma/fit.hpp"
#include "mma/matmul.h"

namespace fp8rt::gpu::matmul {
namespace {

using OptionKind = KernelOption::Kind;

constexpr std::array<std::string_view, 4> kSums{"direct", "promoted", "scaled", "mx"};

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
      problems.push_back({.a = a, .b = b, .a_block = {1, kMxLength}, .b_block = {1, kMxLength}});
    }
  }
  for (const DType a : {DType::bfloat16, DType::float16}) {
    for (const DType b : kFormats) {
      problems.push_back({.a = a, .b = b});
      problems.push_back({.a = a, .b = b, .b_block = {1, Block::kLength}});
      problems.push_back({.a = a, .b = b, .b_block = {1, kMxLength}});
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

std::vector<Kernel> list_shares_kernels(const Traits& traits, Space space);

const KernelFamily kListShares{"list_shares", "mma/list_shares.cu", {}, list_shares_kernels};

std::vector<Kernel> list_shares_kernels(const Traits& /*traits*/, Space /*space*/) {
  return {Kernel{&kListShares}};
}

/// HIP counts a grid's threads in 32 bits.
constexpr i64 kMostBlocks = i64{1} << 22;
/// Of the blocks that clear, or that multiply, for each multiprocessor.
constexpr i64 kBlocksToFillOne = 4;
constexpr i64 kGroupsClearedAtOnce = 16;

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
          .rows = static_cast<i32>(operand.codes.rows),
          .codes_group_bytes = operand.codes.matrix_bytes(),
          .bias_group_bytes = bias ? bias->matrix_bytes() : 0};
}

mma::Output output_of(const Matmul& step, const Oriented& view) {
  const Matrix& out = view.out;
  const int vector_bytes = mma::kStoreWidth * size_of(out.dtype);
  return {.address = out.address,
          .row_bytes = out.pitch_bytes(),
          .col_bytes = out.transposed().pitch_bytes(),
          .group_bytes = out.matrix_bytes(),
          .dtype = out.dtype,
          .aligned = out.has_aligned_rows(vector_bytes) ? 1 : 0,
          .epilogue = epilogue_params(step, view.exchanged, vector_bytes)};
}

mma::MatmulParams params_of(const MmaConfig& config, const Matmul& step, const Problem& problem) {
  const Oriented view(step);
  const i64 tiles_down = ceil_div(problem.m, config.rows);
  return {.lhs = operand_of(view.a, view.exchanged ? step.bias : std::nullopt),
          .rhs = operand_of(view.b, view.exchanged ? std::nullopt : step.bias),
          .out = output_of(step, view),
          .k = static_cast<u32>(problem.k),
          .tiles_down = static_cast<u32>(tiles_down),
          .tiles_across = static_cast<u32>(ceil_div(problem.n, config.cols)),
          .band = static_cast<u32>(std::min<i64>(config.band, tiles_down)),
          .matrices = static_cast<u32>(problem.matrices()),
          .ragged = problem.ragged};
}

void launch_tiles(const MmaConfig& config, const Problem& problem, const mma::MatmulParams& params,
                  Sequence& sequence) {
  const Traits& traits = sequence.traits();
  const mma::Tile tile = tile_of(config, problem, traits);
  // Blocks take any further tiles in turn, so a hint that is too low costs little.
  const i64 expected = std::max(most_tiles(config, problem, problem.expected_rows),
                                kBlocksToFillOne * traits.multiprocessors);
  const i64 blocks = std::min({expected, most_tiles(config, problem, problem.m),
                               traits.limited ? traits.multiprocessors : kMostBlocks});
  sequence.launch(config.kernel(problem),
                  {.grid = {static_cast<u32>(blocks), 1, 1},
                   .threads = static_cast<u32>(tile.threads()),
                   .shared_bytes = config.amd ? 0 : static_cast<u32>(tile.shared_bytes()),
                   .dependent = true},
                  params);
  sequence.note(config);
}

}  // namespace

mma::ShareTable list_shares(const GroupedMatmul& step, int tile_rows, Sequence& sequence) {
  const Groups& groups = step.groups;
  const mma::ShareTable table{sequence.scratch().take(share_table_bytes(step))};

  const Matrix out = Oriented(step.product).out;
  const MatmulGroups params = groups_params(step);
  const i64 multiprocessors = sequence.traits().multiprocessors;
  const i64 parts =
      params.clears ? ceil_div(kBlocksToFillOne * multiprocessors, kGroupsClearedAtOnce) : 1;
  const i64 blocks = params.clears ? parts * std::min(groups.count, kGroupsClearedAtOnce) : 1;
  sequence.launch(Kernel{&kListShares},
                  {.grid = {static_cast<u32>(blocks), 1, 1},
                   .threads = mma::kListingThreads,
                   .dependent = true},
                  mma::ListSharesParams{.groups = params,
                                        .table = table,
                                        .tile_rows = tile_rows,
                                        .parts = static_cast<i32>(parts),
                                        .out = out.address,
                                        .row_bytes = out.pitch_bytes(),
                                        .matrix_bytes = out.matrix_bytes(),
                                        .width_bytes = out.cols * size_of(out.dtype),
                                        .out_rows = static_cast<i32>(out.rows),
                                        .aligned = out.has_aligned_rows(mma::kChunkBytes) ? 1 : 0});
  sequence.note("finds the tiles of ", groups.count, " groups",
                params.clears ? ", and clears what they leave out" : "");
  return table;
}

u64 share_table_bytes(const GroupedMatmul& step) {
  // Room for the lowest tiles, so that one workspace serves every configuration.
  constexpr i64 kLowestTile = 16;
  const Groups& groups = step.groups;
  const i64 shares = groups.count + (step.ragged == Ragged::rows ? groups.rows / kLowestTile : 0);
  return mma::ShareTable{}.at(static_cast<u64>(shares));
}

std::span<const KernelFamily* const> MmaConfig::kernel_families() {
  static constexpr std::array kFamilies{&kMmaSyncMatmul, &kAmdMatmul, &kListShares};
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
  const Problem problem = Problem::of(step);
  launch_tiles(*this, problem, params_of(*this, step, problem), sequence);
}

void MmaConfig::launch(const GroupedMatmul& step, Sequence& sequence) const {
  Problem problem = Problem::of(step);
  const Oriented view(step.product);
  mma::MatmulParams params = params_of(*this, step.product, problem);
  params.lhs.scale_group_bytes = scale_group_bytes(step, view.a);
  params.rhs.scale_group_bytes = scale_group_bytes(step, view.b);
  if (step.ragged != Ragged::none) params.shares = list_shares(step, rows, sequence);
  launch_tiles(*this, problem, params, sequence);
  if (step.ragged != Ragged::k || sequence.purpose() != Purpose::prepare) return;
  // Fewer tokens may need no promoting.
  problem.k = Groups::kSlot;
  for (const MmaConfig& config : shortlist(problem, sequence.traits())) {
    sequence.also_prepare(config.kernel(problem));
  }
}

}  // namespace fp8rt::gpu::matmul
