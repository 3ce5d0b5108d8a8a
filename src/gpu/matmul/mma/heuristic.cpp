// Which configurations are worth running: the heuristic's choice, and the tuner's spaces.
#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "gpu/matmul/mma/fit.hpp"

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
/// 16-bit activations always pass through registers.
constexpr std::array<MmaConfig, 4> kWeightOnlyMmaSyncShapes{{{128, 128, 64, 2, 4, 1, 2},
                                                             {64, 64, 64, 2, 2, 1, 2},
                                                             {32, 32, 128, 1, 2, 4, 1},
                                                             {16, 32, 128, 1, 2, 4, 1}}};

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

i64 likely_tiles(const MmaConfig& config, const Problem& problem) {
  return problem.likely_tiles_down(config.rows) * ceil_div(problem.n, config.cols);
}

/// In no unit: it only ranks the configurations of one problem.
double estimated_cost(const MmaConfig& config, const Problem& problem, const Traits& traits) {
  const i64 waves = ceil_div(likely_tiles(config, problem), traits.multiprocessors);
  const i64 depth =
      round_up(problem.typical_k(), config.k * config.split) + kFixedDepth * config.split;
  const int reads = config.rows * config.warps_across + config.cols * config.warps_down;
  const bool is_busy = waves * tile_of(config, problem, traits).warps() >= kEnoughWarps;
  return static_cast<double>(waves) * static_cast<double>(depth) *
         (config.rows * config.cols + kRead * reads) * (is_busy ? 1 : kTooFewWarps);
}

constexpr size_t kDefaultShapes = 3;
constexpr size_t kExhaustiveBanded = 16;

struct Layout {
  int rows;
  int cols;
  int warps_down;
  int warps_across;
  int split;
};

/// The shortlists' are among them.
constexpr std::array<Layout, 18> kLayouts{{{256, 128, 4, 2, 1},
                                           {128, 256, 2, 4, 1},
                                           {128, 128, 2, 2, 1},
                                           {128, 128, 2, 4, 1},
                                           {128, 64, 2, 2, 1},
                                           {64, 128, 2, 2, 1},
                                           {64, 128, 2, 2, 2},
                                           {64, 64, 2, 2, 1},
                                           {64, 64, 2, 2, 2},
                                           {64, 32, 2, 1, 4},
                                           {32, 128, 1, 4, 2},
                                           {32, 64, 1, 2, 4},
                                           {32, 32, 1, 1, 4},
                                           {32, 32, 1, 2, 4},
                                           {16, 64, 1, 2, 4},
                                           {16, 32, 1, 2, 4},
                                           {16, 16, 1, 1, 4},
                                           {16, 16, 1, 1, 8}}};

std::vector<std::optional<AmdKnobs>> every_knob_setting(mma::Instruction instruction,
                                                        const Traits& traits) {
  if (!traits.is_amd()) return {std::nullopt};
  std::vector<std::optional<AmdKnobs>> settings;
  for (int side = 16; side <= (has_wmma(traits) ? 16 : 32); side *= 2) {
    for (int kpack = 1; kpack <= most_kpack(instruction, traits); ++kpack) {
      for (const int waves : {0, 1, 2, 4, 8}) settings.emplace_back(AmdKnobs{waves, kpack, side});
    }
  }
  return settings;
}

std::vector<mma::Widening> every_widening(const Problem& problem, const Traits& traits) {
  if (instruction_for(problem.a, traits) == mma::Instruction::fp8) return {mma::Widening::none};
  if (traits.is_amd() || problem.is_weight_only()) return {mma::Widening::block};
  return {mma::Widening::block, mma::Widening::warp};
}

/// With each K block and number of stages, and otherwise as `like`.
void add_every_layout(const MmaConfig& like, std::vector<MmaConfig>& configs) {
  const auto [fewest, most] = like.transfers_in_registers() ? std::pair{1, 2} : std::pair{2, 4};
  for (const Layout& layout : kLayouts) {
    for (const int k : {128, 64}) {
      for (int stages = fewest; stages <= most; ++stages) {
        configs.push_back({layout.rows, layout.cols, k, layout.warps_down, layout.warps_across,
                           layout.split, stages, like.widening, like.amd});
      }
    }
  }
}

/// Whether the two differ in just one of the things that the estimate is blind to.
bool is_variation(const MmaConfig& config, const MmaConfig& of) {
  const auto differs_only_in = [&](auto take_over) {
    MmaConfig changed = of;
    take_over(changed);
    return changed == config;
  };
  return differs_only_in([&](MmaConfig& changed) { changed.k = config.k; }) ||
         differs_only_in([&](MmaConfig& changed) { changed.stages = config.stages; }) ||
         differs_only_in([&](MmaConfig& changed) { changed.widening = config.widening; }) ||
         (config.amd && std::ranges::any_of(std::array{&AmdKnobs::waves_per_eu, &AmdKnobs::kpack,
                                                       &AmdKnobs::matrix_instr_nonkdim},
                                            [&](int AmdKnobs::* knob) {
                                              return differs_only_in([&](MmaConfig& changed) {
                                                *changed.amd.*knob = *config.amd.*knob;
                                              });
                                            }));
}

std::vector<MmaConfig> ranked(std::vector<MmaConfig> configs, const Problem& problem,
                              const Traits& traits) {
  std::ranges::stable_sort(configs, {}, [&](const MmaConfig& config) {
    return estimated_cost(config, problem, traits);
  });
  return configs;
}

}  // namespace

std::vector<MmaConfig> MmaConfig::shortlist(const Problem& problem, const Traits& traits) {
  const Instruction instruction = instruction_for(problem.a, traits);
  const bool is_fp8 = instruction == Instruction::fp8;
  std::vector<MmaConfig> configs;
  const auto add = [&](std::span<const MmaConfig> shapes, Widening widening) {
    for (MmaConfig config : shapes) {
      config.widening = is_fp8 ? Widening::none : widening;
      if (traits.is_amd()) config.amd = AmdKnobs{.kpack = most_kpack(instruction, traits)};
      if (!config.kernel_obstacle(problem, traits)) configs.push_back(config);
    }
  };
  if (!traits.is_amd() && problem.is_weight_only()) {
    add(kWeightOnlyMmaSyncShapes, Widening::block);
  } else if (!traits.is_amd()) {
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

MmaConfig MmaConfig::choose(const Problem& problem, const Traits& traits) {
  std::vector<MmaConfig> configs = MmaConfig::shortlist(problem, traits);
  std::erase_if(configs, [&](const MmaConfig& config) {
    return config.obstacle(problem, traits).has_value();
  });
  if (configs.empty()) {
    invalid("out is ", problem.m, 'x', problem.n, ", which has too many tiles for one launch");
  }
  return std::ranges::min(configs, {}, [&](const MmaConfig& config) {
    return estimated_cost(config, problem, traits);
  });
}

std::vector<MmaConfig> every_mma_kernel(const Problem& problem, const Traits& traits) {
  const mma::Instruction instruction = instruction_for(problem.a, traits);
  std::vector<MmaConfig> configs;
  for (const mma::Widening widening : every_widening(problem, traits)) {
    for (const std::optional<AmdKnobs>& knobs : every_knob_setting(instruction, traits)) {
      add_every_layout({.widening = widening, .amd = knobs}, configs);
    }
  }
  if (instruction == Instruction::fp8 && traits.architecture == "gfx950") {
    // Such a step is too short for the scaled MFMA, and would run at half the rate.
    std::erase_if(configs, [](const MmaConfig& config) {
      return config.k == 64 && config.amd && config.amd->matrix_instr_nonkdim == 16;
    });
  }
  return configs;
}

Candidates<MmaConfig> MmaConfig::candidates(const Problem& problem, const Traits& traits,
                                            Space space) {
  const bool exhaustive = space == Space::exhaustive;
  const MmaConfig choice = choose(problem, traits);
  Candidates<MmaConfig> found{{choice}};
  const auto add = [&](const MmaConfig& config) {
    auto stopped = config.obstacle(problem, traits);
    if (!stopped) stopped = occupancy_obstacle(config, problem, traits);
    if (stopped) {
      found.dropped.push_back(*stopped);
    } else if (std::ranges::find(found.valid, config) == found.valid.end()) {
      found.valid.push_back(config);
    }
  };

  for (const MmaConfig& config : ranked(MmaConfig::shortlist(problem, traits), problem, traits)) {
    if (found.valid.size() < kDefaultShapes) add(config);
  }
  for (const MmaConfig& config : ranked(every_mma_kernel(problem, traits), problem, traits)) {
    if (exhaustive || is_variation(config, choice)) add(config);
  }
  const size_t banded =
      std::min(found.valid.size(), exhaustive ? kExhaustiveBanded : kDefaultShapes);
  for (size_t index = 0; index < banded; ++index) {
    MmaConfig config = found.valid[index];
    if (problem.m <= config.rows) continue;
    for (const int band : {1, 4, 32}) {
      config.band = band;
      add(config);
    }
  }
  return found;
}

}  // namespace fp8rt::gpu::matmul
