// Norms and activations. They write real values, to scratch if the caller wants none, and then
// quantize those.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/layout.hpp"
#include "cpu/steps/arena.hpp"
#include "cpu/steps/steps.hpp"
#include "cpu/tiling.hpp"

namespace fp8rt::cpu {
namespace {

/// Rows are worked on in chunks that fit the stack.
constexpr i64 kChunkCols = 512;
using Chunk = std::array<float, kChunkCols>;

/// Weight gradients are summed over this many ranges of rows, whatever the number of threads.
constexpr i64 kMostRanges = 64;

/// A part of one row, and the same part of every matrix of the step.
struct Span {
  const Kernels& kernels;
  i64 row;
  i64 col;
  size_t size;

  Matrix of(const Matrix& matrix, i64 of_row) const {
    return matrix.row_range(of_row, 1).col_range(col, static_cast<i64>(size));
  }
  void read(const Matrix& matrix, Chunk& to) const {
    read_row(kernels, of(matrix, row), to.data());
  }
  void read_vector(const Matrix& vector, Chunk& to) const {
    read_row(kernels, of(vector, 0), to.data());
  }
  void write(const Chunk& from, const Matrix& matrix) const {
    write_row(kernels, from.data(), of(matrix, row));
  }
  void round(Chunk& values, DType dtype) const {
    Chunk narrow;
    kernels.real(dtype).narrow(values.data(), static_cast<i64>(size), narrow.data());
    kernels.real(dtype).widen(narrow.data(), static_cast<i64>(size), values.data());
  }

  /// In lanes, which the compiler can vectorize.
  template <class Term>
  double sum(Term term) const {
    std::array<double, 8> lanes{};
    size_t i = 0;
    for (; i + lanes.size() <= size; i += lanes.size()) {
      for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += term(i + lane);
    }
    double total = 0;
    for (; i < size; ++i) total += term(i);
    for (const double lane : lanes) total += lane;
    return total;
  }
};

void quantize_result(const Machine& machine, const Destination& result) {
  if (result.has_fp8()) run(machine, result.quantizing());
}

std::string explain_result(const Machine& machine, const Destination& result) {
  return result.has_fp8() ? concat(", then ", explain(machine, result.quantizing())) : "";
}

int workers_of(const Machine& machine, const Matrix& x) {
  constexpr double kCyclesOfElement = 8;
  return machine.pool.workers_for(static_cast<double>(x.elements()) * kCyclesOfElement);
}

// ---- Norms

/// One row of a norm, with its statistics.
class NormRow {
 public:
  NormRow(const Kernels& kernels, const Norm& norm, const std::optional<Matrix>& residual, i64 row)
      : kernels_(kernels), norm_(norm), residual_(residual), row_(row) {
    if (norm.centers) mean_ = mean([](float x) { return x; });
    const float variance = mean([&](float x) { return (x - mean_) * (x - mean_); });
    factor_ = 1 / std::sqrt(variance + norm.epsilon);
  }

  float factor() const { return factor_; }
  float normalized(float x) const { return (x - mean_) * factor_; }

  /// Calls `work(span, x)` for each chunk of what is normalized.
  template <class Work>
  void for_each(Work work) const {
    Chunk x;
    Chunk residual;
    for (i64 col = 0; col < norm_.x.cols; col += kChunkCols) {
      const auto size = static_cast<size_t>(std::min(kChunkCols, norm_.x.cols - col));
      const Span span{kernels_, row_, col, size};
      span.read(norm_.x, x);
      if (residual_) {
        span.read(*residual_, residual);
        for (size_t i = 0; i < size; ++i) x[i] += residual[i];
        span.round(x, norm_.x.dtype);
      }
      work(span, x);
    }
  }

  float averaged(double total) const {
    return static_cast<float>(total / static_cast<double>(norm_.x.cols));
  }

  void read_weights(const Span& span, Chunk& weights) const {
    if (!norm_.weight) {
      std::fill_n(weights.begin(), span.size, 1.0F);
      return;
    }
    span.read_vector(*norm_.weight, weights);
    for (size_t i = 0; norm_.zero_centered && i < span.size; ++i) weights[i] += 1;
  }

 private:
  template <class Term>
  float mean(Term term) const {
    double total = 0;
    for_each([&](const Span& span, const Chunk& x) {
      total += span.sum([&](size_t i) { return term(x[i]); });
    });
    return averaged(total);
  }

  const Kernels& kernels_;
  const Norm& norm_;
  const std::optional<Matrix>& residual_;
  i64 row_;
  float mean_ = 0;
  float factor_ = 0;
};

i64 ranges_of(const Matrix& x) { return x.empty() ? 0 : std::min(x.rows, kMostRanges); }

/// Calls `work(range, row)` for each row, in order within a range.
template <class Work>
void for_each_row(const Machine& machine, const Matrix& x, Work work) {
  const i64 ranges = ranges_of(x);
  machine.pool.run(ranges, workers_of(machine, x), [&](i64 range, int /*worker*/) {
    const i64 end = (range + 1) * x.rows / ranges;
    for (i64 row = range * x.rows / ranges; row < end; ++row) work(range, row);
  });
}

NormForward placed_in(Arena& arena, NormForward step) {
  arena.give_values(step.y, step.norm.x);
  return step;
}

void normalize_row(const Kernels& kernels, const NormForward& step, i64 index) {
  const NormRow row(kernels, step.norm, step.residual, index);
  Chunk other;
  row.for_each([&](const Span& span, Chunk& x) {
    if (step.sum) span.write(x, *step.sum);
    row.read_weights(span, other);
    for (size_t i = 0; i < span.size; ++i) x[i] = row.normalized(x[i]) * other[i];
    if (step.norm.bias) {
      span.read_vector(*step.norm.bias, other);
      for (size_t i = 0; i < span.size; ++i) x[i] += other[i];
    }
    span.write(x, *step.y.values);
  });
}

struct NormBackwardJob {
  NormBackward step;
  std::array<Matrix, 2> partials;  ///< Of each sum that is wanted, with a row for each range.
};

NormBackwardJob placed_in(Arena& arena, const NormBackward& step) {
  NormBackwardJob job;
  job.step = step;
  const Matrix& x = step.norm.x;
  arena.give_values(job.step.grad_x, x);
  for (size_t i = 0; i < job.partials.size(); ++i) {
    if (step.sums.at(i)) job.partials.at(i) = arena.take(DType::float32, ranges_of(x), x.cols);
  }
  return job;
}

void differentiate_row(const Kernels& kernels, const NormBackwardJob& job, i64 range, i64 index) {
  const NormBackward& step = job.step;
  const std::optional<Matrix> no_residual;
  const NormRow row(kernels, step.norm, no_residual, index);
  Chunk grad;
  Chunk weights;
  const auto for_each = [&](auto work) {
    row.for_each([&](const Span& span, Chunk& x) {
      span.read(step.grad_y, grad);
      row.read_weights(span, weights);
      for (size_t i = 0; i < span.size; ++i) x[i] = row.normalized(x[i]);
      work(span, x);
    });
  };
  double along_x = 0;
  double along_ones = 0;
  for_each([&](const Span& span, const Chunk& x) {
    along_x += span.sum([&](size_t i) { return grad[i] * weights[i] * x[i]; });
    if (step.norm.centers) along_ones += span.sum([&](size_t i) { return grad[i] * weights[i]; });
    if (step.sums[0]) {
      auto* sums = pointer<float>(job.partials[0].at(range, span.col));
      for (size_t i = 0; i < span.size; ++i) sums[i] += grad[i] * x[i];
    }
    if (step.sums[1]) {
      auto* sums = pointer<float>(job.partials[1].at(range, span.col));
      for (size_t i = 0; i < span.size; ++i) sums[i] += grad[i];
    }
  });
  const float slope = row.averaged(along_x);
  const float offset = row.averaged(along_ones);
  for_each([&](const Span& span, Chunk& x) {
    for (size_t i = 0; i < span.size; ++i) {
      x[i] = (grad[i] * weights[i] - offset - x[i] * slope) * row.factor();
    }
    if (step.grad_sum) {
      span.read(*step.grad_sum, grad);
      for (size_t i = 0; i < span.size; ++i) x[i] += grad[i];
    }
    span.write(x, *step.grad_x.values);
  });
}

// ---- Activations

Activate placed_in(Arena& arena, Activate step) {
  for (size_t i = 0; i < step.results.size(); ++i) {
    arena.give_values(step.results.at(i), step.shape_of(i));
  }
  return step;
}

using ChunkMask = std::array<bool, kChunkCols>;

/// Returns which values were beyond the limit.
ChunkMask clamp_chunk(const Span& span, const Activate& step, bool both_sides, Chunk& values) {
  ChunkMask clamped{};
  if (step.clamp == 0) return clamped;
  for (size_t i = 0; i < span.size; ++i) {
    clamped[i] = (both_sides ? std::abs(values[i]) : values[i]) > step.clamp;
    if (clamped[i]) values[i] = std::copysign(step.clamp, values[i]);
  }
  span.round(values, step.x.dtype);
  return clamped;
}

void activate_chunk(const Span& span, const Activate& step) {
  Chunk x;
  Chunk up;
  span.read(step.x, x);
  const ChunkMask x_clamped = clamp_chunk(span, step, false, x);
  ChunkMask up_clamped{};
  if (step.up) {
    span.read(*step.up, up);
    up_clamped = clamp_chunk(span, step, true, up);
  } else {
    std::fill_n(up.begin(), span.size, 1.0F);
  }
  std::array<Activated, kChunkCols> of_x;
  with_activation(step.kind, [&]<class Tag>(Tag) {
    for (size_t i = 0; i < span.size; ++i) of_x[i] = activate<Tag::kKind, HostMath>(x[i]);
  });

  const auto write = [&](size_t result, auto value) {
    const std::optional<Matrix> out = step.values_of(result);
    if (!out) return;
    for (size_t i = 0; i < span.size; ++i) x[i] = value(i);
    span.write(x, *out);
  };
  write(Activate::kY, [&](size_t i) { return of_x[i].value * up[i]; });
  if (!step.grad_y) return;
  Chunk grad;
  span.read(*step.grad_y, grad);
  write(Activate::kGradX,
        [&](size_t i) { return x_clamped[i] ? 0 : grad[i] * up[i] * of_x[i].slope; });
  write(Activate::kGradUp, [&](size_t i) { return up_clamped[i] ? 0 : grad[i] * of_x[i].value; });
}

template <class Kind>
u64 arena_bytes(const Kind& step) {
  Arena arena;
  placed_in(arena, step);
  return arena.end();
}

}  // namespace

u64 scratch_bytes(const Machine& /*machine*/, const NormForward& step) { return arena_bytes(step); }
u64 scratch_bytes(const Machine& /*machine*/, const NormBackward& step) {
  return arena_bytes(step);
}
u64 scratch_bytes(const Machine& /*machine*/, const Activate& step) { return arena_bytes(step); }

void run(const Machine& machine, const NormForward& step, Address scratch) {
  Arena arena(scratch);
  const NormForward job = placed_in(arena, step);
  for_each_row(machine, job.norm.x,
               [&](i64 /*range*/, i64 row) { normalize_row(machine.kernels, job, row); });
  quantize_result(machine, job.y);
}

void run(const Machine& machine, const NormBackward& step, Address scratch) {
  Arena arena(scratch);
  const NormBackwardJob job = placed_in(arena, step);
  for (const Matrix& partials : job.partials) {
    std::fill_n(pointer<float>(partials.address), partials.elements(), 0.0F);
  }
  for_each_row(machine, step.norm.x,
               [&](i64 range, i64 row) { differentiate_row(machine.kernels, job, range, row); });
  quantize_result(machine, job.step.grad_x);
  for (size_t i = 0; i < job.partials.size(); ++i) {
    if (const auto& sum = step.sums.at(i)) {
      run(machine, SumRows{job.partials.at(i), *sum, step.accumulate});
    }
  }
}

void run(const Machine& machine, const Activate& step, Address scratch) {
  Arena arena(scratch);
  const Activate job = placed_in(arena, step);
  const Tiling tiles = Tiling::strips(job.x, kChunkCols);
  machine.pool.run(tiles.count(), workers_of(machine, job.x), [&](i64 index, int /*worker*/) {
    const Tile tile = tiles[index];
    for (i64 row = tile.row; row < tile.row + tile.rows; ++row) {
      activate_chunk({machine.kernels, row, tile.col, static_cast<size_t>(tile.cols)}, job);
    }
  });
  for (const Destination& result : job.results) quantize_result(machine, result);
}

std::string explain(const Machine& machine, const NormForward& step) {
  Arena arena;
  const Matrix& x = step.norm.x;
  return concat("norm_forward ", x, ' ', x.dtype, " threads=", workers_of(machine, x),
                explain_result(machine, placed_in(arena, step).y));
}

std::string explain(const Machine& machine, const NormBackward& step) {
  Arena arena;
  const Matrix& x = step.norm.x;
  return concat("norm_backward ", x, ' ', x.dtype, " threads=", workers_of(machine, x),
                explain_result(machine, placed_in(arena, step).step.grad_x));
}

std::string explain(const Machine& machine, const Activate& step) {
  Arena arena;
  const Activate job = placed_in(arena, step);
  std::string line = concat(step.grad_y ? "activation_backward " : "activation_forward ", step.x,
                            ' ', step.x.dtype, " threads=", workers_of(machine, step.x));
  for (const Destination& result : job.results) line += explain_result(machine, result);
  return line;
}

}  // namespace fp8rt::cpu
