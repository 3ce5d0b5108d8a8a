// Which configurations are worth running: the heuristic's choice, and the tuner's spaces.
#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "core/error.hpp"
#include "gpu/matmul/weight_only/config.hpp"
#include "gpu/memo.hpp"

namespace fp8rt::gpu::matmul {
namespace {

constexpr size_t kDefaultShapes = 8;
constexpr size_t kExhaustiveShapes = 48;
/// Each tile widens the codes anew, so lower ones suit only rows that fit in one.
constexpr i64 kLowestOfSeveral = 64;
/// The driver's, of each block's shared memory.
constexpr int kReservedBytes = 1024;

int stages_within(int bytes, const sm90::weight_only::Tile& tile) {
  return std::clamp((bytes - sm90::weight_only::kHeaderBytes) / tile.stage_bytes(),
                    sm90::weight_only::kFewestStages, sm90::weight_only::kMostStages);
}

int half_of_shared_bytes(const Traits& traits) {
  return traits.shared_bytes_per_multiprocessor / 2 - kReservedBytes;
}

i64 likely_blocks(const WeightOnlyConfig& config, const Problem& problem) {
  return problem.likely_tiles_down(config.rows) * config.tiles_across(problem) * config.split;
}

i64 blocks_per_sm(const WeightOnlyConfig& config, const Problem& problem, const Traits& traits) {
  const int reach = traits.cluster_reach.at(static_cast<size_t>(config.split));
  return ceil_div(likely_blocks(config, problem), std::max(reach, 1));
}

/// Whether an SM has the registers for two such blocks, and the shared memory for 3 stages of each.
bool fits_twice(const sm90::weight_only::Tile& tile, const Traits& traits) {
  return tile.rows <= 64 && tile.cols <= (tile.rows == 16 ? 192 : 128) &&
         stages_within(half_of_shared_bytes(traits), tile) >= 3;
}

// A fit to an H200's timings, in nanoseconds, but for the memory's speed, which is an H100's.

/// For each of kHeights, a warpgroup's time for 128 of K while others fill its waits.
constexpr std::array<double, 5> kStep{210, 230, 260, 400, 720};
constexpr double kLoneWarpgroupsWaits = 60;
constexpr double kPromotingEachRow = 0.85;
/// Two blocks on an SM hide each other's waits.
constexpr double kSharingFactor = 0.95;
constexpr double kBytesIntoSm = 70;
constexpr double kBytesFromMemory = 3000;
constexpr double kEachWave = 2300;
constexpr double kEachOutput = 0.08;
constexpr double kSplitting = 400;
constexpr double kEachPart = 30;
constexpr double kEachPartial = 0.07;

double estimated_nanoseconds(const WeightOnlyConfig& config, const Problem& problem,
                             const Traits& traits) {
  const auto tile = config.tile(problem);
  const i64 blocks = blocks_per_sm(config, problem, traits);
  const int together = blocks > 1 && !traits.limited && fits_twice(tile, traits) ? 2 : 1;
  const auto waves = static_cast<double>(ceil_div(blocks, together));
  const auto rows = static_cast<double>(std::min<i64>(problem.m, config.rows));

  const auto height = static_cast<size_t>(std::countr_zero(static_cast<u32>(config.rows / 16)));
  const double each = kStep.at(height) + (tile.promotes ? kPromotingEachRow * config.rows : 0);
  const int warpgroups = together * ceil_div(config.cols, sm90::weight_only::kWarpgroupCols);
  const double step =
      std::max({each + kLoneWarpgroupsWaits, each * warpgroups,
                together * (config.cols + 2 * rows) * Block::kLength / kBytesIntoSm});
  const auto steps = static_cast<double>(ceil_div(problem.k, Block::kLength * config.split));
  const double summing = waves * steps * step * (together > 1 ? kSharingFactor : 1);
  const i64 weights = problem.is_grouped() ? std::min(problem.groups, problem.expected_rows) : 1;
  const double loading =
      static_cast<double>(weights) * static_cast<double>(problem.n * problem.k) / kBytesFromMemory;

  const double outputs = rows * config.cols;
  const double splitting =
      config.split > 1 ? kSplitting + kEachPart * config.split + kEachPartial * outputs : 0;
  // A soft maximum, since the two never overlap in full.
  return std::sqrt(std::hypot(summing * summing, loading * loading)) +
         waves * (kEachWave + kEachOutput * outputs + splitting);
}

/// Gives a shape its stages and its prefetch. Half of the shared memory leaves room for a second
/// block, or for the next kernel's, but a block alone must have enough codes on their way.
WeightOnlyConfig completed(WeightOnlyConfig config, const Problem& problem, const Traits& traits) {
  constexpr int kEnoughBytes = 64 << 10;
  constexpr int kMostUsefulBytes = 112 << 10;
  constexpr i64 kPrefetchedBytes = 5'000'000;
  const auto tile = config.tile(problem);
  const int step_bytes = config.cols * tile.k();
  const int half = stages_within(half_of_shared_bytes(traits), tile);
  const bool is_enough = blocks_per_sm(config, problem, traits) > 1 ||
                         half * step_bytes >= kEnoughBytes ||
                         config.cols <= sm90::weight_only::kWarpgroupCols;
  const int whole = stages_within(traits.shared_bytes_per_block, tile);
  config.stages = fits_twice(tile, traits) && is_enough
                      ? half
                      : std::min(whole, ceil_div(kMostUsefulBytes, step_bytes));
  const i64 blocks = std::min<i64>(likely_blocks(config, problem), i64{2} * traits.multiprocessors);
  config.prefetch = static_cast<int>(std::min<i64>(ceil_div(kPrefetchedBytes, blocks * step_bytes),
                                                   WeightOnlyConfig::kMostPrefetch / 2));
  return config;
}

/// The likeliest first.
std::vector<WeightOnlyConfig> ranked_shapes(const Problem& problem, const Traits& traits) {
  constexpr int kWarpCols = sm90::weight_only::kWarpCols;
  const std::vector<WeightOnlyConfig> kernels = WeightOnlyConfig::shortlist(problem, traits);
  const i64 typical_rows =
      problem.is_grouped() ? problem.expected_rows / problem.groups : problem.m;
  std::vector<std::pair<double, WeightOnlyConfig>> timed;
  for (const WeightOnlyConfig& kernel : kernels) {
    if (kernel.rows < std::min(typical_rows, kLowestOfSeveral)) continue;
    const i64 widest =
        std::min<i64>(kernel.tile(problem).most_cols(), round_up(problem.n, kWarpCols));
    const i64 most_split = std::min<i64>(Traits::kMaxCluster, ceil_div(problem.k, Block::kLength));
    for (int cols = kWarpCols; cols <= widest; cols += kWarpCols) {
      for (int split = 1; split <= most_split; ++split) {
        const WeightOnlyConfig config = completed({kernel.rows, cols, split}, problem, traits);
        if (config.obstacle(problem, traits)) continue;
        timed.emplace_back(estimated_nanoseconds(config, problem, traits), config);
      }
    }
    if (kernel.rows >= problem.m) break;
  }
  if (timed.empty()) invalid("out has too many tiles for one launch");
  std::ranges::stable_sort(timed, {}, [](const auto& entry) { return entry.first; });
  std::vector<WeightOnlyConfig> configs(timed.size());
  std::ranges::transform(timed, configs.begin(), [](const auto& entry) { return entry.second; });
  return configs;
}

}  // namespace

std::vector<WeightOnlyConfig> WeightOnlyConfig::shortlist(const Problem& problem,
                                                          const Traits& traits) {
  std::vector<WeightOnlyConfig> configs;
  for (const int height : kHeights) {
    const WeightOnlyConfig config{height, sm90::weight_only::kWarpgroupCols};
    if (!config.kernel_obstacle(problem, traits)) configs.push_back(config);
  }
  return configs;
}

WeightOnlyConfig WeightOnlyConfig::choose(const Problem& problem, const Traits& traits) {
  const std::tuple key{problem, traits.cluster_reach, traits.limited, traits.batch_invariant};
  return remembered(key, hash_of(problem), [&] { return ranked_shapes(problem, traits).front(); });
}

Candidates<WeightOnlyConfig> WeightOnlyConfig::candidates(const Problem& problem,
                                                          const Traits& traits, Space space) {
  std::vector<WeightOnlyConfig> shapes = ranked_shapes(problem, traits);
  shapes.resize(
      std::min(shapes.size(), space == Space::exhaustive ? kExhaustiveShapes : kDefaultShapes));
  Candidates<WeightOnlyConfig> found{shapes};
  const auto add = [&](const WeightOnlyConfig& config) {
    if (const auto stopped = config.obstacle(problem, traits)) {
      found.dropped.push_back(*stopped);
    } else if (std::ranges::find(found.valid, config) == found.valid.end()) {
      found.valid.push_back(config);
    }
  };
  for (const auto& [rows, cols, split, stages, prefetch] : shapes) {
    const auto tile = WeightOnlyConfig{rows, cols}.tile(problem);
    add({rows, cols, split, stages_within(traits.shared_bytes_per_block, tile), prefetch});
    if (space == Space::exhaustive) add({rows, cols, split, stages, 2 * prefetch});
  }
  return found;
}

}  // namespace fp8rt::gpu::matmul
