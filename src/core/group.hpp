#pragma once

#include <memory>
#include <vector>

#include "core/scaler.hpp"
#include "core/steps.hpp"

namespace fp8rt {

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
