#include "ops/plan.hpp"

#include <algorithm>

#include "core/scratch.hpp"
#include "core/text.hpp"

namespace fp8rt {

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
