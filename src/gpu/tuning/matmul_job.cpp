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
  MatmulWorkload(Backend& backend, const Matmul& planned) : data_(backend, planned) {}

  i64 copies() const override { return data_.copies(); }

  double rough_seconds() const override {
    const Matmul matmul = data_.step(0);
    const auto m = static_cast<double>(matmul.m());
    const auto n = static_cast<double>(matmul.n());
    const auto k = static_cast<double>(matmul.k());
    return std::max(2 * m * n * k / 1.5e15, (m * k + n * k + m * n) / 3e12);
  }

  Step step(const std::string& line, i64 copy) const override {
    Matmul matmul = data_.step(copy);
    matmul.config = line;
    return matmul;
  }

  void generate(Sequence& sequence) const override { data_.generate(sequence); }
  void reset_output(Sequence& sequence) const override { data_.reset_output(sequence); }

  std::string judge(Comparer& comparer) const override {
    const Matmul matmul = data_.step(0);
    return describe_mismatch(comparer.compare(matmul.out, data_.exact()),
                             matmul::Problem::of(matmul));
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

Job job_for(const Matmul& step, const Gpu& gpu, TuningStore& store, Tuning& tuning) {
  const auto found = Choice::candidates(step, gpu.traits, tuning.space);
  for (const Obstacle& obstacle : found.dropped) ++dropped_count(tuning.result, obstacle.kind);

  Job job{.support = matmul_support_kernels(),
          .subject = concat(step.m(), 'x', step.n(), 'x', step.k())};
  std::vector<Choice> configs;
  const auto add = [&](const Choice& config) {
    if (std::ranges::find(configs, config) != configs.end()) return;
    configs.push_back(config);
    job.candidates.push_back({concat(config), {config.kernel(matmul::Problem::of(step))}});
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

std::unique_ptr<Workload> make_matmul_workload(Backend& backend, const Matmul& planned) {
  return std::make_unique<MatmulWorkload>(backend, planned);
}

void add_matmul_jobs(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning,
                     std::vector<Job>& jobs) {
  std::unordered_set<Key, KeyHash> keys;
  for (const Step& step : steps) {
    const auto* product = std::get_if<Matmul>(&step);
    if (product != nullptr && matmul::has_choices(*product) &&
        keys.insert(Key::of(*product, gpu.traits)).second) {
      jobs.push_back(job_for(unfused(*product), gpu, store, tuning));
    }
  }
}

}  // namespace fp8rt::gpu::tuning
