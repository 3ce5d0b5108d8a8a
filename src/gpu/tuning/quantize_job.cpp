// The tuner's search over the strategies of quantizing.
#include <algorithm>
#include <unordered_set>

#include "gpu/elementwise/fragments.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"
#include "gpu/tuning/copies.hpp"
#include "gpu/tuning/kernels.hpp"
#include "gpu/tuning/tuner.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using namespace elementwise;
using portable::Distribution;

/// Takes one element past all the others, so that a block which never hears of it is wrong.
constexpr float kSpikeFactor = 32;
constexpr float kSeededMultiplier = 3;

/// The floats of the scalars' buffer that follow a scaler's state.
enum Scalar : u8 { kAmax = kStateHistory + 1, kScale, kSecondScale, kScalars };

Matrix packed_like(const Matrix& matrix, DType dtype) {
  return is_column_major(matrix) ? padded_matrix(dtype, matrix.cols, matrix.rows).transposed()
                                 : padded_matrix(dtype, matrix.rows, matrix.cols);
}

/// The tuner's own tensors, laid out like a planned call's. A delayed scaler is timed seeded.
class QuantizeWorkload final : public Workload {
 public:
  QuantizeWorkload(Backend& backend, const Quantize& planned)
      : recipe_(planned.scaler.recipe),
        copies_(copies_to_rotate(planned.x.elements() * size_of(planned.x.dtype))),
        x_(backend, unless_sparse(planned.x, packed_like(planned.x, planned.x.dtype)), copies_),
        values_(backend, padded_matrix(DType::float32, planned.x.rows, planned.x.cols), 2),
        scalars_(backend, kScalars * sizeof(float)) {
    recipe_.history = std::min(recipe_.history, 1);
    for (size_t i = 0; i < codes_.size(); ++i) {
      if (const auto& out = planned.outs.at(i)) {
        codes_.at(i).emplace(backend,
                             unless_sparse(out->codes, packed_like(out->codes, recipe_.format)));
      }
    }
  }

  i64 copies() const override { return copies_; }
  double rough_seconds() const override { return static_cast<double>(x_[0].elements()) / 1e12; }

  Step step(const std::string& line, i64 copy) const override {
    Quantize call = quantizing(copy);
    call.config = line;
    return call;
  }

  /// The reference takes another way: it finds the amax in a call of its own, and supplies it.
  void generate(Sequence& sequence) const override {
    const Matrix x = x_[0];
    const Address last = x.at(x.rows - 1, x.cols - 1);
    fill_random(x_.extent(), x.dtype, Distribution::signed_values, 1, 1, sequence);
    fill_random({last, last + static_cast<u64>(size_of(x.dtype))}, x.dtype,
                Distribution::signed_values, kSpikeFactor, 1, sequence);
    lower(Fill{scalars_.address(), kScalars, 0}, sequence);
    lower(Fill{scalar(kStateMultiplier).address, 1, kSeededMultiplier}, sequence);

    Quantize reference = quantizing(0);
    reference.amaxes.fill(scalar(kAmax));
    lower(Amax{x, {}, scalar(kAmax)}, sequence);
    lower(reference, sequence);
    lower(Dequantize{*reference.outs.at(reference.outs[0] ? 0 : 1), exact()}, sequence);
  }

  void reset_output(Sequence& sequence) const override {
    lower(Fill{scalar(kScale).address, 2, -1}, sequence);
    for (const std::optional<Copies>& codes : codes_) {
      if (!codes) continue;
      fill_random(codes->extent(), recipe_.format, Distribution::signed_values, 1, 2, sequence);
    }
  }

  std::string judge(Comparer& comparer) const override {
    for (const std::optional<Quantized>& out : quantizing(0).outs) {
      if (!out) continue;
      comparer.run(Dequantize{*out, values_[1]});
      for (const portable::ErrorSum& error_sum : comparer.compare(values_[1], exact())) {
        const portable::Mismatch& worst = error_sum.worst;
        if (worst.error == 0) continue;
        return concat("its answer is wrong: element [", worst.row, ", ", worst.col, "] is ",
                      double{worst.got}, " in place of ", double{worst.exact});
      }
    }
    return "";
  }

 private:
  Matrix scalar(int index) const {
    return Matrix::dense(scalars_.address(), DType::float32, 1, kScalars).col_range(index, 1);
  }

  Matrix exact() const { return values_[0]; }

  Quantize quantizing(i64 copy) const {
    Quantize call{{recipe_, scalars_.address()}, x_[copy]};
    for (size_t i = 0; i < codes_.size(); ++i) {
      if (const auto& codes = codes_.at(i)) {
        call.outs.at(i) = Quantized{(*codes)[0], scalar(i == 0 ? kScale : kSecondScale)};
      }
    }
    return call;
  }

  Recipe recipe_;
  i64 copies_;
  Copies x_;
  Copies values_;  ///< The reference's, and a candidate's.
  std::array<std::optional<Copies>, 2> codes_;
  Buffer scalars_;
};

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
  const Fragments fragments(step);
  Job job{.support = quantize_support_kernels(step.x.dtype), .subject = concat(step.x)};
  std::vector<Strategy> strategies;
  const auto add = [&](const Strategy& strategy) {
    if (std::ranges::find(strategies, strategy) != strategies.end()) return;
    strategies.push_back(strategy);
    Quantize pinned = step;
    pinned.config = concat(strategy);
    job.candidates.push_back(
        {pinned.config, kernels_of(gpu.traits, [&](Sequence& into) { lower(pinned, into); })});
  };
  const std::vector<Strategy> found = strategies_for(fragments, gpu.traits, space);
  add(found.at(0));
  for (const Strategy& stored : store.stored(fragments)) {
    if (obstacle(stored, fragments, gpu.traits).empty()) add(stored);
  }
  job.baselines = strategies.size();
  std::ranges::for_each(found, add);

  job.make_workload = [&gpu, step] {
    return std::make_unique<QuantizeWorkload>(gpu.backend, step);
  };
  job.store_winner = [&store, fragments, strategies](size_t index) {
    store.store(fragments, strategies[index]);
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
    const Fragments fragments(*step);
    const Quantize* partner = partner_of(steps, i);
    if (partner != nullptr && has_strategies(*partner) &&
        strategy_for_both(fragments, Fragments(*partner), gpu.traits)) {
      ++i;  // Their one launch heeds no winner.
    } else if (keys.insert(key_of(fragments, gpu.traits)).second) {
      jobs.push_back(job_for(*step, gpu, store, space));
    }
  }
}

}  // namespace fp8rt::gpu::tuning
