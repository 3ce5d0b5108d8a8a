// The grouped steps, mostly as a dense step for each group. Offsets and ids are read only in `run`,
// since a graph replays with new ones.
#include <numeric>

#include "cpu/steps/arena.hpp"
#include "cpu/steps/scales.hpp"

namespace fp8rt::cpu {
namespace {

// ---- Groups, and their rows

template <class Visit>
void for_each_group(const Groups& groups, const Visit& visit) {
  i64 start = 0;
  for (i64 g = 0; g < groups.count; ++g) {
    const i64 end = std::clamp<i64>(pointer<const i32>(groups.ends)[g], start, groups.rows);
    const i64 count = groups.counts != 0 ? pointer<const i32>(groups.counts)[g] : end - start;
    visit(RowGroup{g, start, std::clamp<i64>(count, 0, end - start)});
    start = end;
  }
}

void clear_elements(const Matrix& matrix) {
  static constexpr u32 kZero = 0;
  copy_elements({address_of(&kZero), matrix.dtype, matrix.rows, matrix.cols, 0, 0}, matrix);
}

i64 pair_of(const Routing& routing, i64 row) { return pointer<const i32>(routing.pairs)[row]; }
i64 row_of(const Routing& routing, i64 pair) { return pointer<const i32>(routing.rows)[pair]; }

Matrix element_for(const Matrix& per_choice, i64 pair) {
  return Tile{pair / per_choice.cols, pair % per_choice.cols, 1, 1}.of(per_choice);
}

float weight_of(const Machine& machine, const Matrix& weights, i64 pair) {
  float weight = 0;
  read_row(machine.kernels, element_for(weights, pair), &weight);
  return weight;
}

constexpr i64 kPieceCols = 512;
using Piece = std::array<float, kPieceCols>;

/// Calls `work(line)` for each piece of each row of `matrix`.
template <class Work>
void for_each_line(const Machine& machine, const Matrix& matrix, const Work& work) {
  Tiling::strips(matrix, kPieceCols).for_each(machine.pool, [&](const Tile& tile) {
    for (i64 row = tile.row; row < tile.row + tile.rows; ++row) {
      work(Tile{row, tile.col, 1, tile.cols});
    }
  });
}

/// Writes each used row of `out` from that of x, or with `routing` from its token's, after
/// `change(group, line, values)`.
template <class Change>
void map_rows(const Machine& machine, const Matrix& x, const Groups& groups,
              const std::optional<Routing>& routing, const Matrix& out, const Change& change) {
  for_each_group(groups, [&](const RowGroup& group) {
    for_each_line(machine, group.of(out), [&](Tile line) {
      line.row += group.start;
      Tile source = line;
      if (routing) source.row = pair_of(*routing, line.row) / routing->top_k;
      Piece values;
      read_row(machine.kernels, source.of(x), values.data());
      change(group, line, std::span(values.data(), static_cast<size_t>(line.cols)));
      write_row(machine.kernels, values.data(), line.of(out));
    });
  });
}

/// The change, for `map_rows`, that multiplies a row by its pair's weight.
auto weighing(const Machine& machine, const Routing& routing, const Matrix& weights) {
  return [&](const RowGroup& /*group*/, const Tile& line, std::span<float> values) {
    const float weight = weight_of(machine, weights, pair_of(routing, line.row));
    for (float& value : values) value *= weight;
  };
}

// ---- Quantizing

/// Runs the dense steps that `for_each_part` gives, under one scale if `share_a_scale`.
template <class ForEachPart>
void quantize_parts(const Machine& machine, const ScalerView& scaler, bool share_a_scale,
                    const ForEachPart& for_each_part) {
  if (!share_a_scale || scaler.recipe.scaling == Scaling::fixed) {
    for_each_part([&](const Quantize& part) { run(machine, part); });
    return;
  }
  float amax = 0;
  const Matrix given = Matrix::dense(address_of(&amax), DType::float32, 1, 1);
  for_each_part([&](const Quantize& part) {
    const float before = amax;
    run(machine, Amax{part.x, {}, given});
    amax = std::max(amax, before);
  });
  const ScalerView settled = record_once(machine, scaler, given);
  for_each_part([&](const Quantize& part) {
    run(machine, Quantize{settled, part.x, part.outs, {given, given}});
  });
}

Matrix gathered_in(Arena& arena, const QuantizeGroups& step) {
  return step.routing ? arena.take(step.x.dtype, step.groups.rows, step.x.cols) : step.x;
}

// ---- Matmul

/// That of a group with all the rows.
Matmul largest_product(const GroupedMatmul& step) { return step.of({0, 0, step.groups.rows}); }

// ---- The experts' activation

struct ActivateGroupsJob {
  Activate activate;  ///< It writes only values. In backward, y's and grad_y's are float32.
  std::array<Destination, 3> results;
};

ActivateGroupsJob placed_in(Arena& arena, const ActivateGroups& step) {
  ActivateGroupsJob job{step.activate, step.activate.results};
  for (size_t i = 0; i < job.results.size(); ++i) {
    arena.give_values(job.results.at(i), step.activate.shape_of(i));
    job.activate.results.at(i) = {.values = job.results.at(i).values};
  }
  if (step.weights) {
    const Matrix& x = step.activate.x;
    job.activate.grad_y = arena.take(DType::float32, x.rows, x.cols);
    job.activate.results[Activate::kY].values = arena.take(DType::float32, x.rows, x.cols);
  }
  return job;
}

Activate rows_of(Activate step, const RowGroup& group) {
  step.x = group.of(step.x);
  for (auto* matrix : {&step.up, &step.grad_y, &step.results[Activate::kY].values,
                       &step.results[Activate::kGradX].values}) {
    if (*matrix) *matrix = group.of(**matrix);
  }
  return step;
}

double dot_product(const Kernels& kernels, const Matrix& left, const Matrix& right) {
  double sum = 0;
  Piece first;
  Piece second;
  for (i64 col = 0; col < left.cols; col += kPieceCols) {
    const i64 cols = std::min(kPieceCols, left.cols - col);
    read_row(kernels, left.col_range(col, cols), first.data());
    read_row(kernels, right.col_range(col, cols), second.data());
    for (i64 i = 0; i < cols; ++i) sum += double{first[i]} * second[i];
  }
  return sum;
}

void write_grad_weights(const Machine& machine, const ActivateGroups& step, const Matrix& y) {
  clear_elements(*step.grad_weights);
  for_each_group(step.groups, [&](const RowGroup& group) {
    const int workers = machine.pool.workers_for(static_cast<double>(group.size * y.cols));
    machine.pool.run(group.size, workers, [&](i64 task, int /*worker*/) {
      const i64 row = group.start + task;
      const i64 pair = pair_of(step.routing, row);
      double sum = dot_product(machine.kernels, step.activate.grad_y->row_range(row, 1),
                               y.row_range(row, 1));
      if (const auto& term = step.bias_term) {
        sum += dot_product(machine.kernels, term->grad_out.row_range(pair / step.routing.top_k, 1),
                           term->bias.row_range(group.index, 1));
      }
      const auto value = static_cast<float>(sum);
      write_row(machine.kernels, &value, element_for(*step.grad_weights, pair));
    });
  });
}

}  // namespace

void run(const Machine& machine, const QuantizeStack& step) {
  const bool share_a_scale = step.scaler.recipe.scaling != Scaling::dynamic;
  quantize_parts(machine, step.scaler, share_a_scale, [&](const auto& use) {
    for (i64 g = 0; g < step.x.matrices; ++g) {
      Quantize part{step.scaler, step.x.matrix(g)};
      for (size_t i = 0; i < step.outs.size(); ++i) {
        if (const auto& out = step.outs.at(i)) part.outs.at(i) = out->matrix(g);
      }
      use(part);
    }
  });
}

u64 scratch_bytes(const Machine& /*machine*/, const QuantizeGroups& step) {
  Arena arena;
  gathered_in(arena, step);
  return arena.end();
}

void run(const Machine& machine, const QuantizeGroups& step, Address scratch) {
  Arena arena(scratch);
  const Matrix x = gathered_in(arena, step);
  if (step.routing) map_rows(machine, step.x, step.groups, step.routing, x, [](auto&&...) {});

  const std::optional<Quantized>& out = step.outs[0];
  const std::optional<Quantized>& padded = step.outs[1];
  const bool share_a_scale = out ? out->block.is_tensor() : !padded || padded->block.is_tensor();
  quantize_parts(machine, step.scaler, share_a_scale, [&](const auto& use) {
    for_each_group(step.groups, [&](const RowGroup& group) {
      Quantize part{step.scaler, group.of(x)};
      if (out) part.outs[0] = out->row_range(group.start, group.size);
      if (padded) part.outs[1] = group.of_padded(*padded);
      use(part);
    });
  });
  if (!padded) return;
  for_each_group(step.groups, [&](const RowGroup& group) {
    clear_elements(padded->codes.row_range(group.slot() * Groups::kSlot + group.size,
                                           round_up(group.size, Groups::kSlot) - group.size));
  });
}

u64 scratch_bytes(const Machine& machine, const GroupedMatmul& step) {
  return scratch_bytes(machine, largest_product(step));
}

void run(const Machine& machine, const GroupedMatmul& step, Address scratch) {
  Machine limited = machine;
  limited.most_scratch_bytes = scratch_bytes(machine, step);
  if (step.ragged == Ragged::none) {
    for (i64 g = 0; g < step.groups.count; ++g) run(limited, step.of({g}), scratch);
    return;
  }
  i64 written = 0;
  const auto skip_to = [&](i64 row) {
    if (step.zeroes_unused_rows) clear_elements(step.product.out.row_range(written, row - written));
  };
  for_each_group(step.groups, [&](const RowGroup& group) {
    skip_to(group.start);
    written = group.start + group.size;
    if (group.size > 0) {
      run(limited, step.of(group), scratch);
    } else if (step.ragged == Ragged::k && !step.product.accumulate) {
      clear_elements(step.product.out.matrix(group.index));
    }
  });
  skip_to(step.groups.rows);
}

u64 scratch_bytes(const Machine& /*machine*/, const SumGroups& step) {
  return step.routing ? static_cast<u64>(step.groups.rows * step.x.cols) * sizeof(float) : 0;
}

void run(const Machine& machine, const SumGroups& step, Address scratch) {
  Matrix x = step.x;
  if (step.routing) {
    x = Matrix::dense(scratch, DType::float32, step.groups.rows, step.x.cols);
    map_rows(machine, step.x, step.groups, step.routing, x,
             weighing(machine, *step.routing, *step.weights));
  }
  for_each_group(step.groups, [&](const RowGroup& group) {
    if (group.size == 0 && step.accumulate) return;
    run(machine, SumRows{group.of(x), step.out.row_range(group.index, 1), step.accumulate});
  });
}

void run(const Machine& machine, const ScaleGroups& step) {
  map_rows(machine, step.x, step.groups, step.routing, step.out,
           [&](const RowGroup& group, const Tile& line, std::span<float> values) {
             i64 col = line.col;
             for (float& value : values) value *= float_at(step.factors, group.index, col++);
           });
}

void run(const Machine& /*machine*/, const Route& step) {
  const auto for_each_pair = [&](const auto& visit) {
    for (i64 pair = 0; pair < step.groups.rows; ++pair) {
      const Address at = element_for(step.ids, pair).address;
      const i64 id = step.ids.dtype == DType::int64 ? *pointer<i64>(at) : *pointer<i32>(at);
      visit(pair, id, id >= 0 && id < step.groups.count);
    }
  };
  // A counting sort, whose cursors finish at the groups' ends.
  const std::span cursors(pointer<i32>(step.groups.ends), static_cast<size_t>(step.groups.count));
  std::ranges::fill(cursors, 0);
  for_each_pair([&](i64 /*pair*/, i64 id, bool kept) {
    if (kept) ++cursors[id];
  });
  std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), 0);
  for_each_pair([&](i64 pair, i64 id, bool kept) {
    const i32 row = pointer<i32>(step.routing.rows)[pair] = kept ? cursors[id]++ : -1;
    if (kept) pointer<i32>(step.routing.pairs)[row] = static_cast<i32>(pair);
  });
}

u64 scratch_bytes(const Machine& /*machine*/, const ActivateGroups& step) {
  Arena arena;
  placed_in(arena, step);
  return arena.end();
}

void run(const Machine& machine, const ActivateGroups& step, Address scratch) {
  Arena arena(scratch);
  const ActivateGroupsJob job = placed_in(arena, step);
  const auto weigh = [&](const Matrix& from, const Matrix& to) {
    map_rows(machine, from, step.groups, {}, to, weighing(machine, step.routing, *step.weights));
  };
  if (step.weights) weigh(*step.activate.grad_y, *job.activate.grad_y);
  for_each_group(step.groups,
                 [&](const RowGroup& group) { run(machine, rows_of(job.activate, group), 0); });
  if (step.weights) {
    const Matrix& y = *job.activate.results[Activate::kY].values;
    if (step.grad_weights) write_grad_weights(machine, step, y);
    if (const auto& weighted = job.results[Activate::kY].values) weigh(y, *weighted);
  }
  for (const Destination& result : job.results) {
    if (!result.has_fp8()) continue;
    run(machine, QuantizeGroups{result.scaler, *result.values, step.groups, {}, result.outs}, 0);
  }
}

void run(const Machine& machine, const Combine& step) {
  for_each_line(machine, step.out, [&](const Tile& line) {
    Piece sums{};
    Piece values;
    for (i64 choice = 0; choice < step.routing.top_k; ++choice) {
      const i64 pair = line.row * step.routing.top_k + choice;
      const Tile source{row_of(step.routing, pair), line.col, 1, line.cols};
      if (source.row < 0) continue;
      const float weight = step.weights ? weight_of(machine, *step.weights, pair) : 1;
      read_row(machine.kernels, source.of(step.x), values.data());
      for (i64 i = 0; i < line.cols; ++i) sums[i] += weight * values[i];
    }
    write_row(machine.kernels, sums.data(), line.of(step.out));
  });
}

std::string explain(const Machine& /*machine*/, const QuantizeStack& step) {
  return concat("quantize_stack ", step.x, ' ', step.x.dtype, " to ", step.scaler.recipe.format);
}

std::string explain(const Machine& /*machine*/, const QuantizeGroups& step) {
  return concat("quantize_groups ", step.groups.rows, 'x', step.x.cols, ' ', step.x.dtype, " to ",
                step.scaler.recipe.format, " groups=", step.groups.count);
}

std::string explain(const Machine& machine, const GroupedMatmul& step) {
  return concat(step.ragged == Ragged::none ? "batched_matmul" : "grouped_matmul",
                " groups=", step.groups.count, ", each at most ",
                explain(machine, largest_product(step)));
}

std::string explain(const Machine& /*machine*/, const SumGroups& step) {
  return concat("sum_groups ", step.x, ' ', step.x.dtype, " groups=", step.groups.count);
}

std::string explain(const Machine& /*machine*/, const ScaleGroups& step) {
  return concat("scale_groups ", step.out, ' ', step.x.dtype, " groups=", step.groups.count);
}

std::string explain(const Machine& /*machine*/, const Route& step) {
  return concat("route ", step.ids, ' ', step.ids.dtype, " groups=", step.groups.count);
}

std::string explain(const Machine& /*machine*/, const ActivateGroups& step) {
  return concat("activate_groups ", step.activate.x, ' ', step.activate.x.dtype,
                step.weights ? " backward" : " forward");
}

std::string explain(const Machine& /*machine*/, const Combine& step) {
  return concat("combine ", step.x, " to ", step.out, ' ', step.out.dtype);
}

}  // namespace fp8rt::cpu
