#include "core/scaler.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/error.hpp"
#include "core/placeholder.hpp"
#include "core/tensor.hpp"

namespace fp8rt {
namespace {

constexpr int kDefaultHistory = 1024;
constexpr int kLongestHistory = 1 << 20;
constexpr int kLargestMargin = 16;

void check_unused(const char* field, bool is_set, Scaling scaling) {
  if (is_set) invalid(field, " is set, but does not apply to a ", scaling, " scaler");
}

}  // namespace

bool is_sound_scale(float value) {
  // By bits, because the calling thread may treat subnormals as zero or trap on a NaN.
  const auto bits = std::bit_cast<u32>(value);
  return bits >= std::bit_cast<u32>(0x1p-126F) && bits <= std::bit_cast<u32>(0x1p126F);
}

void append(std::string& text, Scaling scaling) {
  constexpr std::array kNames{"dynamic", "delayed", "static"};
  text += kNames.at(static_cast<size_t>(scaling));
}

Recipe recipe_from(const fp8rt_scaler_desc& desc) {
  check_enum("scaling", desc.scaling, FP8RT_SCALING_STATIC, "fp8rt_scaling");
  check_enum("algorithm", desc.algorithm, FP8RT_ALGORITHM_MOST_RECENT, "fp8rt_algorithm");
  check_enum("overflow", desc.overflow, FP8RT_OVERFLOW_NAN, "fp8rt_overflow");
  const auto scaling = static_cast<Scaling>(desc.scaling);
  const DType format = dtype_from("format", desc.format);
  if (!is_fp8(format)) invalid("format is ", format, ", but must be one of the FP8 dtypes");
  if (desc.margin < 0 || desc.margin > kLargestMargin) {
    invalid("margin is ", desc.margin, ", but must be from 0 to ", kLargestMargin);
  }
  if (desc.history < 0 || desc.history > kLongestHistory) {
    invalid("history is ", desc.history, ", but must be from 1 to ", kLongestHistory);
  }
  if (scaling != Scaling::delayed) {
    check_unused("history", desc.history != 0, scaling);
    check_unused("algorithm", desc.algorithm != 0, scaling);
  }
  if (scaling == Scaling::fixed) {
    check_unused("margin", desc.margin != 0, scaling);
    check_unused("power_of_two", desc.power_of_two != 0, scaling);
    if (!is_sound_scale(desc.scale)) {
      invalid("scale is ", static_cast<double>(desc.scale), ", but must be from 2^-126 to 2^126");
    }
  } else {
    check_unused("overflow", desc.overflow != 0, scaling);
    check_unused("scale", std::bit_cast<u32>(desc.scale) != 0, scaling);
  }
  const bool default_history = scaling == Scaling::delayed && desc.history == 0;
  return {.scaling = scaling,
          .format = format,
          .margin = desc.margin,
          .power_of_two = desc.power_of_two != 0,
          .history = default_history ? kDefaultHistory : desc.history,
          .most_recent = desc.algorithm == FP8RT_ALGORITHM_MOST_RECENT,
          .overflow_to_nan = desc.overflow == FP8RT_OVERFLOW_NAN};
}

fp8rt_scaler_desc describe(const Recipe& recipe, float static_scale) {
  return {.struct_size = sizeof(fp8rt_scaler_desc),
          .scaling = static_cast<fp8rt_scaling>(recipe.scaling),
          .format = static_cast<fp8rt_dtype>(recipe.format),
          .margin = recipe.margin,
          .power_of_two = recipe.power_of_two ? 1 : 0,
          .history = recipe.history,
          .algorithm = recipe.most_recent ? FP8RT_ALGORITHM_MOST_RECENT : FP8RT_ALGORITHM_MAX,
          .overflow = recipe.overflow_to_nan ? FP8RT_OVERFLOW_NAN : FP8RT_OVERFLOW_SATURATE,
          .scale = static_scale};
}

Scaler::Scaler(std::shared_ptr<Context> context, const Recipe& recipe, std::span<const float> state)
    : context_(std::move(context)),
      recipe_(recipe),
      memory_(context_->allocate(state.size_bytes())) {
  point_at(memory_->address());
  context_->backend().upload(state_.address, state.data(), state.size_bytes(), Stream{});
  adopt(state);
}

Scaler::Scaler(std::shared_ptr<Context> context, const Recipe& recipe, float static_scale,
               Address address)
    : context_(std::move(context)), recipe_(recipe), static_scale_(static_scale) {
  point_at(address);
}

void Scaler::adopt(std::span<const float> state) {
  if (recipe_.scaling == Scaling::fixed) static_scale_ = state[kStateScale];
  if (age_ != nullptr) age_->renew();
}

void Scaler::set_address(Address address) {
  if (memory_ != nullptr) {
    invalid("the library owns this scaler's state, but only one that borrows can be re-pointed");
  }
  if (groups_ != 0) invalid("the scaler belongs to a group, whose table holds its address");
  point_at(address);
  // A framework reuses addresses, so even the same one may now hold another state.
  if (age_ != nullptr) age_->renew();
}

void Scaler::point_at(Address address) {
  const Matrix state = placed(Matrix::dense(0, DType::float32, 1, recipe_.state_length()), address,
                              alignof(float), "state_address");
  if (recipe_.scaling == Scaling::delayed && state.address != state_.address) {
    age_ = address != 0 ? context_->age_at(address) : nullptr;
  }
  state_ = state;
}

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
