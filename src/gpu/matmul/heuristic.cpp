#include "gpu/matmul/heuristic.hpp"

#include <algorithm>
#include <tuple>

#include "core/error.hpp"
#include "gpu/matmul/arrange.hpp"
#include "gpu/matmul/cost.hpp"
#include "gpu/matmul/memo.hpp"
#include "gpu/matmul/shortlist.hpp"

namespace fp8rt::gpu::matmul {
namespace {

Config cheapest(const Problem& problem, const Traits& traits) {
  Arrangements found;
  for (const Config& shape : shortlist(problem)) {
    arrange(shape, problem, traits, Breadth::likely, found);
  }
  if (found.valid.empty()) {
    invalid("out is ", problem.m, 'x', problem.n, ", which has too many tiles for one launch");
  }
  return std::ranges::min(found.valid, {}, [&](const Config& config) {
    return estimated_time(config, problem, traits);
  });
}

}  // namespace

Config heuristic_choice(const Problem& problem, const Traits& traits) {
  const std::tuple key{problem, traits.cluster_reach, traits.shared_bytes_per_block,
                       traits.limited};
  return remembered(key, hash_of(problem), [&] { return cheapest(problem, traits); });
}

Config with_fp8_output(Config exact) {
  Config config = exact;
  config.stages = 0;
  if (exact.is_split()) {
    config.swap = true;
    config.rows = sm90::kScaleBlock;
    config.cols = std::min(exact.swap ? exact.cols : exact.rows, 128);
  } else {
    config.rows = 128;
    config.cols = exact.cols > 128 ? 256 : 128;
    config.schedule = sm90::Schedule::cooperative;
  }
  return config;
}

}  // namespace fp8rt::gpu::matmul
