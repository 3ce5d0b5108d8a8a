#include "gpu/matmul/space.hpp"

#include <algorithm>

#include "gpu/matmul/cost.hpp"
#include "gpu/matmul/families.hpp"
#include "gpu/matmul/heuristic.hpp"
#include "gpu/matmul/shortlist.hpp"

namespace fp8rt::gpu::matmul {
namespace {

using sm90::Schedule;

/// Compiling takes most of a default search.
constexpr size_t kDefaultKernels = 12;
constexpr size_t kDefaultArrangements = 32;
constexpr size_t kDefaultVaried = 3;
constexpr size_t kExhaustiveVaried = 12;

std::vector<Config> every_shape() {
  std::vector<Config> shapes;
  for (int cols = 64; cols <= 256; cols += 16) shapes.push_back({128, cols});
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

void keep_likeliest(std::vector<Config>& ranked, const Problem& problem) {
  std::vector<Kernel> kernels;
  std::vector<Config> kept;
  for (const Config& config : ranked) {
    const Kernel kernel = kernel_for(config, problem);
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
void vary(const Config& config, const Problem& problem, const Traits& traits, Arrangements& found) {
  const auto with = [&](int Config::* field, int value) {
    Config varied = config;
    varied.*field = value;
    admit(varied, problem, traits, found);
  };
  for (const int stages : {3, 6}) with(&Config::stages, stages);
  const i64 down = grid_of(config, problem).down;
  for (const i64 band : {1, 4, 32}) with(&Config::band, static_cast<int>(std::min(band, down)));
  for (const int steps : {config.prefetch / 2, config.prefetch * 2}) with(&Config::prefetch, steps);
}

}  // namespace

std::span<const Config> kernel_shapes(Space space) {
  // Never destroyed, since another thread may be in a call while the process exits.
  static const auto* const kEvery = new std::vector<Config>(every_shape());
  return space == Space::exhaustive ? std::span<const Config>(*kEvery) : heuristic_shapes();
}

Arrangements candidates(const Problem& problem, const Traits& traits, Space space) {
  const bool exhaustive = space == Space::exhaustive;
  Problem exact = problem;
  if (is_fp8(problem.out)) exact.out = DType::float32;
  const Config choice = heuristic_choice(exact, traits);

  Arrangements found;
  admit(is_fp8(problem.out) ? with_fp8_output(choice) : choice, problem, traits, found);
  for (const Config& shape : kernel_shapes(space)) {
    arrange(shape, problem, traits, exhaustive ? Breadth::every : Breadth::likely, found);
  }
  std::vector<Config>& valid = found.valid;
  std::ranges::stable_sort(valid.begin() + 1, valid.end(), {}, [&](const Config& config) {
    return estimated_time(config, problem, traits);
  });
  if (!exhaustive) keep_likeliest(valid, problem);
  const size_t varied = std::min(valid.size(), exhaustive ? kExhaustiveVaried : kDefaultVaried);
  for (size_t index = 0; index < varied; ++index)
    vary(Config(valid[index]), problem, traits, found);

  std::vector<Config> distinct;
  for (const Config& config : valid) {
    if (std::ranges::find(distinct, config) == distinct.end()) distinct.push_back(config);
  }
  valid = std::move(distinct);
  return found;
}

}  // namespace fp8rt::gpu::matmul
