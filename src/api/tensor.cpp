#include <bit>

#include "api/handles.hpp"
#include "core/placeholder.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

namespace {

/// `prefix` is "" or "scales_", to name the fields in errors.
Matrix with_layout(Matrix matrix, fp8rt_layout layout, const char* prefix) {
  if (layout == FP8RT_LAYOUT_STRIDED || layout == FP8RT_LAYOUT_BROADCAST) return matrix;
  if (layout != FP8RT_LAYOUT_ROW_MAJOR && layout != FP8RT_LAYOUT_COLUMN_MAJOR) {
    invalid(prefix, "layout is ", layout, ", which is no fp8rt_layout");
  }
  const bool by_rows = layout == FP8RT_LAYOUT_ROW_MAJOR;
  Matrix major = by_rows ? matrix : matrix.transposed();
  if (major.col_stride != 0 && major.col_stride != 1) {
    invalid(prefix, by_rows ? "col" : "row", "_stride is ", major.col_stride, ", but ", prefix,
            "layout makes it 1; other strides go with FP8RT_LAYOUT_STRIDED");
  }
  if (major.row_stride == 0) major.row_stride = major.cols;
  if (major.row_stride < major.cols) {
    invalid(prefix, by_rows ? "row" : "col", "_stride is ", major.row_stride, ", but with this ",
            prefix, "layout it is a pitch, of at least ", major.cols, " elements or 0 for dense");
  }
  major.col_stride = 1;
  if (major.is_stack() && major.matrix_stride == 0) {
    check_span(major);
    major = major.stacked(major.matrices);
  }
  return by_rows ? major : major.transposed();
}

/// A stride that was left zero by mistake must not repeat an element.
void check_strides_given(const Matrix& matrix, fp8rt_layout layout, const char* prefix) {
  if (layout == FP8RT_LAYOUT_BROADCAST || !matrix.broadcasts()) return;
  const char* field = matrix.col_stride == 0 && matrix.cols > 1 ? "col" : "matrix";
  if (matrix.row_stride == 0 && matrix.rows > 1) field = "row";
  invalid(prefix, field, "_stride is 0 for a ", matrix, " matrix; give every stride, or set ",
          prefix, "layout to FP8RT_LAYOUT_ROW_MAJOR or FP8RT_LAYOUT_COLUMN_MAJOR, or to ",
          "FP8RT_LAYOUT_BROADCAST if elements are to repeat");
}

Quantized described(const fp8rt_tensor_desc& desc) {
  const DType dtype = dtype_from("dtype", desc.dtype);
  const i64 matrices = desc.matrices == 0 ? 1 : desc.matrices;
  check_shape(desc.rows, desc.cols, matrices);
  const Matrix codes =
      with_layout({desc.address, dtype, desc.rows, desc.cols, desc.row_stride, desc.col_stride,
                   matrices, matrices > 1 ? desc.matrix_stride : 0},
                  desc.layout, "");
  const Block block = block_from(desc.block);
  if (!is_fp8(dtype)) {
    if (!block.is_tensor() || desc.scales_layout != 0 || desc.scales_row_stride != 0 ||
        desc.scales_col_stride != 0 || desc.scales_address != 0 || desc.scales_matrix_stride != 0 ||
        desc.scales_groups != 0) {
      invalid("block or a scales_ field is set, but a ", dtype, " tensor has no scales");
    }
    return {codes};
  }
  Matrix scales{desc.scales_address,
                scale_dtype(block),
                block.count_down(desc.rows),
                block.count_across(desc.cols),
                desc.scales_row_stride,
                desc.scales_col_stride,
                matrices,
                matrices > 1 ? desc.scales_matrix_stride : 0};
  if (desc.scales_groups != 0) {
    if ((block != kRowBlock && block != kColumnBlock) || matrices > 1) {
      invalid("scales_groups is set, but only one matrix with row or column blocks has them");
    }
    (block == kRowBlock ? scales.cols : scales.rows) = desc.scales_groups;
    check_shape(scales.rows, scales.cols);
  }
  return {codes, with_layout(scales, desc.scales_layout, "scales_"), block};
}

u64 promised_alignment(const fp8rt_tensor_desc& desc, DType dtype) {
  if (desc.alignment == 0) return Backend::kAlignment;
  const auto alignment = static_cast<u32>(desc.alignment);
  if (desc.alignment < size_of(dtype) || !std::has_single_bit(alignment)) {
    invalid("alignment is ", desc.alignment, ", but must be a power of two, and for ", dtype,
            " at least ", size_of(dtype));
  }
  return alignment;
}

Quantized laid_out(const fp8rt_tensor_desc& desc) {
  const Quantized asked = described(desc);
  if (desc.row_stride != 0 || desc.col_stride != 0 || desc.address != 0 ||
      desc.scales_row_stride != 0 || desc.scales_col_stride != 0 || desc.scales_address != 0 ||
      desc.matrix_stride != 0 || desc.scales_matrix_stride != 0) {
    invalid("a stride or an address is set, but the library chooses those here; ",
            "fp8rt_tensor_wrap takes the caller's");
  }
  if (desc.layout == FP8RT_LAYOUT_BROADCAST || desc.scales_layout == FP8RT_LAYOUT_BROADCAST) {
    invalid("a layout is FP8RT_LAYOUT_BROADCAST, which only fp8rt_tensor_wrap takes");
  }
  if (promised_alignment(desc, asked.codes.dtype) > Backend::kAlignment) {
    unsupported("alignment is ", desc.alignment, ", but the library lays out and allocates for ",
                Backend::kAlignment, "; fp8rt_tensor_wrap takes the caller's memory");
  }
  const bool column_major = desc.layout == FP8RT_LAYOUT_COLUMN_MAJOR;
  const Quantized major = column_major ? asked.transposed() : asked;
  Quantized padded =
      padded_quantized(major.codes.dtype, major.codes.rows, major.codes.cols, major.block);
  if (column_major) padded = padded.transposed();
  if (asked.scale_groups() > 1) padded = with_scale_groups(padded, asked.scale_groups());
  check_span(padded.codes);
  padded = padded.stacked(asked.codes.matrices);
  if (!is_fp8(padded.codes.dtype)) padded.scales = {};
  if (desc.scales_layout != FP8RT_LAYOUT_STRIDED) padded.scales = asked.scales;
  check_span(padded.codes);
  return padded;
}

Address public_address(const Matrix& matrix) {
  return is_placeholder(matrix.address) ? 0 : matrix.address;
}

fp8rt_layout layout_of(const Matrix& matrix) {
  return matrix.broadcasts() ? FP8RT_LAYOUT_BROADCAST : FP8RT_LAYOUT_STRIDED;
}

fp8rt_tensor_desc description(const Quantized& value) {
  const Matrix& codes = value.codes;
  const int zeros = std::countr_zero(codes.address | u64{1} << 30);
  return {.dtype = static_cast<fp8rt_dtype>(codes.dtype),
          .rows = codes.rows,
          .cols = codes.cols,
          .layout = layout_of(codes),
          .alignment = is_placeholder(codes.address) ? 1 << zeros : 0,
          .row_stride = codes.row_stride,
          .col_stride = codes.col_stride,
          .address = public_address(codes),
          .block = block_value(value.block),
          .scales_layout = layout_of(value.scales),
          .scales_row_stride = value.scales.row_stride,
          .scales_col_stride = value.scales.col_stride,
          .scales_address = public_address(value.scales),
          .matrices = codes.is_stack() ? codes.matrices : 0,
          .matrix_stride = codes.matrix_stride,
          .scales_matrix_stride = value.scales.matrix_stride,
          .scales_groups = value.scale_groups() > 1 ? value.scale_groups() : 0};
}

}  // namespace

FP8RT_EXPORT fp8rt_status fp8rt_tensor_wrap(fp8rt_context* context, const fp8rt_tensor_desc* desc,
                                            fp8rt_tensor** tensor, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("tensor", tensor, [&] {
      const fp8rt_tensor_desc given = read_required_struct("desc", desc);
      const Quantized value = described(given);
      check_strides_given(value.codes, given.layout, "");
      check_strides_given(value.scales, given.scales_layout, "scales_");
      return fp8rt_tensor{
          Tensor::wrap(context_of(context), value, promised_alignment(given, value.codes.dtype))};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_create(fp8rt_context* context, const fp8rt_tensor_desc* desc,
                                              fp8rt_tensor** tensor, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("tensor", tensor, [&] {
      const Quantized layout = laid_out(read_required_struct("desc", desc));
      return fp8rt_tensor{Tensor::create(context_of(context), layout)};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_lay_out(fp8rt_tensor_desc* desc, uint64_t* bytes,
                                               uint64_t* scales_bytes, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const Quantized layout = laid_out(read_required_struct("desc", desc));
    write_struct("desc", desc, description(layout));
    if (bytes != nullptr) *bytes = allocation_bytes(layout.codes);
    if (scales_bytes != nullptr) *scales_bytes = allocation_bytes(layout.scales);
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_set_address(fp8rt_tensor* tensor, uint64_t address,
                                                   uint64_t scales_address, fp8rt_error* error) {
  return guard(__func__, error,
               [&] { required("tensor", tensor).set_address(address, scales_address); });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_describe(const fp8rt_tensor* tensor, fp8rt_tensor_desc* desc,
                                                fp8rt_error* error) {
  return guard(__func__, error, [&] {
    write_struct("desc", desc, description(required("tensor", tensor).quantized()));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_view_transposed(const fp8rt_tensor* tensor,
                                                       fp8rt_tensor** view, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("view", view, [&] { return fp8rt_tensor{required("tensor", tensor).transposed()}; });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_view_rows(const fp8rt_tensor* tensor, int64_t first,
                                                 int64_t count, fp8rt_tensor** view,
                                                 fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("view", view,
           [&] { return fp8rt_tensor{required("tensor", tensor).rows(first, count)}; });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_view_matrices(const fp8rt_tensor* tensor, int64_t first,
                                                     int64_t count, fp8rt_tensor** view,
                                                     fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("view", view,
           [&] { return fp8rt_tensor{required("tensor", tensor).matrices(first, count)}; });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_view_scales(const fp8rt_tensor* tensor, fp8rt_tensor** view,
                                                   fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("view", view, [&] { return fp8rt_tensor{required("tensor", tensor).scales()}; });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_upload(fp8rt_tensor* tensor, const void* host,
                                              uint64_t bytes, const fp8rt_run* run,
                                              fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::upload(required("tensor", tensor), host, bytes, run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_tensor_download(const fp8rt_tensor* tensor, void* host,
                                                uint64_t bytes, const fp8rt_run* run,
                                                fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::download(required("tensor", tensor), host, bytes, run_from(run)); });
}

FP8RT_EXPORT void fp8rt_tensor_destroy(fp8rt_tensor* tensor) { delete tensor; }
