#include "ops/call.hpp"

#include <algorithm>

#include "core/placeholder.hpp"

namespace fp8rt {
namespace {

constexpr u64 kLargestWorkspace = u64{1} << 48;

}  // namespace

Call::Call(const char* operation, Context& context, const Run& run)
    : operation_(operation), context_(context), run_(run) {
  if (is_planned()) {
    check_context("the plan", run.plan->context());
    scratch_.emplace();
    return;
  }
  if (context.is_offline()) {
    invalid("the context is offline, so it can only plan and compile; set fp8rt_run.plan");
  }
  graph_ = backend().recording_graph(run.stream);
  scratch_.emplace(backend(), run.stream, run.workspace, run.workspace_bytes);
  if (run.workspace != 0) {
    if (run.workspace_bytes > kLargestWorkspace) {
      invalid("workspace_bytes is ", run.workspace_bytes, ", but must be at most 2^48");
    }
    const auto bytes = static_cast<i64>(run.workspace_bytes);
    const Matrix workspace = Matrix::dense(0, DType::uint8, 1, bytes);
    declare({"the workspace", "", placed(workspace, run.workspace, 1, "workspace"), Access::write});
  }
}

void Call::use(const char* name, const Tensor& tensor, Access access, Form form) {
  if (tensor.matrix().is_stack() && form != Form::stack && form != Form::any) {
    invalid(name, " is ", tensor.matrix(), ", but must be one matrix here, and not a stack");
  }
  if (tensor.quantized().scale_groups() != 1 && form != Form::padded && form != Form::any) {
    invalid(name, " has scales_groups, but that is only for a padded transpose, with ends");
  }
  use(name, tensor.context(), tensor.matrix(), access);
  const bool has_scales = is_fp8(tensor.dtype());
  const Matrix& scales = has_scales ? tensor.quantized().scales : tensor.matrix();
  if (access == Access::write && tensor.shares_scales() && !scales.empty()) {
    invalid(name,
            " is a view that shares a scale with elements outside it, and writing that would ",
            "change their values; write the whole tensor or a range of whole blocks, or give each ",
            "row its own scales with row or 1x128 blocks");
  }
  if (has_scales) declare({name, "'s scales", scales, access});
}

ScalerView Call::use(const char* name, const Scaler& scaler) {
  check_context(name, scaler.context());
  ScalerView view = scaler.view();
  const Scaling scaling = view.recipe.scaling;
  if (scaling != Scaling::dynamic && std::ranges::find(delayed_, &scaler) == delayed_.end()) {
    declare({name, "'s state", scaler.state(),
             scaling == Scaling::delayed ? Access::write : Access::read});
  }
  if (scaling != Scaling::delayed) return view;
  delayed_.at(delayed_.size() - static_cast<size_t>(std::ranges::count(delayed_, nullptr))) =
      &scaler;
  if (is_planned()) return view;
  view.stale = scaler.age()->is_stale();
  view.replay_counter = backend().allocate_replay_counter(run_.stream);
  return view;
}

void Call::use(const char* name, const Context& owner, const Matrix& matrix, Access access) {
  check_context(name, owner);
  declare({name, "", matrix, access});
}

void Call::check_context(const char* name, const Context& owner) const {
  if (&owner != &context_) {
    invalid(name, " belongs to another context, but one call's handles must share theirs");
  }
}

void Call::declare(const Operand& operand) {
  const Matrix& matrix = operand.matrix;
  if (matrix.empty()) return;
  if (operand.access == Access::write && overlaps_itself(matrix)) {
    invalid(operand.name, operand.part, " is ", matrix, " with strides (",
            matrix.is_stack() ? concat(matrix.matrix_stride, ", ") : "", matrix.row_stride, ", ",
            matrix.col_stride, "), but an output's elements may not overlap");
  }
  if (!is_planned()) check_memory(operand);
  if (is_placeholder(matrix.address)) return;
  for (const Operand& other : operands_) {
    const bool either_written = operand.access == Access::write || other.access == Access::write;
    if (either_written && operand.extent.meets(other.extent) && may_overlap(matrix, other.matrix)) {
      invalid(operand.name, operand.part, " overlaps ", other.name, other.part,
              ", but what a call writes may not overlap anything else that it uses");
    }
  }
  operands_.push_back(operand);
}

void Call::check_memory(const Operand& operand) const {
  const Matrix& matrix = operand.matrix;
  if (is_placeholder(matrix.address)) {
    invalid(operand.name, operand.part,
            " has address 0, but a placeholder serves only plans; give it memory first");
  }
  if (context_.settings().check_addresses && !backend().can_reach(operand.extent)) {
    invalid(operand.name, operand.part, " has address ", Hex{matrix.address}, ", which is not ",
            backend().info().device, "'s memory, or is too short for ", matrix, " elements");
  }
}

void Call::retain_operands() const {
  for (const Operand& operand : operands_) {
    if (auto owner = context_.owner_of(operand.matrix.address)) graph_->retain(std::move(owner));
  }
}

void Call::submit() {
  if (is_planned()) {
    run_.plan->add({operation_, {steps_.begin(), steps_.end()}, scratch_->taken_bytes()});
  } else if (!steps_.empty()) {
    if (graph_ != nullptr) retain_operands();
    backend().run(steps_, run_.stream, *scratch_);
    for (const Scaler* scaler : delayed_) {
      if (scaler != nullptr) scaler->age()->add_call();
    }
  }
  steps_.clear();
}

void Call::renew(const Scaler& scaler) const {
  if (is_planned() || scaler.age() == nullptr) return;
  scaler.age()->renew();
  if (graph_ != nullptr) graph_->renewals().add(scaler.age());
}

void Plan::add(Entry entry) {
  // Lowering at once also refuses here what running would refuse, such as a bad configuration.
  Scratch scratch;
  scratch.take(entry.scratch_bytes);
  context_->backend().explain(entry.steps, scratch);
  entries_.push_back(std::move(entry));
  workspace_bytes_ = std::max(workspace_bytes_, scratch.needed_bytes());
}

std::string Plan::explain() const {
  std::string text;
  for (const Entry& entry : entries_) {
    Scratch scratch;
    scratch.take(entry.scratch_bytes);
    const std::string lines = context_->backend().explain(entry.steps, scratch);
    text += concat(entry.operation, ", with ", scratch.needed_bytes(), " bytes of workspace:\n");
    for (const std::string_view line : split(lines, '\n')) text += concat("  ", line, '\n');
  }
  return text;
}

void Plan::prepare() const { context_->backend().prepare(all_steps()); }

std::vector<std::string> Plan::configs(Space space) const {
  std::vector<std::string> lines;
  for (const Entry& entry : entries_) {
    const std::vector<std::string> more = context_->backend().configs(entry.steps, space);
    lines.insert(lines.end(), more.begin(), more.end());
  }
  return lines;
}

void Plan::tune(Tuning& tuning) const { context_->backend().tune(all_steps(), tuning); }

std::vector<Step> Plan::all_steps() const {
  std::vector<Step> steps;
  for (const Entry& entry : entries_) {
    steps.insert(steps.end(), entry.steps.begin(), entry.steps.end());
  }
  return steps;
}

}  // namespace fp8rt
