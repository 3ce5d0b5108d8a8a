#pragma once

#include <memory>

#include "core/context.hpp"
#include "core/matrix.hpp"
#include "fp8rt.h"

namespace fp8rt {

/// A matrix on a context's device, with its scales if it is FP8.
class Tensor {
 public:
  /// Borrows. An address of 0 makes a placeholder with the promised `alignment`.
  static Tensor wrap(std::shared_ptr<Context> context, const Quantized& value, u64 alignment);
  /// Allocates for a layout whose addresses are 0 and whose strides are positive.
  static Tensor create(std::shared_ptr<Context> context, Quantized layout);

  /// Whether the last scale down, or across, also covers elements that a view left out.
  struct SharedScales {
    bool down;
    bool across;
    bool in_stack;  ///< All of them also serve a matrix that it left out.
  };

  /// A view of memory that `memory` owns, or that the caller does if it is null.
  Tensor(std::shared_ptr<Context> context, std::shared_ptr<const Allocation> memory,
         const Quantized& value, SharedScales shared = {})
      : context_(std::move(context)), memory_(std::move(memory)), value_(value), shared_(shared) {}

  Context& context() const { return *context_; }
  const Matrix& matrix() const { return value_.codes; }
  DType dtype() const { return value_.codes.dtype; }
  /// Its scales are empty unless it is FP8.
  const Quantized& quantized() const { return value_; }
  /// Whether writing its scales, or itself if it is a view of scales, would change other elements.
  bool shares_scales() const { return shared_.down || shared_.across || shared_.in_stack; }

  void set_address(Address address, Address scales_address);

  Tensor transposed() const {
    return {
        context_, memory_, value_.transposed(), {shared_.across, shared_.down, shared_.in_stack}};
  }
  Tensor rows(i64 first, i64 count) const;
  Tensor matrices(i64 first, i64 count) const;
  Tensor scales() const;

 private:
  std::shared_ptr<Context> context_;
  std::shared_ptr<const Allocation> memory_;
  Quantized value_;
  SharedScales shared_;
};

/// Invalid if a size is negative or the matrix has more elements than a tensor may.
void check_shape(i64 rows, i64 cols, i64 matrices = 1);
/// Invalid if the strides reach further than a tensor may.
void check_span(const Matrix& matrix);

/// Gives the matrix its address, or a placeholder's for 0, after checking that every element then
/// has a sound one. `name` is the address's, for errors.
Matrix placed(Matrix matrix, Address address, u64 alignment, const char* name);

// Checked conversions from the ABI's integers.

/// For an enumeration that runs from 0 to `last`.
void check_enum(const char* name, i32 value, i32 last, const char* type);

DType dtype_from(const char* name, fp8rt_dtype value);
Block block_from(fp8rt_block value);
fp8rt_block block_value(Block block);

}  // namespace fp8rt
