#include <algorithm>
#include <unordered_set>

#include "gpu/matmul/choice.hpp"
#include "gpu/tuning/kernels.hpp"
#include "gpu/tuning/matmul_data.hpp"
#include "gpu/tuning/tuner.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using matmul::Choice;
using matmul::Obstacle;

class MatmulWorkload final : public Workload {
 public:
  MatmulWorkload(Backend& backend, matmul::AnyMatmul planned) : data_(backend, planned) {}

  i64 copies() const override { return data_.copies(); }

  double rough_seconds() const override {
    const matmul::Problem problem = data_.problem();
    const auto m = static_cast<double>(problem.m * problem.matrices());
    const auto n = static_cast<double>(problem.n);
    const auto k = static_cast<double>(problem.typical_k());
    const auto weights = static_cast<double>(std::max<i64>(problem.groups, 1));
    return std::max(2 * m * n * k / 1.5e15, (m * k + weights * n * k + m * n) / 3e12);
  }

  Step step(const std::string& line, i64 copy) const override { return data_.step(copy, line); }

  void generate(Sequence& sequence) const override { data_.generate(sequence); }
  void reset_output(Sequence& sequence) const override { data_.reset_output(sequence); }

  std::string judge(Comparer& comparer) const override {
    return describe_mismatch(comparer.compare(data_.result(), data_.exact()), data_.problem());
  }

 private:
  MatmulData data_;
};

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

template <class MatmulStep>
Job job_for(const MatmulStep& step, const Gpu& gpu, TuningStore& store, Tuning& tuning) {
  const Matmul& product = matmul::AnyMatmul(step).product;
  const auto found = Choice::candidates(step, gpu.traits, tuning.space);
  for (const Obstacle& obstacle : found.dropped) ++dropped_count(tuning.result, obstacle.kind);

  Job job{.support = matmul_support_kernels(),
          .subject = concat(product.m(), 'x', product.n(), 'x', product.k())};
  std::vector<Choice> configs;
  const auto add = [&](const Choice& config) {
    if (std::ranges::find(configs, config) != configs.end()) return;
    configs.push_back(config);
    job.candidates.push_back({concat(config), config.kernels(matmul::Problem::of(step))});
  };
  add(found.valid.at(0));
  for (const Choice& stored : store.stored(step)) {
    if (!stored.obstacle_as_winner(step, gpu.traits)) add(stored);
  }
  job.baselines = configs.size();
  for (const Choice& config : std::span(found.valid).subspan(1)) {
    if (const auto obstacle = config.obstacle_as_winner(step, gpu.traits)) {
      ++dropped_count(tuning.result, obstacle->kind);
    } else {
      add(config);
    }
  }

  job.make_workload = [&gpu, step] { return make_matmul_workload(gpu.backend, step); };
  job.store_winner = [&gpu, &store, step, configs](size_t index) {
    // A fused call that was prepared must find the new winner's kernel ready too.
    gpu.kernels.prepare(configs[index].kernels_as_winner(step, gpu.traits));
    store.store(step, configs[index]);
  };
  return job;
}

}  // namespace

std::unique_ptr<Workload> make_matmul_workload(Backend& backend, matmul::AnyMatmul planned) {
  return std::make_unique<MatmulWorkload>(backend, planned);
}

void add_matmul_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning,
                     std::vector<Job>& jobs) {
  std::unordered_set<Key, KeyHash> keys;
  for (const Step& step : steps) {
    const auto any = matmul::AnyMatmul::in(step);
    if (!any || !matmul::has_choices(*any) || !keys.insert(Key::of(*any, gpu.traits)).second) {
      continue;
    }
    jobs.push_back(any->grouped != nullptr ? job_for(*any->grouped, gpu, store, tuning)
                                           : job_for(unfused(any->product), gpu, store, tuning));
  }
}

}  // namespace fp8rt::gpu::tuning
