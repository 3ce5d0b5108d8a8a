// Tunes a plan: lists the candidates of each tunable step, compiles them all, searches and stores.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "gpu/tuning/store.hpp"
#include "gpu/tuning/trials.hpp"

namespace fp8rt::gpu::tuning {

/// As Backend::tune.
void tune(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning);

/// The search for one winner, of a matmul or of quantizing.
struct Job {
  struct Candidate {
    std::string line;
    std::vector<Kernel> kernels;
  };

  std::vector<Candidate> candidates;  ///< In the order of a SearchSpace.
  size_t baselines = 0;
  std::vector<Kernel> support;  ///< All that the search launches besides its candidates.
  std::string subject;          ///< For messages.
  std::function<std::unique_ptr<Workload>()> make_workload;
  /// Stores the candidate at this index as the winner.
  std::function<void(size_t)> store_winner;
};

/// `planned` has no fused output.
std::unique_ptr<Workload> make_matmul_workload(Backend& backend, matmul::AnyMatmul planned);

/// Each adds a job for every key among its kind of step. They refer to `gpu` and `store`.
void add_matmul_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning,
                     std::vector<Job>& jobs);
void add_quantize_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Space space,
                       std::vector<Job>& jobs);

}  // namespace fp8rt::gpu::tuning
