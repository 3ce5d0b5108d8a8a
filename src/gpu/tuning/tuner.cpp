#include "gpu/tuning/tuner.hpp"

#include <unordered_map>
#include <unordered_set>

#include "core/error.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using Failures = std::unordered_map<Kernel, std::string, KernelHash>;

struct Kernels {
  std::vector<Kernel> all;
  /// The candidates' come first. The rest are quick to compile, so they fill the gaps at the end.
  size_t of_candidates = 0;
};

Kernels kernels_of(std::span<const Job> jobs) {
  Kernels kernels;
  std::unordered_set<Kernel, KernelHash> seen;
  const auto add = [&](std::span<const Kernel> more) {
    for (const Kernel& kernel : more) {
      if (seen.insert(kernel).second) kernels.all.push_back(kernel);
    }
  };
  for (const Job& job : jobs) {
    for (const Job::Candidate& candidate : job.candidates) add(candidate.kernels);
  }
  kernels.of_candidates = kernels.all.size();
  for (const Job& job : jobs) add(job.support);
  return kernels;
}

/// Throws a failure that is not a candidate's own fault, such as the lack of a compiler.
Failures compile(const Kernels& kernels, KernelLibrary& library, Progress& progress) {
  Failures failures;
  library.prepare(kernels.all, [&](size_t index, const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const Error& error) {
      const bool own_fault =
          error.status() == FP8RT_COMPILE_FAILED || error.status() == FP8RT_DEVICE_FAILED;
      if (!own_fault || index >= kernels.of_candidates) throw;
      failures.emplace(kernels.all[index], concat("it does not compile or load: ", error.what()));
    }
    progress.step();
    return progress.cancelled();
  });
  return failures;
}

SearchSpace space_of(const Job& job, const Failures& failures) {
  SearchSpace space{.baselines = job.baselines};
  for (const auto& [line, kernels] : job.candidates) {
    Candidate& candidate = space.candidates.emplace_back(Candidate{line});
    for (const Kernel& kernel : kernels) {
      if (const auto failed = failures.find(kernel); failed != failures.end()) {
        candidate.failure = failed->second;
      }
    }
  }
  return space;
}

std::unique_ptr<Trials> trials_of(const Job& job, const Gpu& gpu) {
  try {
    return make_trials(gpu, job.make_workload());
  } catch (const Error& error) {
    fail(error.status(), error.what(),
         " (making the tuner's own operands, output and reference for ", job.subject, ")");
  }
}

}  // namespace

void tune(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning) {
  std::vector<Job> jobs;
  add_matmul_jobs(steps, gpu, store, tuning, jobs);
  add_quantize_jobs(steps, gpu, store, tuning.space, jobs);
  if (jobs.empty()) return;
  const Kernels kernels = kernels_of(jobs);
  i64 total = std::ssize(kernels.all);
  for (const Job& job : jobs) total += std::ssize(job.candidates);
  Progress progress(tuning, total);

  const Failures failures = compile(kernels, gpu.kernels, progress);
  for (const Job& job : jobs) {
    if (progress.cancelled()) break;
    const std::optional<size_t> index =
        search(space_of(job, failures), *trials_of(job, gpu), progress, tuning.result);
    if (index) job.store_winner(*index);
  }
  if (progress.cancelled()) {
    fail(FP8RT_CANCELLED, "the progress callback cancelled the search, after ", tuning.result.timed,
         " configurations were timed");
  }
}

}  // namespace fp8rt::gpu::tuning
