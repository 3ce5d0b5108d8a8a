// What grouped operations, the grouped layer and the experts layer share.
#pragma once

#include "ops/layer.hpp"

namespace fp8rt::ops {

/// Checks the offsets of that many rows, and leaves them out of the result.
Groups groups_of(const Grouping& grouping, i64 rows);
/// Checks and declares them.
Groups use_groups(Call& call, const Grouping& grouping, i64 rows);
/// For offsets that are still to be made.
Groups checked_groups(i64 count, i64 rows, i64 expected_rows);

/// Grouped and batched products take no MXFP8.
void check_not_mx(const char* name, Block block);
void check_not_mx(LayerRecipe recipe);
/// Invalid unless a scale of this block lies within one group, or serves them all.
void check_grouped_block(const char* name, Block block);

/// The format and block of a padded transpose of `features` rows, at address 0.
Quantized padded_transpose(DType format, Block block, i64 features, const Groups& groups);
/// Returns it in the orientation of the rows.
Quantized use_padded_transpose(Call& call, const char* name, const Tensor& tensor, i64 features,
                               const Groups& groups, Access access);

/// A real [groups, cols] matrix.
Matrix use_row_for_each_group(Call& call, const char* name, const Tensor& tensor, i64 groups,
                              i64 cols, Access access);

/// Makes the steps of a grouped layer's pass, whose temporaries share one piece of scratch.
class GroupedPass {
 public:
  /// Calls `build(pass)` twice: to measure the scratch, and then to add the steps.
  template <class Build>
  static void add_to(Call& call, const Groups& groups, const Build& build) {
    GroupedPass measuring(nullptr, 0, groups);
    build(measuring);
    GroupedPass adding(&call, call.scratch().take(measuring.most_), groups);
    build(adding);
  }

  const Groups& groups() const { return groups_; }

  template <class Specific>
  void add(Specific&& step) {
    if (call_ != nullptr) call_->add(std::forward<Specific>(step));
  }

  /// A row for each of the groups' rows.
  Matrix take_rows(DType dtype, i64 cols);
  Quantized take_rows(const LayerOperand& operand, i64 cols);
  /// In the orientation of those rows.
  Quantized take_padded(const LayerOperand& operand, i64 cols);

  /// Later steps may overwrite what was taken between a `mark` and its `rewind`.
  u64 mark() const { return taken_; }
  void rewind(u64 mark) { taken_ = mark; }

  /// Sorts by these ids, which gives the groups their ends.
  Routing route(const Matrix& ids);

  /// The stack in FP8, quantized unless it is that already. `also` is a second output.
  Quantized quantize_stack(const LayerOperand& operand, const Quantized& stack,
                           const std::optional<Quantized>& also = {});
  /// The same of its transpose.
  Quantized quantize_transposed_stack(const LayerOperand& operand, const Quantized& stack);

  /// As in a dense layer, moves the scales of a `weight` with column blocks into the gradient that
  /// multiplies it, and returns that gradient in FP8.
  Quantized fold_weight_scales(const LayerOperand& gradient, const Matrix& values,
                               const std::optional<Routing>& routing, Quantized& weight);

  /// Over ragged rows. The product's bias has a row for each group.
  void multiply_rows(Matmul product, bool zeroes_unused_rows = false);
  /// Over ragged K. The operands are padded transposes in the orientation of the rows.
  void multiply_padded(const Quantized& a, const Quantized& b, const Matrix& out, bool accumulate);

 private:
  GroupedPass(Call* call, Address scratch, const Groups& groups)
      : call_(call), scratch_(scratch), groups_(groups) {}

  Matrix take(Matrix layout);
  Quantized take(const Quantized& layout) {
    return {take(layout.codes), take(layout.scales), layout.block};
  }

  Call* call_;
  Address scratch_;
  Groups groups_;
  u64 taken_ = 0;
  u64 most_ = 0;
};

}  // namespace fp8rt::ops
