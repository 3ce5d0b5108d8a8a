#include "gpu/matmul/shortlist.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "gpu/matmul/arrange.hpp"
#include "gpu/matmul/cost.hpp"
#include "gpu/matmul/memo.hpp"

namespace fp8rt::gpu::matmul {
namespace {

constexpr Config swapped(int rows, int cols) {
  return {rows, cols, 128, sm90::Schedule::split, true};
}
constexpr Config upright(int rows, int cols) { return {rows, cols, 128, sm90::Schedule::split}; }

/// It writes an output of any strides.
constexpr Config kAnyLayout = swapped(64, 64);
/// It runs on any number of multiprocessors.
constexpr Config kAnyCount{128, 128};

constexpr std::array kShapes{Config{128, 256},  Config{128, 224},
                             Config{128, 192},  Config{128, 176},
                             Config{128, 160},  Config{128, 144},
                             kAnyCount,         Config{128, 112},
                             Config{128, 96},   Config{128, 64},
                             Config{64, 128},   Config{64, 96},
                             Config{64, 64},    Config{128, 128, 128, sm90::Schedule::pingpong},
                             upright(128, 128), upright(128, 96),
                             upright(128, 64),  swapped(128, 96),
                             swapped(128, 32),  swapped(128, 16),
                             swapped(128, 8),   kAnyLayout,
                             swapped(64, 48),   swapped(64, 32),
                             swapped(64, 8)};

/// Each count of tiles fills the last wave differently, until there are many waves.
constexpr std::array<i64, 46> kSampledM{
    1,    4,    8,    16,   24,   32,   40,   48,    64,    80,   96,   112,
    128,  192,  256,  384,  512,  640,  768,  896,   1024,  1152, 1280, 1408,
    1536, 1664, 1792, 2048, 2304, 2560, 2816, 3072,  3328,  3584, 4096, 4352,
    4736, 5120, 5632, 6144, 6912, 8192, 9216, 11008, 13312, 16384};

/// For each sampled M, a time over the best of all kernels, raised to a power so that bad cases
/// stand out.
constexpr double kLossPower = 8;
using Losses = std::array<double, kSampledM.size()>;
constexpr double kCannotRun = 1e30;

Traits typical_hopper() {
  return {.multiprocessors = 132,
          .shared_bytes_per_block = 227 * 1024,
          .shared_bytes_per_multiprocessor = 228 * 1024,
          .cluster_reach = {0, 132, 132, 117, 120, 110, 102, 105, 120}};
}

std::vector<Losses> losses_of_shapes(Problem problem) {
  const Traits traits = typical_hopper();
  std::vector<Losses> losses(kShapes.size());
  Arrangements found;
  for (size_t sample = 0; sample < kSampledM.size(); ++sample) {
    problem.set_callers_m(kSampledM.at(sample));
    double best = kCannotRun;
    for (size_t shape = 0; shape < kShapes.size(); ++shape) {
      found = {};
      arrange(kShapes.at(shape), problem, traits, Breadth::likely, found);
      double& time = losses[shape].at(sample) = kCannotRun;
      for (const Config& config : found.valid) {
        time = std::min(time, estimated_time(config, problem, traits));
      }
      best = std::min(best, time);
    }
    for (Losses& each : losses) each.at(sample) = std::pow(each.at(sample) / best, kLossPower);
  }
  return losses;
}

/// Adds one kernel at a time, always the one that helps most.
std::vector<Config> choose_greedily(const Problem& problem) {
  const std::vector<Losses> losses = losses_of_shapes(problem);
  Losses left;
  left.fill(std::numeric_limits<double>::infinity());
  const auto total_with = [&](const Losses& added) {
    double total = 0;
    for (size_t sample = 0; sample < left.size(); ++sample) {
      total += std::min(left.at(sample), added.at(sample));
    }
    return total;
  };
  std::vector<Config> chosen;
  const Config& first = problem.irregular ? kAnyLayout : kAnyCount;
  auto next = static_cast<size_t>(std::ranges::find(kShapes, first) - kShapes.begin());
  while (true) {
    chosen.push_back(kShapes.at(next));
    std::ranges::transform(left, losses[next], left.begin(), std::ranges::min);
    next = static_cast<size_t>(std::ranges::min_element(losses, {}, total_with) - losses.begin());
    const bool helps = total_with(losses[next]) < total_with(left);
    if (!helps || chosen.size() == kMostKernelsPerWeight) return chosen;
  }
}

}  // namespace

std::span<const Config> heuristic_shapes() { return kShapes; }

std::vector<Config> shortlist(const Problem& problem) {
  Problem weight = problem;
  weight.set_callers_m(0);
  // K is the batch in a weight's gradient, and so may change as often as M.
  weight.k = static_cast<i64>(std::bit_floor(static_cast<u64>(problem.k + problem.k / 2)));
  return remembered(weight, hash_of(weight), [&] { return choose_greedily(weight); });
}

}  // namespace fp8rt::gpu::matmul
