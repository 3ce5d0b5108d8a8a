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

Matrix take_packed(const Matrix& like, Sequence& sequence) {
  Matrix packed = padded_matrix(like.dtype, like.rows, like.cols).stacked(like.matrices);
  packed.address = sequence.scratch().take(allocation_bytes(packed));
  return packed;
}

void make_readable(const char* name, Matrix& codes, Sequence& sequence) {
  if (is_readable_in_place(codes)) return;
  if (codes.matrix_stride == 0) codes = codes.matrix(0);
  const Matrix packed = take_packed(codes, sequence);
  lower_stack_copy(codes, packed, sequence);
  sequence.note("; repacks ", name, " on every call, because ",
                codes.has_contiguous_rows() ? "its address or pitch does not suit 16-byte copies"
                                            : "K is not its contiguous dimension");
  codes = packed;
}

Choice pinned_choice(AnyMatmul step, const Traits& traits) {
  const Choice choice = Choice::parse(step.product.config, traits);
  if (const auto stopped = choice.obstacle(Problem::of(step), traits)) {
    invalid("config is \"", shown(step.product.config),
            "\", which cannot run this matmul: ", stopped->reason);
  }
  return choice;
}

std::optional<Choice> tuned_choice(AnyMatmul step, const Sequence& sequence) {
  if (sequence.tuning() == nullptr) return std::nullopt;
  const std::optional<Choice> winner = sequence.tuning()->find(step);
  if (!winner || winner->obstacle_as_winner(step, sequence.traits())) return std::nullopt;
  return winner->for_output(step.product.out.dtype);
}

/// Tells whether fp8rt chose the configuration, and so might choose others for other sizes.
bool choose_and_launch(AnyMatmul step, Sequence& sequence) {
  if (!step.product.config.empty()) {
    pinned_choice(step, sequence.traits()).launch(step, sequence);
    sequence.note(" (pinned)");
    return false;
  }
  const std::optional<Choice> tuned = tuned_choice(step, sequence);
  (tuned ? *tuned : Choice::choose(step, sequence.traits())).launch(step, sequence);
  sequence.note(tuned ? " (tuned)" : " (heuristic)");
  return true;
}

void refuse_config_for_empty_sum(const Matmul& step) {
  if (!step.config.empty()) invalid("config is set, but K is 0, and the kernel for that has none");
}

Matmul first_rows(Matmul step, i64 rows) {
  step.a = step.a.row_range(0, rows);
  step.out = step.out.row_range(0, rows);
  return step;
}

void also_prepare(const Choice& choice, const Problem& problem, Sequence& sequence) {
  for (const Kernel& kernel : choice.kernels(problem)) sequence.also_prepare(kernel);
}

void prepare_shortlist(AnyMatmul step, Sequence& sequence) {
  const Problem problem = Problem::of(step);
  for (const Choice& choice : Choice::shortlist(step, sequence.traits())) {
    if (!choice.kernel_obstacle(problem, sequence.traits()))
      also_prepare(choice, problem, sequence);
  }
}

void prepare_winner(AnyMatmul step, Sequence& sequence) {
  if (sequence.tuning() == nullptr) return;
  const std::optional<Choice> winner = sequence.tuning()->find(step);
  if (!winner || !winner->could_be_winner(step, sequence.traits())) return;
  also_prepare(winner->for_output(step.product.out.dtype), Problem::of(step), sequence);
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

void prepare_for_smaller_groups(GroupedMatmul step, Sequence& sequence) {
  prepare_shortlist(step, sequence);
  const bool is_batch = step.ragged == Ragged::none;
  for (i64 rows = is_batch ? step.product.m() : step.groups.rows; rows > 0;
       rows = Range::of(rows).first - 1) {
    if (is_batch) step.product = first_rows(step.product, rows);
    step.groups.expected_rows = rows;
    prepare_winner(step, sequence);
  }
}

/// An empty sum is one of zeros, so grouped kernels need not know of it.
void give_zero_operands(Matmul& step, Sequence& sequence) {
  constexpr i64 kShortestK = 16;
  const i64 words = std::max(step.m(), step.n()) * kShortestK * size_of(step.a.codes.dtype) /
                    size_of(DType::float32);
  const Address zeros = sequence.scratch().take(static_cast<u64>(words) * sizeof(float));
  lower(Fill{zeros, words}, sequence);
  for (Quantized* operand : {&step.a, &step.b}) {
    *operand = {Matrix::dense(zeros, operand->codes.dtype, operand->codes.rows, kShortestK),
                Matrix::dense(zeros, DType::float32, 1, 1),
                {}};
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
  if (!has_choices(step)) {
    refuse_config_for_empty_sum(step);
    lower_portable(step, sequence);
    return;
  }
  Matmul readable = step;
  make_readable("a", readable.a.codes, sequence);
  make_readable("b", readable.b.codes, sequence);
  if (!choose_and_launch(readable, sequence) || sequence.purpose() != Purpose::prepare) return;
  if (step.batch_is_k) {
    prepare_for_shorter_k(step, sequence);
  } else {
    prepare_for_fewer_rows(step, sequence);
  }
}

void lower(const GroupedMatmul& step, Sequence& sequence) {
  GroupedMatmul regular = step;
  Matmul& product = regular.product;
  if (!has_choices(step)) {
    refuse_config_for_empty_sum(product);
    give_zero_operands(product, sequence);
  }
  make_readable("a", product.a.codes, sequence);
  make_readable("b", product.b.codes, sequence);
  const Matrix& out = step.product.out;
  const bool is_staged = needs_staged_output(step);
  if (is_staged) {
    product.out = take_packed(out, sequence);
    const bool keeps_rows = step.ragged == Ragged::rows && !step.zeroes_unused_rows;
    if (product.accumulate || keeps_rows) lower_stack_copy(out, product.out, sequence);
  }
  const u64 taken = sequence.scratch().taken_bytes();
  if (choose_and_launch(regular, sequence) && sequence.purpose() == Purpose::prepare) {
    prepare_for_smaller_groups(regular, sequence);
  }
  // Hopper's kernels need no table, but the workspace must serve a line that is pinned later.
  if (sequence.purpose() == Purpose::explain && step.ragged != Ragged::none &&
      sequence.scratch().taken_bytes() == taken) {
    sequence.scratch().take(share_table_bytes(regular));
  }
  if (!is_staged) return;
  lower_stack_copy(product.out, out, sequence);
  sequence.note("; out goes through scratch, because its rows are not contiguous");
}

}  // namespace fp8rt::gpu
