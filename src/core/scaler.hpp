#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "core/context.hpp"
#include "core/recipe.hpp"
#include "core/steps.hpp"
#include "core/tensor.hpp"

namespace fp8rt {

/// Checks a description and fills in its defaults.
Recipe recipe_from(const fp8rt_scaler_desc& desc);
fp8rt_scaler_desc describe(const Recipe& recipe, float static_scale);

/// Whether a value lies in [2^-126, 2^126], where its reciprocal is a normal number too.
bool is_sound_scale(float value);

void append(std::string& text, Scaling scaling);

class Scaler : public Pinned {
 public:
  /// Owns a copy of `state`.
  Scaler(std::shared_ptr<Context> context, const Recipe& recipe, std::span<const float> state);
  /// Borrows the state at `address`.
  Scaler(std::shared_ptr<Context> context, const Recipe& recipe, float static_scale,
         Address address);

  Context& context() const { return *context_; }
  const Recipe& recipe() const { return recipe_; }
  ScalerView view() const {
    return {.recipe = recipe_, .state = state_.address, .static_scale = static_scale_};
  }
  /// Null unless the scaler is delayed and has its state.
  const std::shared_ptr<ScaleAge>& age() const { return age_; }
  const Matrix& state() const { return state_; }
  Tensor state_tensor() const { return {context_, memory_, {state_}}; }

  /// What initializing writes as the scale: 0 unless the scaler is static.
  float static_scale() const { return static_scale_; }
  /// Follows an upload of the whole state.
  void adopt(std::span<const float> state);

  void set_address(Address address);

  /// A group's table holds the state's address, which must not change meanwhile.
  void join_group() { ++groups_; }
  void leave_group() { --groups_; }

 private:
  void point_at(Address address);

  std::shared_ptr<Context> context_;
  Recipe recipe_;
  std::shared_ptr<const Allocation> memory_;
  Matrix state_;
  std::shared_ptr<ScaleAge> age_;
  std::atomic<float> static_scale_ = 0;
  std::atomic<i64> groups_ = 0;
};

/// Scalers that are updated in one launch, with their table on the device.
class Group : public Pinned {
 public:
  static constexpr i64 kMostMembers = i64{1} << 24;

  Group(std::shared_ptr<Context> context, std::vector<std::shared_ptr<Scaler>> members);
  ~Group() override;

  Context& context() const { return *context_; }
  i64 size() const { return static_cast<i64>(members_.size()); }
  std::span<const std::shared_ptr<Scaler>> members() const { return members_; }
  ScalerTable table() const { return {table_.address, size()}; }
  /// A placeholder if a member's state is one.
  const Matrix& table_bytes() const { return table_; }

  /// Whether `matrix` reaches into any member's state.
  bool overlaps(const Matrix& matrix) const;

 private:
  void collect_states();
  void upload_table();

  std::shared_ptr<Context> context_;
  std::vector<std::shared_ptr<Scaler>> members_;
  std::vector<Matrix> states_;  ///< By address, without placeholders.
  std::shared_ptr<Allocation> memory_;
  Matrix table_;
};

}  // namespace fp8rt
