#include "core/tensor.hpp"

#include <algorithm>
#include <array>

#include "common/scaler_state.h"
#include "core/error.hpp"
#include "core/placeholder.hpp"

namespace fp8rt {
namespace {

// Far beyond any memory, and low enough that no index arithmetic overflows.
constexpr u64 kLimit = u64{1} << 48;
constexpr i64 kMostMatrices = i64{1} << 24;

u64 magnitude(i64 value) {
  return value < 0 ? 0 - static_cast<u64>(value) : static_cast<u64>(value);
}

/// Saturates just past the limit.
u64 bounded_product(u64 left, u64 right) {
  u64 product = 0;
  return __builtin_mul_overflow(left, right, &product) || product > kLimit ? kLimit + 1 : product;
}

Quantized placed(Quantized value, Address address, Address scales_address, u64 alignment) {
  value.codes = placed(value.codes, address, alignment, "address");
  if (is_fp8(value.codes.dtype)) {
    value.scales = placed(value.scales, scales_address,
                          static_cast<u64>(size_of(value.scales.dtype)), "scales_address");
  } else if (scales_address != 0) {
    invalid("scales_address is set, but a ", value.codes.dtype, " tensor has no scales");
  }
  return value;
}

static_assert(static_cast<i32>(DType::float32) == FP8RT_FLOAT32 &&
              static_cast<i32>(DType::uint8) == FP8RT_UINT8 &&
              static_cast<i32>(DType::int64) == FP8RT_INT64 &&
              static_cast<i32>(DType::e4m3fn) == FP8RT_E4M3FN &&
              static_cast<i32>(DType::e5m2fnuz) == FP8RT_E5M2FNUZ &&
              static_cast<i32>(DType::e8m0) == FP8RT_E8M0FNU);
static_assert(kStateScale == FP8RT_STATE_SCALE && kStateMultiplier == FP8RT_STATE_MULTIPLIER &&
              kStatePending == FP8RT_STATE_PENDING && kStateFrozen == FP8RT_STATE_FROZEN &&
              kStateHistory == FP8RT_STATE_HISTORY);

// In the order of fp8rt_block.
constexpr std::array<Block, 8> kBlocks{{{Block::kWhole, Block::kWhole},
                                        {1, Block::kWhole},
                                        {Block::kWhole, 1},
                                        {1, Block::kLength},
                                        {Block::kLength, 1},
                                        {Block::kLength, Block::kLength},
                                        {1, kMxLength},
                                        {kMxLength, 1}}};

}  // namespace

void check_shape(i64 rows, i64 cols, i64 matrices) {
  if (rows < 0 || cols < 0) {
    invalid("the shape is ", rows, 'x', cols, ", but rows and cols cannot be negative");
  }
  if (matrices < 1 || matrices > kMostMatrices) {
    invalid("matrices is ", matrices, ", but a stack has from 1 to 2^24");
  }
  // Sizes count as at least 1 here, so that no product of any of them overflows.
  const auto times = [](u64 product, i64 size) {
    return bounded_product(product, std::max<u64>(magnitude(size), 1));
  };
  if (times(times(times(1, rows), cols), matrices) > kLimit) {
    invalid("the shape ", Matrix{.rows = rows, .cols = cols, .matrices = matrices},
            " is too large: a tensor has at most 2^48 elements");
  }
}

void check_span(const Matrix& matrix) {
  const u64 down = magnitude(matrix.row_stride);
  const u64 across = magnitude(matrix.col_stride);
  const u64 stack =
      bounded_product(magnitude(matrix.matrices - 1), magnitude(matrix.matrix_stride));
  const u64 elements = matrix.empty()
                           ? 0
                           : bounded_product(magnitude(matrix.rows - 1), down) +
                                 bounded_product(magnitude(matrix.cols - 1), across) + stack + 1;
  if (down > kLimit || across > kLimit || stack > kLimit ||
      elements * magnitude(size_of(matrix.dtype)) > kLimit) {
    invalid("a ", matrix, " matrix with strides (",
            matrix.is_stack() ? concat(matrix.matrix_stride, ", ") : "", matrix.row_stride, ", ",
            matrix.col_stride, ") is too large: a tensor spans at most 2^48 bytes");
  }
}

Matrix placed(Matrix matrix, Address address, u64 alignment, const char* name) {
  check_span(matrix);
  const auto element = static_cast<u64>(size_of(matrix.dtype));
  if (address % element != 0) {
    invalid(name, " is ", Hex{address}, ", but ", matrix.dtype, " must be aligned to ", element,
            " bytes");
  }
  matrix.address = address != 0 ? address : placeholder_address(alignment);
  const Extent extent = matrix.extent();
  if (extent.first > matrix.address || extent.end < matrix.address) {
    invalid(name, " is ", Hex{address}, ", from which strides (", matrix.row_stride, ", ",
            matrix.col_stride, ") lead out of the address space");
  }
  return matrix;
}

Tensor Tensor::wrap(std::shared_ptr<Context> context, const Quantized& value, u64 alignment) {
  return {std::move(context), nullptr,
          placed(value, value.codes.address, value.scales.address, alignment)};
}

Tensor Tensor::create(std::shared_ptr<Context> context, Quantized layout) {
  const u64 codes_bytes = allocation_bytes(layout.codes);
  const u64 scales_bytes = allocation_bytes(layout.scales);
  const u64 scales_offset = round_up(codes_bytes, Backend::kAlignment);
  auto memory = context->allocate(scales_bytes == 0 ? codes_bytes : scales_offset + scales_bytes);
  layout.codes.address = memory->address();
  if (is_fp8(layout.codes.dtype)) layout.scales.address = memory->address() + scales_offset;
  return {std::move(context), std::move(memory), layout};
}

void Tensor::set_address(Address address, Address scales_address) {
  if (memory_ != nullptr) {
    invalid("the library owns this tensor's memory, but only one that borrows can be re-pointed");
  }
  value_ = placed(value_, address, scales_address, Backend::kAlignment);
}

Tensor Tensor::rows(i64 first, i64 count) const {
  const i64 rows = value_.codes.rows;
  if (first < 0 || count < 0 || first > rows || count > rows - first) {
    invalid("first is ", first, " and count is ", count, ", but the range must lie within the ",
            rows, " rows");
  }
  if (value_.block == kColumnBlock && value_.scale_groups() != 1) {
    invalid("the tensor has a scale for each group of its rows, so no range of them stands alone");
  }
  const int height = is_fp8(dtype()) ? value_.block.down : 1;
  if (height != Block::kWhole && first % height != 0) {
    invalid("first is ", first, ", but with ", value_.block,
            " blocks a range of rows must start at a multiple of ", height);
  }
  const bool cuts_a_block =
      height == Block::kWhole ? count < rows : count % height != 0 && first + count < rows;
  const bool has_last_block = height == Block::kWhole || (count > 0 && first + count == rows);
  const SharedScales shared{
      (cuts_a_block && !value_.codes.empty()) || (shared_.down && has_last_block), shared_.across,
      shared_.in_stack};
  if (!is_fp8(dtype())) return {context_, memory_, {value_.codes.row_range(first, count)}, shared};
  return {context_, memory_, value_.row_range(first, count), shared};
}

Tensor Tensor::matrices(i64 first, i64 count) const {
  const i64 matrices = value_.codes.matrices;
  if (first < 0 || count < 1 || first > matrices || count > matrices - first) {
    invalid("first is ", first, " and count is ", count,
            ", but the range must hold at least one of the ", matrices, " matrices, and no others");
  }
  Quantized range{value_.codes.matrix_range(first, count), {}, value_.block};
  SharedScales shared = shared_;
  if (is_fp8(dtype())) {
    range.scales = value_.scales.matrix_range(first, count);
    shared.in_stack |= count < matrices && value_.scales.matrix_stride == 0;
  }
  return {context_, memory_, range, shared};
}

Tensor Tensor::scales() const {
  if (!is_fp8(dtype())) invalid("the tensor is ", dtype(), ", but only FP8 tensors have scales");
  return {context_, memory_, {value_.scales}, shared_};
}

void check_enum(const char* name, i32 value, i32 last, const char* type) {
  if (value < 0 || value > last) invalid(name, " is ", value, ", which is no ", type);
}

DType dtype_from(const char* name, fp8rt_dtype value) {
  const auto dtype = static_cast<DType>(value);
  if (traits_of(dtype).name == nullptr) invalid(name, " is ", value, ", which is no fp8rt_dtype");
  return dtype;
}

Block block_from(fp8rt_block value) {
  check_enum("block", value, static_cast<i32>(kBlocks.size()) - 1, "fp8rt_block");
  return kBlocks[static_cast<size_t>(value)];
}

fp8rt_block block_value(Block block) {
  return static_cast<fp8rt_block>(std::ranges::find(kBlocks, block) - kBlocks.begin());
}

}  // namespace fp8rt
