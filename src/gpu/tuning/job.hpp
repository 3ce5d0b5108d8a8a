// The search for one winner, of a matmul or of quantizing.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "gpu/tuning/store.hpp"
#include "gpu/tuning/trials.hpp"

namespace fp8rt::gpu::tuning {

struct Job {
  struct Entrant {
    std::string line;
    std::vector<Kernel> kernels;
  };

  std::vector<Entrant> entrants;  ///< In the order of a Field.
  size_t incumbents = 0;
  std::vector<Kernel> support;  ///< All that the search launches besides its entrants.
  std::string subject;          ///< For messages.
  std::function<std::unique_ptr<Workload>()> make_workload;
  /// Stores the entrant at this index as the winner.
  std::function<void(size_t)> crown;
};

/// `planned` has no fused output.
std::unique_ptr<Workload> make_matmul_workload(Backend& backend, const Matmul& planned);

/// Each adds a job for every key among its kind of step. They refer to `gpu` and `store`.
void add_matmul_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning,
                     std::vector<Job>& jobs);
void add_quantize_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Space space,
                       std::vector<Job>& jobs);

}  // namespace fp8rt::gpu::tuning
