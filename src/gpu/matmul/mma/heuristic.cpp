#include "gpu/matmul/mma/heuristic.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "core/error.hpp"
#include "gpu/matmul/mma/fit.hpp"
#include "gpu/matmul/mma/instruction.hpp"

namespace fp8rt::gpu::matmul {
namespace {

using mma::Instruction;
using mma::Widening;

// Rows, columns, K block, warps down and across, split and stages.

constexpr std::array<MmaConfig, 7> kMmaSyncShapes{{{128, 128, 128, 2, 4, 1, 3},
                                                   {64, 128, 128, 2, 2, 1, 2},
                                                   {64, 64, 128, 2, 2, 1, 3},
                                                   {32, 64, 128, 1, 2, 4, 2},
                                                   {32, 32, 128, 1, 1, 4, 3},
                                                   {16, 64, 128, 1, 2, 4, 2},
                                                   {16, 16, 128, 1, 1, 4, 3}}};
/// Only a tile this large has steps that are long enough for a transfer in registers.
constexpr MmaConfig kLargeMmaSyncShape{128, 256, 64, 2, 4, 1, 2};

constexpr std::array<MmaConfig, 5> kMfmaFp8Shapes{{{128, 128, 128, 2, 4, 1, 1},
                                                   {128, 64, 128, 2, 2, 1, 1},
                                                   {64, 64, 128, 2, 2, 1, 2},
                                                   {32, 32, 128, 1, 2, 4, 1},
                                                   {16, 16, 128, 1, 1, 4, 2}}};
/// Widened values take twice the LDS, and waves of 32 twice the registers, so K blocks are shorter.
constexpr std::array<MmaConfig, 4> kOtherAmdShapes{{{128, 128, 64, 2, 4, 1, 1},
                                                    {64, 64, 64, 2, 2, 1, 2},
                                                    {32, 32, 64, 1, 2, 4, 1},
                                                    {16, 16, 128, 1, 1, 4, 1}}};

// A fit to an H100's timings of 36 shapes, with mma.sync. The unit is one product.

/// For each value that a warp reads from shared memory.
constexpr double kRead = 24;
/// Starting and storing a tile take as long as this much of K, for each team.
constexpr i64 kFixedDepth = 256;
/// With fewer warps than this on a multiprocessor, their waits show.
constexpr i64 kEnoughWarps = 8;
constexpr double kTooFewWarps = 1.25;

}  // namespace

std::vector<MmaConfig> mma_shortlist(const Problem& problem, const Traits& traits) {
  const Instruction instruction = instruction_for(problem.a, traits);
  const bool is_fp8 = instruction == Instruction::fp8;
  std::vector<MmaConfig> configs;
  const auto add = [&](std::span<const MmaConfig> shapes, Widening widening) {
    for (MmaConfig config : shapes) {
      config.widening = is_fp8 ? Widening::none : widening;
      config.amd = default_knobs(instruction, traits);
      if (!kernel_obstacle(config, problem, traits)) configs.push_back(config);
    }
  };
  if (!traits.is_amd()) {
    // The fnuz formats take more registers to widen than it leaves.
    if (!is_fp8 && !is_fnuz(problem.a)) add({&kLargeMmaSyncShape, 1}, Widening::block);
    add(kMmaSyncShapes, Widening::warp);
  } else if (is_fp8 && !has_wmma(traits)) {
    add(kMfmaFp8Shapes, Widening::none);
  } else {
    add(kOtherAmdShapes, Widening::block);
  }
  return configs;
}

double estimated_cost(const MmaConfig& config, const Problem& problem, const Traits& traits) {
  const i64 waves = ceil_div(tile_count(config, problem), traits.multiprocessors);
  const i64 depth = round_up(problem.k, config.k * config.split) + kFixedDepth * config.split;
  const int reads = config.rows * config.warps_across + config.cols * config.warps_down;
  const bool is_busy = waves * tile_of(config, problem, traits).warps() >= kEnoughWarps;
  return static_cast<double>(waves) * static_cast<double>(depth) *
         (config.rows * config.cols + kRead * reads) * (is_busy ? 1 : kTooFewWarps);
}

MmaConfig mma_choice(const Problem& problem, const Traits& traits) {
  std::vector<MmaConfig> configs = mma_shortlist(problem, traits);
  std::erase_if(configs, [&](const MmaConfig& config) {
    return obstacle(config, problem, traits).has_value();
  });
  if (configs.empty()) {
    invalid("out is ", problem.m, 'x', problem.n, ", which has too many tiles for one launch");
  }
  return std::ranges::min(configs, {}, [&](const MmaConfig& config) {
    return estimated_cost(config, problem, traits);
  });
}

}  // namespace fp8rt::gpu::matmul
