#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "context.hpp"

namespace fp8rt::inline v1 {

/// The rectangle that one scale covers, as rows x columns.
enum class Block : fp8rt_block {
  tensor = FP8RT_BLOCK_TENSOR,
  row = FP8RT_BLOCK_ROW,
  column = FP8RT_BLOCK_COLUMN,
  tile_1x128 = FP8RT_BLOCK_1X128,
  tile_128x1 = FP8RT_BLOCK_128X1,
  tile_128x128 = FP8RT_BLOCK_128X128,
  tile_1x32 = FP8RT_BLOCK_1X32,  ///< MXFP8, whose scales are e8m0fnu.
  tile_32x1 = FP8RT_BLOCK_32X1,
};

enum class Layout : fp8rt_layout {
  strided = FP8RT_LAYOUT_STRIDED,
  row_major = FP8RT_LAYOUT_ROW_MAJOR,
  column_major = FP8RT_LAYOUT_COLUMN_MAJOR,
  broadcast = FP8RT_LAYOUT_BROADCAST,  ///< As strided, but a stride of 0 repeats elements.
};

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// Strides count elements. `block` and the scales_ fields are for FP8 alone.
struct TensorDesc {
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  Layout layout = Layout::strided;
  /// Without an address, the power of two that it will be a multiple of. Default: 256.
  std::int32_t alignment = 0;
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 0;
  Address address = {};
  Block block = Block::tensor;
  Layout scales_layout = Layout::strided;
  std::int64_t scales_row_stride = 0;
  std::int64_t scales_col_stride = 0;
  Address scales_address = {};
  /// More than 1 makes a stack [matrices, rows, cols], each matrix with its own blocks and scales.
  std::int64_t matrices = 0;
  std::int64_t matrix_stride = 0;
  std::int64_t scales_matrix_stride = 0;
  /// Set by padded_transpose_desc.
  std::int64_t scales_groups = 0;

  bool operator==(const TensorDesc&) const = default;
};

// NOLINTEND(readability-redundant-member-init)

/// A description with its strides filled in, and the bytes to allocate at a multiple of 256.
struct LaidOut {
  TensorDesc desc;
  std::uint64_t bytes = 0;
  std::uint64_t scales_bytes = 0;
};

/// Host memory such as a vector, a span or an array. Any 16-bit type can hold float16 or bfloat16.
template <class R>
concept HostRange = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
                    std::is_trivially_copyable_v<std::ranges::range_value_t<R>>;

template <class R>
concept WritableHostRange =
    HostRange<R> && !std::is_const_v<std::remove_reference_t<std::ranges::range_reference_t<R>>>;

namespace detail {

inline fp8rt_tensor_desc to_c(const TensorDesc& desc) noexcept {
  return {.struct_size = sizeof(fp8rt_tensor_desc),
          .dtype = to_c(desc.dtype),
          .rows = desc.rows,
          .cols = desc.cols,
          .layout = to_c(desc.layout),
          .alignment = desc.alignment,
          .row_stride = desc.row_stride,
          .col_stride = desc.col_stride,
          .address = desc.address.value(),
          .block = to_c(desc.block),
          .scales_layout = to_c(desc.scales_layout),
          .scales_row_stride = desc.scales_row_stride,
          .scales_col_stride = desc.scales_col_stride,
          .scales_address = desc.scales_address.value(),
          .matrices = desc.matrices,
          .matrix_stride = desc.matrix_stride,
          .scales_matrix_stride = desc.scales_matrix_stride,
          .scales_groups = desc.scales_groups};
}

inline TensorDesc from_c(const fp8rt_tensor_desc& desc) noexcept {
  return {.dtype = DType{desc.dtype},
          .rows = desc.rows,
          .cols = desc.cols,
          .layout = Layout{desc.layout},
          .alignment = desc.alignment,
          .row_stride = desc.row_stride,
          .col_stride = desc.col_stride,
          .address = desc.address,
          .block = Block{desc.block},
          .scales_layout = Layout{desc.scales_layout},
          .scales_row_stride = desc.scales_row_stride,
          .scales_col_stride = desc.scales_col_stride,
          .scales_address = desc.scales_address,
          .matrices = desc.matrices,
          .matrix_stride = desc.matrix_stride,
          .scales_matrix_stride = desc.scales_matrix_stride,
          .scales_groups = desc.scales_groups};
}

template <HostRange R>
std::uint64_t bytes_in(R& host) {
  return static_cast<std::uint64_t>(std::ranges::size(host)) *
         sizeof(std::ranges::range_value_t<R>);
}

}  // namespace detail

/// The layout that kernels read fastest, for memory that the caller allocates and then wraps.
[[nodiscard]] inline LaidOut lay_out(const TensorDesc& desc) {
  fp8rt_tensor_desc filled = detail::to_c(desc);
  LaidOut result;
  detail::call(fp8rt_tensor_lay_out, &filled, &result.bytes, &result.scales_bytes);
  result.desc = detail::from_c(filled);
  return result;
}

/// Describes quantize's `out_transposed`, given its `out`, when the rows are in `groups` groups.
[[nodiscard]] inline TensorDesc padded_transpose_desc(const TensorDesc& out, std::int64_t groups) {
  return {.dtype = out.dtype,
          .rows = out.cols,
          .cols = 128 * (out.rows / 128 + groups),
          .block = out.block,
          .scales_groups = out.block == Block::row ? groups : 0};
}

/// A matrix or a stack of them, with scales if it is FP8. Views share its memory and keep it alive.
class Tensor : public detail::Owner<fp8rt_tensor> {
 public:
  Tensor() = default;
  using Owner::Owner;

  /// Allocates uninitialized memory, laid out by lay_out.
  Tensor(const Context& context, const TensorDesc& desc) {
    create_from(context, fp8rt_tensor_create, detail::to_c(desc));
  }

  /// Borrows the caller's memory or, without an address, makes a placeholder. Name a layout or give
  /// strides, for the scales too.
  [[nodiscard]] static Tensor wrap(const Context& context, const TensorDesc& desc) {
    Tensor tensor;
    tensor.create_from(context, fp8rt_tensor_wrap, detail::to_c(desc));
    return tensor;
  }

  /// Points a borrowing tensor at other memory of the same layout.
  void set_address(Address address, Address scales_address = {}) {
    detail::call(fp8rt_tensor_set_address, checked(*this), address.value(), scales_address.value());
  }

  [[nodiscard]] TensorDesc desc() const {
    auto result = detail::blank<fp8rt_tensor_desc>();
    detail::call(fp8rt_tensor_describe, checked(*this), &result);
    return detail::from_c(result);
  }

  [[nodiscard]] Tensor transposed() const { return view(fp8rt_tensor_view_transposed); }
  [[nodiscard]] Tensor scales() const { return view(fp8rt_tensor_view_scales); }
  /// A range that shares a scale with other rows is refused as an output, which would change them.
  [[nodiscard]] Tensor row_range(std::int64_t first, std::int64_t count) const {
    return view(fp8rt_tensor_view_rows, first, count);
  }
  /// Some of a stack's matrices. A stack of one is just a matrix.
  [[nodiscard]] Tensor matrix_range(std::int64_t first, std::int64_t count) const {
    return view(fp8rt_tensor_view_matrices, first, count);
  }

  /// Transfers take dense row-major memory of exactly the tensor's size, convert nothing, and wait
  /// for the stream. The elements are as wide as the dtype's, or are std::byte.
  template <HostRange R>
  void upload(R&& host, const Run& run = {}) {
    check_element<std::ranges::range_value_t<R>>();
    detail::call(fp8rt_tensor_upload, get(), std::ranges::data(host), detail::bytes_in(host),
                 detail::to_c(run));
  }

  template <WritableHostRange R>
  void download(R&& host, const Run& run = {}) const {
    check_element<std::ranges::range_value_t<R>>();
    detail::call(fp8rt_tensor_download, get(), std::ranges::data(host), detail::bytes_in(host),
                 detail::to_c(run));
  }

  template <class T>
    requires WritableHostRange<std::vector<T>>
  [[nodiscard]] std::vector<T> to_vector(const Run& run = {}) const {
    const TensorDesc shape = desc();
    const std::int64_t matrices = std::max<std::int64_t>(shape.matrices, 1);
    const auto elements = static_cast<std::size_t>(matrices * shape.rows * shape.cols);
    std::vector<T> host(elements * size_of(shape.dtype) / sizeof(T));
    download(host, run);
    return host;
  }

 private:
  friend class Scaler;  // Its state is a view.

  template <class Function, class... Arguments>
  Tensor view(Function function, Arguments... arguments) const {
    Tensor result;
    result.create_from(*this, function, arguments...);
    return result;
  }

  /// C counts only bytes, and would let pairs of bfloat16 pass for floats.
  template <class T>
  void check_element() const {
    using Element = std::remove_all_extents_t<T>;
    const DType dtype = desc().dtype;
    const std::size_t width = size_of(dtype);
    // As from std::array{1, 2, 4}. Whoever means the bits has an unsigned type.
    if (std::signed_integral<Element> && dtype == DType::float32) {
      throw Error(Status::invalid,
                  "the host's elements are signed integers and the tensor's float32, but a "
                  "transfer converts nothing");
    }
    if (std::floating_point<Element> && (dtype == DType::int32 || dtype == DType::int64)) {
      throw Error(Status::invalid,
                  "the host's elements are floating-point and the tensor's integers, but a "
                  "transfer converts nothing");
    }
    if (std::same_as<Element, std::byte> || sizeof(Element) == width) return;
    throw Error(Status::invalid, "the host's elements are " + std::to_string(8 * sizeof(Element)) +
                                     " bits wide and the tensor's " + std::to_string(8 * width) +
                                     ", but a transfer converts nothing");
  }
};

}  // namespace fp8rt::inline v1
