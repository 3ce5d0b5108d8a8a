// Which configurations are worth running: the heuristic's choice, and the tuner's spaces.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <tuple>

#include "core/error.hpp"
#include "gpu/matmul/hopper/fit.hpp"
#include "gpu/memo.hpp"

namespace fp8rt::gpu::matmul {
namespace {

/// With fewer, a block cannot keep enough loads in flight.
constexpr int kFewestStagesOfHalf = 4;

int band_for(const HopperConfig& config, const Problem& problem, const Traits& traits) {
  // Blocks that start together then cover a roughly square part of the output.
  constexpr i64 kBandRows = 2048;
  // Neighbours should share the weight, which is the lhs here.
  if (config.swap && (config.split == 1 || !config.is_split())) return 1;
  const Grid grid = grid_of(config, problem);
  const i64 bands = grid.blocks <= traits.multiprocessors
                        ? 1
                        : ceil_div(grid.down * config.rows * config.cluster_down, kBandRows);
  return static_cast<int>(ceil_div(grid.down, bands));
}

/// Enough to keep the memory busy from one kernel to the next. More would hold up the first loads.
int prefetch_for(const HopperConfig& config, const Problem& problem) {
  if (!is_memory_bound(problem)) return 3;
  const auto rows = static_cast<double>(problem.m + problem.n);
  const double bytes = std::clamp(rows * static_cast<double>(problem.k) / 4, 6e6, 14e6);
  return static_cast<int>(
      std::clamp(std::round(bytes / (rows * config.k * config.split)), 2.0, 16.0));
}

bool is_likely(const HopperConfig& config, const Problem& problem, const Traits& traits) {
  if (config.split > 1 && problem.k <= (2 * config.split - 1) * config.k) return false;
  if (config.is_split()) {
    if (config.split == 1) return config.swap || problem.irregular;
    return config.split != 5 && config.split != 7;
  }
  if (config.cluster() == 6 || config.cluster() > Traits::kMaxCluster) return false;
  const Grid grid = grid_of(config, problem);
  if (grid.lhs_rows <= config.rows * (config.cluster_down - 1) ||
      grid.rhs_rows <= config.cols * (config.cluster_across - 1)) {
    return false;
  }
  // Larger clusters leave a tenth of the SMs idle, and split-K starts new blocks for each tile.
  return (config.cluster() <= 2 && config.split == 1) ||
         grid.blocks <= traits.cluster_reach.at(static_cast<size_t>(config.cluster()));
}

enum class Breadth : u8 { likely, every };

/// Adds the configuration with its stages spelled out, or what stands in its way.
void admit(HopperConfig config, const Problem& problem, const Traits& traits,
           Candidates<HopperConfig>& found) {
  auto stopped = config.obstacle(problem, traits);
  if (!stopped && spills_in_epilogue(config, problem)) {
    stopped = {Obstacle::Kind::registers, "the tile's sums leave no registers for its epilogue"};
  }
  if (stopped) {
    found.dropped.push_back(*stopped);
    return;
  }
  config.stages = static_cast<int>(lay_out(config, problem, traits).layout.stages);
  found.valid.push_back(config);
}

/// Adds the ways to run `shape`, a configuration whose arguments are left at their defaults.
void arrange(const HopperConfig& shape, const Problem& problem, const Traits& traits,
             Breadth breadth, Candidates<HopperConfig>& found) {
  if (breadth == Breadth::likely && !is_likely_kernel(shape, problem)) return;
  constexpr int kClusterShapes = 4;
  constexpr int kMostWideSplit = 4;
  const int clusters = shape.is_split() ? 1 : kClusterShapes;
  const int splits = shape.is_split() ? sm90::kMostSplit : kMostWideSplit;
  for (int variant = 0; variant < clusters * splits; ++variant) {
    HopperConfig config = shape;
    config.cluster_down = 1 + variant % clusters % 2;
    config.cluster_across = 1 + variant % clusters / 2;
    config.split = 1 + variant / clusters;
    // Even an exhaustive search has no use for wide split-K in many waves.
    const bool is_hopeless = !config.is_split() && config.split > 1 &&
                             grid_of(config, problem).blocks > 2 * i64{traits.multiprocessors};
    if (breadth == Breadth::likely ? !is_likely(config, problem, traits) : is_hopeless) continue;
    config.band = band_for(config, problem, traits);
    config.prefetch = prefetch_for(config, problem);
    const size_t before = found.valid.size();
    admit(config, problem, traits, found);
    if (found.valid.size() == before || (breadth == Breadth::likely && !config.is_split()))
      continue;

    config.stages = static_cast<int>(lay_out(config, problem, traits, true).layout.stages);
    if (config.stages >= kFewestStagesOfHalf && leaves_room_for_another(config, problem, traits)) {
      found.valid.push_back(config);
    }
  }
}

// ---- The heuristic ----

constexpr HopperConfig swapped(int rows, int cols) {
  return {rows, cols, 128, sm90::Schedule::split, true};
}
constexpr HopperConfig upright(int rows, int cols) {
  return {rows, cols, 128, sm90::Schedule::split};
}

constexpr HopperConfig wide_swapped(int cols) {
  return {128, cols, 128, sm90::Schedule::cooperative, true};
}

/// It writes an output of any strides.
constexpr HopperConfig kAnyLayout = swapped(64, 64);
/// It runs on any number of multiprocessors.
constexpr HopperConfig kAnyCount{128, 128};

constexpr std::array kShapes{HopperConfig{128, 256},
                             HopperConfig{128, 240},
                             HopperConfig{128, 224},
                             HopperConfig{128, 192},
                             HopperConfig{128, 176},
                             HopperConfig{128, 160},
                             HopperConfig{128, 144},
                             kAnyCount,
                             HopperConfig{128, 112},
                             HopperConfig{128, 96},
                             HopperConfig{128, 80},
                             HopperConfig{128, 64},
                             HopperConfig{192, 128},
                             HopperConfig{64, 128},
                             HopperConfig{64, 96},
                             HopperConfig{64, 64},
                             HopperConfig{128, 128, 128, sm90::Schedule::pingpong},
                             wide_swapped(224),
                             wide_swapped(192),
                             wide_swapped(176),
                             wide_swapped(168),
                             wide_swapped(160),
                             wide_swapped(152),
                             wide_swapped(144),
                             wide_swapped(136),
                             wide_swapped(120),
                             wide_swapped(112),
                             wide_swapped(104),
                             wide_swapped(96),
                             wide_swapped(88),
                             wide_swapped(80),
                             wide_swapped(72),
                             wide_swapped(64),
                             wide_swapped(48),
                             upright(128, 128),
                             upright(128, 96),
                             upright(128, 64),
                             swapped(128, 96),
                             swapped(128, 32),
                             swapped(128, 16),
                             swapped(128, 8),
                             kAnyLayout,
                             swapped(64, 48),
                             swapped(64, 32),
                             swapped(64, 16),
                             swapped(64, 8)};

/// M often changes from call to call, and each new kernel costs a compile, so one weight gets only
/// this many for all M.
constexpr size_t kMostKernelsPerWeight = 24;

/// Each count of tiles fills the last wave differently, until there are many waves.
constexpr std::array<i64, 74> kSampledM{
    1,    4,    8,    16,   24,   32,   40,   48,   64,   80,   96,   112,   128,   144,  160,
    176,  192,  208,  224,  240,  256,  272,  288,  304,  320,  352,  384,   416,   448,  480,
    512,  544,  576,  608,  640,  672,  704,  736,  768,  832,  896,  960,   1024,  1088, 1152,
    1216, 1280, 1344, 1408, 1472, 1536, 1664, 1792, 1920, 2048, 2176, 2304,  2560,  2816, 3072,
    3328, 3584, 4096, 4352, 4736, 5120, 5632, 6144, 6912, 8192, 9216, 11008, 13312, 16384};

/// For each sampled M, a time over the best of all kernels, raised to a power so that bad cases
/// stand out.
constexpr double kLossPower = 8;
using Losses = std::array<double, kSampledM.size()>;
constexpr double kCannotRun = 1e30;

Traits typical_hopper(bool batch_invariant) {
  return {.multiprocessors = 132,
          .shared_bytes_per_block = 227 * 1024,
          .shared_bytes_per_multiprocessor = 228 * 1024,
          .batch_invariant = batch_invariant,
          .cluster_reach = {0, 132, 132, 117, 120, 110, 102, 105, 120}};
}

std::vector<Losses> losses_of_shapes(Problem problem, const Traits& traits) {
  std::vector<Losses> losses(kShapes.size());
  Candidates<HopperConfig> found;
  for (size_t sample = 0; sample < kSampledM.size(); ++sample) {
    problem.set_callers_m(kSampledM.at(sample));
    double best = kCannotRun;
    for (size_t shape = 0; shape < kShapes.size(); ++shape) {
      found = {};
      arrange(kShapes.at(shape), problem, traits, Breadth::likely, found);
      double& time = losses[shape].at(sample) = kCannotRun;
      for (const HopperConfig& config : found.valid) {
        time = std::min(time, estimated_time(config, problem, traits));
      }
      best = std::min(best, time);
    }
    for (Losses& each : losses) each.at(sample) = std::pow(each.at(sample) / best, kLossPower);
  }
  return losses;
}

/// Adds one kernel at a time, always the one that helps most.
std::vector<HopperConfig> choose_greedily(const Problem& problem, const Traits& traits) {
  const std::vector<Losses> losses = losses_of_shapes(problem, traits);
  Losses left;
  left.fill(std::numeric_limits<double>::infinity());
  const auto total_with = [&](const Losses& added) {
    double total = 0;
    for (size_t sample = 0; sample < left.size(); ++sample) {
      total += std::min(left.at(sample), added.at(sample));
    }
    return total;
  };
  std::vector<HopperConfig> chosen;
  const HopperConfig& first = problem.irregular ? kAnyLayout : kAnyCount;
  auto next = static_cast<size_t>(std::ranges::find(kShapes, first) - kShapes.begin());
  while (true) {
    chosen.push_back(kShapes.at(next));
    std::ranges::transform(left, losses[next], left.begin(), std::ranges::min);
    next = static_cast<size_t>(std::ranges::min_element(losses, {}, total_with) - losses.begin());
    const bool helps = total_with(losses[next]) < total_with(left);
    if (!helps || chosen.size() == kMostKernelsPerWeight) return chosen;
  }
}

HopperConfig cheapest(const Problem& problem, const Traits& traits) {
  Candidates<HopperConfig> found;
  for (const HopperConfig& shape : HopperConfig::shortlist(problem, traits)) {
    arrange(shape, problem, traits, Breadth::likely, found);
  }
  if (found.valid.empty()) {
    invalid("out is ", problem.m, 'x', problem.n, ", which has too many tiles for one launch");
  }
  return std::ranges::min(found.valid, {}, [&](const HopperConfig& config) {
    return estimated_time(config, problem, traits);
  });
}

// ---- The tuner's spaces ----

using sm90::Schedule;

/// Compiling takes most of a default search.
constexpr size_t kDefaultKernels = 12;
constexpr size_t kDefaultArrangements = 32;
constexpr size_t kDefaultVaried = 3;
constexpr size_t kExhaustiveVaried = 12;

std::vector<HopperConfig> every_shape() {
  std::vector<HopperConfig> shapes;
  for (int cols = 64; cols <= 256; cols += 16) shapes.push_back({128, cols});
  shapes.push_back(wide_swapped(48));
  for (int cols = 64; cols <= 256; cols += cols < 192 ? 8 : 32)
    shapes.push_back(wide_swapped(cols));
  for (const int cols : {64, 96, 128, 256}) shapes.push_back({64, cols});
  for (const int cols : {128, 192}) shapes.push_back({192, cols});
  for (const int cols : {128, 192, 256}) shapes.push_back({256, cols});
  for (const int k : {16, 32, 64, 256}) shapes.push_back({128, 256, k});
  shapes.push_back({128, 128, 128, Schedule::pingpong});
  shapes.push_back({64, 256, 128, Schedule::pingpong});
  for (const int rows : {64, 128}) {
    for (const int cols : {8, 16, 32, 48, 64, 96, 128}) {
      shapes.push_back({rows, cols, 128, Schedule::split, true});
    }
  }
  for (const int cols : {64, 96, 128}) shapes.push_back({128, cols, 128, Schedule::split});
  return shapes;
}

void keep_likeliest(std::vector<HopperConfig>& ranked, const Problem& problem) {
  std::vector<Kernel> kernels;
  std::vector<HopperConfig> kept;
  for (const HopperConfig& config : ranked) {
    const Kernel kernel = config.kernel(problem);
    if (std::ranges::find(kernels, kernel) == kernels.end()) {
      if (kernels.size() == kDefaultKernels) continue;
      kernels.push_back(kernel);
    }
    kept.push_back(config);
    if (kept.size() == kDefaultArrangements) break;
  }
  ranked = std::move(kept);
}

/// Changes one at a time of the arguments that the estimate is blind to, or nearly.
void vary(const HopperConfig& config, const Problem& problem, const Traits& traits,
          Candidates<HopperConfig>& found) {
  const auto with = [&](int HopperConfig::* field, int value) {
    HopperConfig varied = config;
    varied.*field = value;
    admit(varied, problem, traits, found);
  };
  for (const int stages : {3, 6}) with(&HopperConfig::stages, stages);
  const i64 down = grid_of(config, problem).down;
  for (const i64 band : {1, 4, 32})
    with(&HopperConfig::band, static_cast<int>(std::min(band, down)));
  for (const int steps : {config.prefetch / 2, config.prefetch * 2})
    with(&HopperConfig::prefetch, steps);
}

// ---- Groups. The host can only guess at their sizes, so a few tiles serve them all. ----

/// The default space comes first.
constexpr std::array kGroupedShapes{
    HopperConfig{128, 256}, HopperConfig{128, 192}, HopperConfig{192, 128}, HopperConfig{64, 128},
    HopperConfig{128, 128}, HopperConfig{64, 256},  HopperConfig{64, 64}};
constexpr size_t kDefaultGroupedShapes = 5;

Candidates<HopperConfig> grouped_candidates(const Problem& problem, const Traits& traits,
                                            Space space) {
  constexpr int kBandRows = 2048;
  Candidates<HopperConfig> found;
  for (HopperConfig config : grouped_shapes(problem, space)) {
    for (const auto& [down, across] : {std::pair{1, 1}, {1, 2}, {2, 1}}) {
      config.cluster_down = down;
      config.cluster_across = across;
      config.band = ceil_div(kBandRows, config.rows * down);
      config.prefetch = 0;
      admit(config, problem, traits, found);
    }
  }
  if (found.valid.empty()) invalid("out has too many tiles for one launch");

  const std::vector<HopperConfig> likely = grouped_shapes(problem, Space::standard);
  std::ranges::stable_sort(found.valid, {}, [&](const HopperConfig& config) {
    const HopperConfig shape{config.rows, config.cols};
    return std::pair(std::ranges::find(likely, shape) == likely.end(),
                     estimated_grouped_time(config, problem, traits));
  });
  return found;
}

}  // namespace

std::vector<HopperConfig> grouped_shapes(const Problem& problem, Space space) {
  std::vector shapes(kGroupedShapes.begin(), kGroupedShapes.end());
  if (space != Space::exhaustive) shapes.resize(kDefaultGroupedShapes);
  // With a scale for each column, the widest tile has neither the registers nor the stages it
  // needs.
  std::erase_if(shapes, [&](const HopperConfig& shape) {
    return shape.cols == sm90::kLongestBox && tile_of(shape, problem).sums == sm90::Sums::rows;
  });
  return shapes;
}

bool is_likely_kernel(const HopperConfig& shape, const Problem& problem) {
  // Beyond this the tokens no longer stay in L2 while a swapped kernel walks down the weight.
  constexpr i64 kMostSwappedTokens = 3200;
  if (shape.is_split() || !shape.swap) return true;
  // Swapped, each column would have a block scale of its own, and reading those from shared memory
  // costs more than the finer tile saves. An unaligned output leaves faster in long rows.
  return problem.m <= kMostSwappedTokens && !problem.scales_along_k() && problem.n % 8 == 0;
}

std::span<const HopperConfig> kernel_shapes(Space space) {
  // Never destroyed, since another thread may be in a call while the process exits.
  static const auto* const kEvery = new std::vector<HopperConfig>(every_shape());
  return space == Space::exhaustive ? std::span<const HopperConfig>(*kEvery) : kShapes;
}

/// It depends on neither M nor the GPU, so that a cache baked for a problem holds all that it
/// needs.
std::vector<HopperConfig> HopperConfig::shortlist(const Problem& problem, const Traits& traits) {
  if (problem.is_grouped()) return grouped_shapes(problem, Space::standard);
  Problem weight = problem;
  weight.set_callers_m(0);
  // K is the batch in a weight's gradient, and so may change as often as M.
  weight.k = static_cast<i64>(std::bit_floor(static_cast<u64>(problem.k + problem.k / 2)));
  return remembered(std::pair(weight, traits.batch_invariant), hash_of(weight), [&] {
    return choose_greedily(weight, typical_hopper(traits.batch_invariant));
  });
}

HopperConfig HopperConfig::choose(const Problem& problem, const Traits& traits) {
  const std::tuple key{problem, traits.cluster_reach, traits.shared_bytes_per_block, traits.limited,
                       traits.batch_invariant};
  return remembered(key, hash_of(problem), [&] {
    return problem.is_grouped() ? grouped_candidates(problem, traits, Space::standard).valid.front()
                                : cheapest(problem, traits);
  });
}

Candidates<HopperConfig> HopperConfig::candidates(const Problem& problem, const Traits& traits,
                                                  Space space) {
  if (problem.is_grouped()) return grouped_candidates(problem, traits, space);
  const bool exhaustive = space == Space::exhaustive;
  Problem exact = problem;
  if (is_fp8(problem.out)) exact.out = DType::float32;
  const HopperConfig choice = choose(exact, traits);

  Candidates<HopperConfig> found;
  admit(is_fp8(problem.out) ? choice.with_fp8_output() : choice, problem, traits, found);
  for (const HopperConfig& shape : kernel_shapes(space)) {
    arrange(shape, problem, traits, exhaustive ? Breadth::every : Breadth::likely, found);
  }
  std::vector<HopperConfig>& valid = found.valid;
  std::ranges::stable_sort(valid.begin() + 1, valid.end(), {}, [&](const HopperConfig& config) {
    return estimated_time(config, problem, traits);
  });
  if (!exhaustive) keep_likeliest(valid, problem);
  const size_t varied = std::min(valid.size(), exhaustive ? kExhaustiveVaried : kDefaultVaried);
  for (size_t index = 0; index < varied; ++index)
    vary(HopperConfig(valid[index]), problem, traits, found);

  std::vector<HopperConfig> distinct;
  for (const HopperConfig& config : valid) {
    if (std::ranges::find(distinct, config) == distinct.end()) distinct.push_back(config);
  }
  valid = std::move(distinct);
  return found;
}

}  // namespace fp8rt::gpu::matmul
