#include "core/group.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/placeholder.hpp"

namespace fp8rt {

Group::Group(std::shared_ptr<Context> context, std::vector<std::shared_ptr<Scaler>> members)
    : context_(std::move(context)),
      members_(std::move(members)),
      table_(Matrix::dense(placeholder_address(Backend::kAlignment), DType::uint8, size(),
                           sizeof(ScalerEntry))) {
  collect_states();
  const bool lacks_state = std::ranges::any_of(members_, [](const auto& member) {
    return member->recipe().scaling == Scaling::delayed && is_placeholder(member->state().address);
  });
  if (!lacks_state && !context_->is_offline()) upload_table();
  for (const auto& member : members_) member->join_group();
}

Group::~Group() {
  for (const auto& member : members_) member->leave_group();
}

void Group::collect_states() {
  const bool check_addresses = context_->settings().check_addresses;
  for (size_t index = 0; index < members_.size(); ++index) {
    const Scaler& member = *members_[index];
    if (&member.context() != context_.get()) {
      invalid("scalers[", index, "] belongs to another context");
    }
    if (is_placeholder(member.state().address)) continue;
    if (check_addresses && !context_->backend().can_reach(member.state().extent())) {
      invalid("the state of scalers[", index, "] is not in memory that this device can reach");
    }
    states_.push_back(member.state());
  }
  std::ranges::sort(states_, {}, &Matrix::address);
  const auto shared = std::ranges::adjacent_find(states_, may_overlap);
  if (shared != states_.end()) {
    invalid("two scalers share the state at ", Hex{shared->address},
            ", but none may appear twice in a group");
  }
}

void Group::upload_table() {
  // An extra entry of zeros serves as the state of members that need none and have none.
  std::vector<ScalerEntry> entries(members_.size() + 1);
  static_assert(sizeof(ScalerEntry) >= kStateHistory * sizeof(float));
  const u64 bytes = entries.size() * sizeof(ScalerEntry);
  memory_ = context_->allocate(bytes);
  table_.address = memory_->address();
  for (size_t index = 0; index < members_.size(); ++index) {
    ScalerEntry& entry = entries[index] = members_[index]->view().entry();
    if (is_placeholder(entry.state)) {
      entry.state = table_.extent().end;
    } else if (auto owner = context_->owner_of(entry.state)) {
      memory_->keep(std::move(owner));
    }
  }
  context_->backend().upload(table_.address, entries.data(), bytes, Stream{});
}

bool Group::overlaps(const Matrix& matrix) const {
  const Extent extent = matrix.extent();
  const auto first = std::ranges::partition_point(
      states_, [&](const Matrix& state) { return state.extent().end <= extent.first; });
  const auto last =
      std::ranges::lower_bound(first, states_.end(), extent.end, {}, &Matrix::address);
  return std::any_of(first, last, [&](const Matrix& state) { return may_overlap(state, matrix); });
}

}  // namespace fp8rt
