#include "matrix.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  kGuardBytes = 256,
  kHugeByte = 0x7B,  // In every float type a huge finite value, which an amax would not skip.
  kNanByte = 0xFF,
  kPoisonCode = 0x5A,
};

Layout random_output_layout(void) {
  Layout layout = {kAligned};
  if (one_in(3)) return layout;
  layout.order = (Order)random_between(kAligned, kAllReversed);
  layout.by_columns = one_in(3);
  layout.offset = one_in(2) ? 0 : (int)random_between(1, 17);
  return layout;
}

Layout random_input_layout(void) {
  Layout layout = random_output_layout();
  if (one_in(10)) layout.order = one_in(3) ? kOneElement : kOneRow;
  layout.exact = one_in(2);
  return layout;
}

static void choose_strides(Matrix* matrix, Layout layout) {
  const int64_t length = layout.by_columns ? matrix->rows : matrix->cols;
  const int64_t unit = 16 / size_of(matrix->dtype);
  const int64_t aligned = (length + unit - 1) / unit * unit;
  const int64_t strides[][2] = {
      [kAligned] = {aligned, 1},
      [kDense] = {length, 1},
      [kOddPitch] = {(length + 2) | 1, 1},
      [kSpread] = {2 * length + 3, 2},
      [kRowsReversed] = {-aligned, 1},
      [kAllReversed] = {-length - 1, -1},
      [kOneRow] = {0, 1},
      [kOneElement] = {0, 0},
  };
  matrix->row_stride = strides[layout.order][layout.by_columns];
  matrix->col_stride = strides[layout.order][!layout.by_columns];
}

static void place_in_buffer(Matrix* matrix, Layout layout) {
  const int64_t size = size_of(matrix->dtype);
  const bool empty = matrix->rows == 0 || matrix->cols == 0;
  const int64_t down = empty ? 0 : (matrix->rows - 1) * matrix->row_stride;
  const int64_t across = empty ? 0 : (matrix->cols - 1) * matrix->col_stride;
  const int64_t guard = layout.exact ? 0 : kGuardBytes;
  const int64_t start = guard + layout.offset * size;
  matrix->origin = start - ((down < 0 ? down : 0) + (across < 0 ? across : 0)) * size;
  matrix->buffer_bytes = start + (llabs(down) + llabs(across) + 1) * size + guard;
  matrix->buffer = new_buffer(matrix->buffer_bytes);
  matrix->address = describe(matrix->buffer).address + (uint64_t)matrix->origin;
  matrix->image = allocate(matrix->buffer_bytes, 1);
  const int guard_byte = matrix->dtype == FP8RT_E8M0FNU ? kNanByte : kHugeByte;
  memset(matrix->image, is_fp8(matrix->dtype) ? (int)nan_code(matrix->dtype) : guard_byte,
         (size_t)matrix->buffer_bytes);
}

static fp8rt_layout layout_of(const Matrix* matrix) {
  const bool repeats = matrix->row_stride == 0 || matrix->col_stride == 0;
  return repeats ? FP8RT_LAYOUT_BROADCAST : FP8RT_LAYOUT_STRIDED;
}

static fp8rt_tensor_desc desc_of(const Matrix* matrix) {
  return SIZED(fp8rt_tensor_desc, .dtype = matrix->dtype, .rows = matrix->rows,
               .cols = matrix->cols, .layout = layout_of(matrix), .row_stride = matrix->row_stride,
               .col_stride = matrix->col_stride, .address = matrix->address);
}

Matrix* new_matrix(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols, Layout layout) {
  Matrix* matrix = allocate(1, sizeof *matrix);
  *matrix = (Matrix){name, dtype, rows, cols};
  choose_strides(matrix, layout);
  place_in_buffer(matrix, layout);
  note("%s: %s %" PRId64 "x%" PRId64 ", strides (%" PRId64 ", %" PRId64 "), address 0x%" PRIx64,
       name, dtype_name(dtype), rows, cols, matrix->row_stride, matrix->col_stride,
       matrix->address);
  if (!is_fp8(dtype)) matrix->tensor = wrap_tensor(desc_of(matrix));
  fill_poison(matrix);
  return matrix;
}

Quantized* new_quantized(const char* name, fp8rt_dtype format, int64_t rows, int64_t cols,
                         fp8rt_block block, Layout codes, Layout scales) {
  enum { kNameBytes = 64 };
  char* scales_name = allocate(kNameBytes, 1);
  (void)snprintf(scales_name, kNameBytes, "%s's %s scales", name, block_name(block));

  Quantized* quantized = allocate(1, sizeof *quantized);
  quantized->block = block;
  quantized->codes = new_matrix(name, format, rows, cols, codes);
  if (format == FP8RT_FLOAT16 || format == FP8RT_BFLOAT16) {
    quantized->tensor = quantized->codes->tensor;
    return quantized;
  }
  quantized->scales = new_matrix(scales_name, is_mx(block) ? FP8RT_E8M0FNU : FP8RT_FLOAT32,
                                 blocks_down(block, rows), blocks_across(block, cols), scales);
  fp8rt_tensor_desc desc = desc_of(quantized->codes);
  desc.block = block;
  desc.scales_layout = layout_of(quantized->scales);
  desc.scales_row_stride = quantized->scales->row_stride;
  desc.scales_col_stride = quantized->scales->col_stride;
  desc.scales_address = quantized->scales->address;
  quantized->tensor = wrap_tensor(desc);
  return quantized;
}

Matrix* matrix_of(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols,
                  const float* values) {
  Matrix* matrix = new_matrix(name, dtype, rows, cols, (Layout){kAligned});
  FOR_EACH_ELEMENT(matrix, row, col) set(matrix, row, col, values[row * cols + col]);
  push(matrix);
  return matrix;
}

fp8rt_tensor* new_buffer(int64_t bytes) {
  return create_tensor(SIZED(fp8rt_tensor_desc, .dtype = FP8RT_UINT8, .rows = 1, .cols = bytes));
}

fp8rt_tensor* create_tensor(fp8rt_tensor_desc desc) {
  fp8rt_tensor* tensor = NULL;
  OK(fp8rt_tensor_create, context, &desc, &tensor);
  return own_tensor(tensor);
}

fp8rt_tensor* wrap_tensor(fp8rt_tensor_desc desc) {
  fp8rt_tensor* tensor = NULL;
  OK(fp8rt_tensor_wrap, context, &desc, &tensor);
  return own_tensor(tensor);
}

fp8rt_tensor* transposed_view(const fp8rt_tensor* tensor) {
  fp8rt_tensor* view = NULL;
  OK(fp8rt_tensor_view_transposed, tensor, &view);
  return own_tensor(view);
}

fp8rt_tensor* rows_view(const fp8rt_tensor* tensor, int64_t first, int64_t count) {
  fp8rt_tensor* view = NULL;
  OK(fp8rt_tensor_view_rows, tensor, first, count, &view);
  return own_tensor(view);
}

fp8rt_tensor_desc describe(const fp8rt_tensor* tensor) {
  fp8rt_tensor_desc desc = SIZED(fp8rt_tensor_desc);
  OK(fp8rt_tensor_describe, tensor, &desc);
  return desc;
}

Matrix transposed_matrix(const Matrix* matrix) {
  Matrix result = *matrix;
  result.rows = matrix->cols;
  result.cols = matrix->rows;
  result.row_stride = matrix->col_stride;
  result.col_stride = matrix->row_stride;
  result.tensor = NULL;
  return result;
}

static int64_t offset_of(const Matrix* matrix, int64_t row, int64_t col) {
  return matrix->origin +
         (row * matrix->row_stride + col * matrix->col_stride) * size_of(matrix->dtype);
}

uint32_t get_bits(const Matrix* matrix, int64_t row, int64_t col) {
  const void* element = matrix->image + offset_of(matrix, row, col);
  if (size_of(matrix->dtype) == 4) return *(const uint32_t*)element;
  return size_of(matrix->dtype) == 2 ? *(const uint16_t*)element : *(const uint8_t*)element;
}

void set_bits(Matrix* matrix, int64_t row, int64_t col, uint32_t bits) {
  void* element = matrix->image + offset_of(matrix, row, col);
  if (size_of(matrix->dtype) == 4) {
    *(uint32_t*)element = bits;
  } else if (size_of(matrix->dtype) == 2) {
    *(uint16_t*)element = (uint16_t)bits;
  } else {
    *(uint8_t*)element = (uint8_t)bits;
  }
}

float get(const Matrix* matrix, int64_t row, int64_t col) {
  return decode(matrix->dtype, get_bits(matrix, row, col));
}

void set(Matrix* matrix, int64_t row, int64_t col, float value) {
  set_bits(matrix, row, col, encode(matrix->dtype, value));
}

float scale_at(const Quantized* quantized, int64_t row, int64_t col) {
  if (!quantized->scales) return 1;
  return get(quantized->scales, block_of_row(quantized->block, row),
             block_of_col(quantized->block, col));
}

void push(Matrix* matrix) {
  OK(fp8rt_tensor_upload, matrix->buffer, matrix->image, (uint64_t)matrix->buffer_bytes, NULL);
}

// How many elements of a row lie side by side: all of them, or one.
static int64_t run_length(const Matrix* matrix) {
  return matrix->col_stride == 1 ? matrix->cols : 1;
}

void fill_poison(Matrix* matrix) {
  const int64_t run = run_length(matrix);
  for (int64_t row = 0; row < matrix->rows; ++row) {
    for (int64_t col = 0; col < matrix->cols; col += run) {
      memset(matrix->image + offset_of(matrix, row, col),
             is_fp8(matrix->dtype) ? kPoisonCode : kNanByte,
             (size_t)(run * size_of(matrix->dtype)));
    }
  }
  push(matrix);
}

void fill_bits(Matrix* matrix) {
  FOR_EACH_ELEMENT(matrix, row, col) set_bits(matrix, row, col, (uint32_t)random_bits());
  push(matrix);
}

void fill_normal(Matrix* matrix, float magnitude) {
  FOR_EACH_ELEMENT(matrix, row, col) {
    const float variation = (float)((1 + row % 7) * (1 + col % 5)) / 12;
    set(matrix, row, col, random_normal() * variation * magnitude);
  }
  push(matrix);
}

static uint8_t* download_buffer(const Matrix* matrix) {
  uint8_t* bytes = allocate(matrix->buffer_bytes, 1);
  OK(fp8rt_tensor_download, matrix->buffer, bytes, (uint64_t)matrix->buffer_bytes, NULL);
  return bytes;
}

static void expect_image(const Matrix* matrix, const uint8_t* bytes, const char* where) {
  if (memcmp(bytes, matrix->image, (size_t)matrix->buffer_bytes) == 0) return;
  int64_t count = 0;
  int64_t first = 0;
  int64_t last = 0;
  for (int64_t i = 0; i < matrix->buffer_bytes; ++i) {
    if (bytes[i] == matrix->image[i]) continue;
    if (count++ == 0) first = i;
    last = i;
  }
  mismatch("%" PRId64 " bytes were written %s %s, from %" PRId64 " to %" PRId64
           " bytes after its element (0, 0); the first became 0x%02x",
           count, where, matrix->name, first - matrix->origin, last - matrix->origin, bytes[first]);
}

void pull(Matrix* matrix) {
  uint8_t* bytes = download_buffer(matrix);
  const int64_t run = run_length(matrix);
  for (int64_t row = 0; row < matrix->rows; ++row) {
    for (int64_t col = 0; col < matrix->cols; col += run) {
      const int64_t offset = offset_of(matrix, row, col);
      memcpy(matrix->image + offset, bytes + offset, (size_t)(run * size_of(matrix->dtype)));
    }
  }
  expect_image(matrix, bytes, "outside");
  destroy_now(bytes);
}

void pull_quantized(Quantized* quantized) {
  pull(quantized->codes);
  pull(quantized->scales);
}

void expect_unchanged(const Matrix* matrix) {
  uint8_t* bytes = download_buffer(matrix);
  expect_image(matrix, bytes, "in or around");
  destroy_now(bytes);
}

Matrix* add_workspace(fp8rt_run* run, const fp8rt_run* planned) {
  OK(fp8rt_plan_workspace, planned->plan, &run->workspace_bytes);
  Matrix* workspace = new_matrix("workspace", FP8RT_UINT8, 1, (int64_t)run->workspace_bytes,
                                 (Layout){kDense, .offset = 1});
  run->workspace = workspace->address;
  return workspace;
}
