#include "gpu/tuning/tuner.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/error.hpp"
#include "gpu/matmul/choice.hpp"
#include "gpu/tuning/kernels.hpp"
#include "gpu/tuning/winner.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using matmul::Choice;
using matmul::Obstacle;

/// The search for one key's winner.
struct Job {
  Matmul step;
  std::vector<Choice> configs;  ///< In the order of a Field.
  size_t incumbents = 0;

  Kernel kernel_of(const Choice& config) const {
    return matmul::kernel_for(config, matmul::Problem::of(step));
  }
};

using Failures = std::unordered_map<Kernel, std::string, KernelHash>;

i32& dropped_count(fp8rt_tune_result& result, Obstacle::Kind kind) {
  if (kind == Obstacle::Kind::k_block) return result.dropped_k_block;
  if (kind == Obstacle::Kind::transfer) return result.dropped_transfer;
  if (kind == Obstacle::Kind::shared_memory) return result.dropped_shared_memory;
  if (kind == Obstacle::Kind::registers) return result.dropped_registers;
  return result.dropped_unsuited;
}

Matmul unfused(Matmul step) {
  if (step.fused) step.out = padded_matrix(DType::float32, step.m(), step.n());
  step.fused.reset();
  return step;
}

Job job_for(const Matmul& step, const Traits& traits, TuningStore& store, Tuning& tuning) {
  const auto found = matmul::choices_for(step, traits, tuning.space);
  for (const Obstacle& obstacle : found.dropped) ++dropped_count(tuning.result, obstacle.kind);

  Job job{step, {found.valid.at(0)}};
  const auto add = [&](const Choice& config) {
    if (std::ranges::find(job.configs, config) == job.configs.end()) job.configs.push_back(config);
  };
  for (const Choice& stored : store.incumbents(step)) {
    if (!winner_obstacle(stored, step, traits)) add(stored);
  }
  job.incumbents = job.configs.size();
  for (const Choice& config : std::span(found.valid).subspan(1)) {
    if (const auto obstacle = winner_obstacle(config, step, traits)) {
      ++dropped_count(tuning.result, obstacle->kind);
    } else {
      add(config);
    }
  }
  return job;
}

std::vector<Job> jobs_for(Steps steps, const Traits& traits, TuningStore& store, Tuning& tuning) {
  std::vector<Job> jobs;
  std::unordered_set<Key, KeyHash> keys;
  for (const Step& step : steps) {
    const auto* product = std::get_if<Matmul>(&step);
    if (product != nullptr && matmul::has_choices(*product) &&
        keys.insert(Key::of(*product, traits)).second) {
      jobs.push_back(job_for(unfused(*product), traits, store, tuning));
    }
  }
  return jobs;
}

/// The support kernels are quick to compile, so they go last and fill the gaps.
std::vector<Kernel> kernels_of(std::span<const Job> jobs) {
  std::vector<Kernel> kernels;
  std::unordered_set<Kernel, KernelHash> seen;
  for (const Job& job : jobs) {
    for (const Choice& config : job.configs) {
      const Kernel kernel = job.kernel_of(config);
      if (seen.insert(kernel).second) kernels.push_back(kernel);
    }
  }
  for (const Kernel& kernel : support_kernels()) kernels.push_back(kernel);
  return kernels;
}

/// Throws a failure that is not a candidate's own fault, such as the lack of a compiler.
Failures compile(std::span<const Kernel> kernels, KernelLibrary& library, Progress& progress) {
  const size_t first_support = kernels.size() - support_kernels().size();
  Failures failures;
  library.prepare(kernels, [&](size_t index, const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const Error& error) {
      const bool own_fault =
          error.status() == FP8RT_COMPILE_FAILED || error.status() == FP8RT_DEVICE_FAILED;
      if (!own_fault || index >= first_support) throw;
      failures.emplace(kernels[index], concat("it does not compile or load: ", error.what()));
    }
    progress.step();
    return progress.cancelled();
  });
  return failures;
}

Field field_of(const Job& job, const Failures& failures) {
  Field field{.incumbents = job.incumbents};
  for (const Choice& config : job.configs) {
    const auto failed = failures.find(job.kernel_of(config));
    field.candidates.push_back({concat(config), failed == failures.end() ? "" : failed->second});
  }
  return field;
}

}  // namespace

void tune(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning) {
  const std::vector<Job> jobs = jobs_for(steps, gpu.traits, store, tuning);
  if (jobs.empty()) return;
  const std::vector<Kernel> kernels = kernels_of(jobs);
  i64 total = std::ssize(kernels);
  for (const Job& job : jobs) total += std::ssize(job.configs);
  Progress progress(tuning, total);

  const Failures failures = compile(kernels, gpu.kernels, progress);
  for (const Job& job : jobs) {
    if (progress.cancelled()) break;
    const std::optional<size_t> index =
        search(field_of(job, failures), *make_trials(gpu, job.step), progress, tuning.result);
    if (!index) continue;
    // A fused call that was prepared must find the new winner's kernel ready too.
    gpu.kernels.prepare(winner_kernels(job.configs[*index], job.step));
    store.store(job.step, job.configs[*index]);
  }
  if (progress.cancelled()) {
    fail(FP8RT_CANCELLED, "the progress callback cancelled the search, after ", tuning.result.timed,
         " configurations were timed");
  }
}

}  // namespace fp8rt::gpu::tuning
