// From a matmul step to launches: repack what cannot be read in place, then choose a configuration.
#include "gpu/lower.hpp"

#include <bit>

#include "core/error.hpp"
#include "gpu/matmul/choice.hpp"
#include "gpu/matmul/portable.hpp"
#include "gpu/setting.hpp"
#include "gpu/winners.hpp"

namespace fp8rt::gpu {
namespace {

using namespace matmul;

void make_readable(const char* name, Matrix& codes, Sequence& sequence) {
  if (is_readable_in_place(codes)) return;
  const Matrix packed = sequence.scratch().take_matrix(codes.dtype, codes.rows, codes.cols);
  lower(Copy{codes, packed}, sequence);
  sequence.note("; repacks ", name, " on every call, because ",
                codes.has_contiguous_rows() ? "its address or pitch does not suit 16-byte copies"
                                            : "K is not its contiguous dimension");
  codes = packed;
}

Choice pinned_choice(const Matmul& step, const Traits& traits) {
  const Choice choice = Choice::parse(step.config, traits);
  if (const auto stopped = choice.obstacle(Problem::of(step), traits)) {
    invalid("config is \"", shown(step.config),
            "\", which cannot run this matmul: ", stopped->reason);
  }
  return choice;
}

std::optional<Choice> tuned_choice(const Matmul& step, const Sequence& sequence) {
  if (sequence.tuning() == nullptr) return std::nullopt;
  const std::optional<Choice> winner = sequence.tuning()->find(step);
  if (!winner || winner->obstacle_as_winner(step, sequence.traits())) return std::nullopt;
  return winner->for_output(step.out.dtype);
}

Matmul first_rows(Matmul step, i64 rows) {
  step.a = step.a.row_range(0, rows);
  step.out = step.out.row_range(0, rows);
  return step;
}

void prepare_shortlist(const Matmul& step, Sequence& sequence) {
  const Problem problem = Problem::of(step);
  for (const Choice& choice : Choice::shortlist(step, sequence.traits())) {
    if (!choice.kernel_obstacle(problem, sequence.traits()))
      sequence.also_prepare(choice.kernel(problem));
  }
}

void prepare_winner(const Matmul& step, Sequence& sequence) {
  if (sequence.tuning() == nullptr) return;
  const std::optional<Choice> winner = sequence.tuning()->find(step);
  if (!winner || !winner->could_be_winner(step, sequence.traits())) return;
  sequence.also_prepare(winner->for_output(step.out.dtype).kernel(Problem::of(step)));
}

/// The shortlist changes only with the power of two nearest to K. An empty sum is the portable
/// kernel's.
void prepare_for_shorter_k(Matmul step, Sequence& sequence) {
  i64& k = step.a.codes.cols;
  for (; k > 0; k = static_cast<i64>(std::bit_floor(static_cast<u64>(k - 1)))) {
    step.b.codes.cols = k;
    prepare_shortlist(step, sequence);
  }
  step.b.codes.cols = 0;
  lower_portable(step, sequence);
}

void prepare_for_fewer_rows(const Matmul& step, Sequence& sequence) {
  prepare_shortlist(step, sequence);
  for (i64 rows = step.m(); rows > 0; rows = Range::of(rows).first - 1) {
    prepare_winner(first_rows(step, rows), sequence);
  }
  if (step.out.has_contiguous_rows()) return;
  // A single row of such an output counts as another layout, and a dense one as yet another.
  Matmul single = first_rows(step, 1);
  for (const i64 col_stride : {step.out.col_stride, i64{1}}) {
    single.out.col_stride = col_stride;
    prepare_shortlist(single, sequence);
    prepare_winner(single, sequence);
  }
}

}  // namespace

bool fuses(const Matmul& step, const Traits& traits) {
  const FusedOutput& fused = *step.fused;
  const bool knows_scale =
      fused.scaler.recipe.scaling != Scaling::dynamic || fused.block == Block{1, Block::kLength};
  return knows_scale && !is_fnuz(step.out.dtype) && writes_fp8(step, traits);
}

void lower(const Matmul& step, Sequence& sequence) {
  const Traits& traits = sequence.traits();
  if (!has_choices(step)) {
    if (!step.config.empty()) {
      invalid("config is set, but K is 0, and the kernel for that has none");
    }
    lower_portable(step, sequence);
    return;
  }
  Matmul readable = step;
  make_readable("a", readable.a.codes, sequence);
  make_readable("b", readable.b.codes, sequence);

  if (!step.config.empty()) {
    pinned_choice(step, traits).launch(readable, sequence);
    sequence.note(" (pinned)");
    return;
  }
  const std::optional<Choice> tuned = tuned_choice(step, sequence);
  (tuned ? *tuned : Choice::choose(step, traits)).launch(readable, sequence);
  sequence.note(tuned ? " (tuned)" : " (heuristic)");
  if (sequence.purpose() != Purpose::prepare) return;
  if (step.batch_is_k) {
    prepare_for_shorter_k(step, sequence);
  } else {
    prepare_for_fewer_rows(step, sequence);
  }
}

}  // namespace fp8rt::gpu
