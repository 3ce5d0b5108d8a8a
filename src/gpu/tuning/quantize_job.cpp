#include <algorithm>
#include <unordered_set>

#include "gpu/elementwise/strategies.hpp"
#include "gpu/lower.hpp"
#include "gpu/tuning/job.hpp"
#include "gpu/tuning/kernels.hpp"
#include "gpu/tuning/quantize_workload.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using namespace elementwise;

/// The kernels that `lower` launches.
template <class Lower>
std::vector<Kernel> kernels_of(const Traits& traits, Lower lower) {
  Scratch scratch;
  Sequence sequence(Purpose::explain, traits, scratch, nullptr, nullptr);
  lower(sequence);
  std::vector<Kernel> kernels;
  for (const Launch& launch : sequence.launches()) kernels.push_back(launch.kernel);
  return kernels;
}

Job job_for(const Quantize& step, const Gpu& gpu, TuningStore& store, Space space) {
  const Patches patches(step);
  Job job{.support = quantize_support_kernels(step.x.dtype), .subject = concat(step.x)};
  std::vector<Strategy> strategies;
  const auto add = [&](const Strategy& strategy) {
    if (std::ranges::find(strategies, strategy) != strategies.end()) return;
    strategies.push_back(strategy);
    Quantize pinned = step;
    pinned.config = concat(strategy);
    job.entrants.push_back(
        {pinned.config, kernels_of(gpu.traits, [&](Sequence& into) { lower(pinned, into); })});
  };
  const std::vector<Strategy> found = strategies_for(patches, gpu.traits, space);
  add(found.at(0));
  for (const Strategy& stored : store.incumbents(patches)) {
    if (obstacle(stored, patches, gpu.traits).empty()) add(stored);
  }
  job.incumbents = strategies.size();
  std::ranges::for_each(found, add);

  job.make_workload = [&gpu, step] { return make_quantize_workload(gpu.backend, step); };
  job.crown = [&store, patches, strategies](size_t index) {
    store.store(patches, strategies[index]);
  };
  return job;
}

}  // namespace

void add_quantize_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Space space,
                       std::vector<Job>& jobs) {
  std::unordered_set<std::string> keys;
  for (size_t i = 0; i < steps.size(); ++i) {
    const auto* step = std::get_if<Quantize>(&steps[i]);
    if (step == nullptr || !has_strategies(*step)) continue;
    const Patches patches(*step);
    const Quantize* partner = partner_of(steps, i);
    if (partner != nullptr && has_strategies(*partner) &&
        crew_for_both(patches, Patches(*partner), gpu.traits)) {
      ++i;  // Their one launch heeds no winner.
    } else if (keys.insert(key_of(patches, gpu.traits)).second) {
      jobs.push_back(job_for(*step, gpu, store, space));
    }
  }
}

}  // namespace fp8rt::gpu::tuning
