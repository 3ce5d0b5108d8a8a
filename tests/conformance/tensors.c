// Layouts, views, copies and transfers.
#include <string.h>

#include "support/scaler.h"

static const fp8rt_dtype kPlainTypes[] = {FP8RT_UINT8, FP8RT_FLOAT16, FP8RT_BFLOAT16,
                                          FP8RT_FLOAT32};

static Quantized* random_quantized(int64_t rows, int64_t cols, fp8rt_block block) {
  const Layout layout = random_input_layout();
  Quantized* x = new_quantized("x", FP8RT_E5M2, rows, cols, block, layout, random_input_layout());
  fill_bits(x->codes);
  fill_bits(x->scales);
  return x;
}

// Copies any FP8 tensor into one whose bytes the test can read.
static Quantized* copy_of(const fp8rt_tensor* tensor) {
  const fp8rt_tensor_desc desc = describe(tensor);
  const Layout layout = random_output_layout();
  Quantized* copy = new_quantized("copy", desc.dtype, desc.rows, desc.cols, desc.block, layout,
                                  random_output_layout());
  OK(fp8rt_copy, tensor, copy->tensor, NULL);
  pull_quantized(copy);
  return copy;
}

static Matrix from_row(Matrix matrix, int64_t first) {
  matrix.origin += first * matrix.row_stride * size_of(matrix.dtype);
  return matrix;
}

TEST(tensors, copy_keeps_every_bit_between_layouts) {
  for (int i = 0; i < sized(80, 16); ++i) {
    const int64_t rows = one_in(20) ? 0 : random_size(300);
    const int64_t cols = random_size(300);
    Matrix* x = new_matrix("x", kPlainTypes[i % 4], rows, cols, random_input_layout());
    Matrix* out = new_matrix("out", x->dtype, rows, cols, random_output_layout());
    fill_bits(x);
    OK(fp8rt_copy, x->tensor, out->tensor, NULL);
    pull(out);
    expect_same(out, x);
    end_case();
  }
}

TEST(tensors, a_transposed_view_turns_codes_block_and_scales) {
  for (int i = 0; i < sized(18, 6); ++i) {
    const Quantized* x = random_quantized(130 + i, 300 - i, kBlocks[i % 6]);
    const Quantized* copy = copy_of(transposed_view(x->tensor));
    const Matrix codes = transposed_matrix(x->codes);
    const Matrix scales = transposed_matrix(x->scales);
    EXPECT(copy->block == transposed_block(x->block));
    expect_same(copy->codes, &codes);
    expect_same(copy->scales, &scales);
    end_case();
  }
}

TEST(tensors, a_range_of_rows_brings_its_own_scales) {
  for (int i = 0; i < sized(18, 6); ++i) {
    const Quantized* x = random_quantized(400, 200, kBlocks[i % 6]);
    const bool tall_blocks = x->block == FP8RT_BLOCK_128X1 || x->block == FP8RT_BLOCK_128X128;
    const int64_t first = tall_blocks ? 128 * random_between(1, 3) : random_between(1, 399);
    const int64_t count = random_between(1, 400 - first);
    note("%d rows from row %d", (int)count, (int)first);
    const Quantized* copy = copy_of(rows_view(x->tensor, first, count));
    const Matrix codes = from_row(*x->codes, first);
    const Matrix scales = from_row(*x->scales, block_of_row(x->block, first));
    EXPECT(copy->codes->rows == count && copy->block == x->block);
    expect_same(copy->codes, &codes);
    expect_same(copy->scales, &scales);
    end_case();
  }
}

static void* dense_bytes_of(const Matrix* matrix) {
  const int size = size_of(matrix->dtype);
  uint8_t* bytes = allocate(matrix->rows * matrix->cols, (size_t)size);
  FOR_EACH_ELEMENT(matrix, row, col) {
    const uint32_t bits = get_bits(matrix, row, col);
    memcpy(bytes + (row * matrix->cols + col) * size, &bits, (size_t)size);
  }
  return bytes;
}

static void expect_download(const fp8rt_tensor* tensor, const Matrix* expected) {
  const int64_t bytes = expected->rows * expected->cols * size_of(expected->dtype);
  void* host = allocate(bytes, 1);
  OK(fp8rt_tensor_download, tensor, host, (uint64_t)bytes, NULL);
  EXPECT(memcmp(host, dense_bytes_of(expected), (size_t)bytes) == 0);
}

TEST(tensors, transfers_take_any_layout) {
  for (int i = 0; i < sized(48, 12); ++i) {
    const int64_t rows = one_in(20) ? 0 : random_size(150);
    const int64_t cols = random_size(150);
    Matrix* x = new_matrix("x", kPlainTypes[i % 4], rows, cols, random_input_layout());
    fill_bits(x);
    expect_download(x->tensor, x);

    Matrix* out = new_matrix("out", x->dtype, rows, cols, random_output_layout());
    OK(fp8rt_tensor_upload, out->tensor, dense_bytes_of(x),
       (uint64_t)(rows * cols * size_of(x->dtype)), NULL);
    pull(out);
    expect_same(out, x);
    end_case();
  }
}

TEST(tensors, codes_and_scales_download_apart) {
  const Quantized* x = random_quantized(130, 300, FP8RT_BLOCK_1X128);
  fp8rt_tensor* scales = NULL;
  OK(fp8rt_tensor_view_scales, x->tensor, &scales);
  expect_download(own_tensor(scales), x->scales);
  expect_download(x->tensor, x->codes);
}

TEST(tensors, created_tensors_follow_lay_out_and_are_read_in_place) {
  for (int i = 0; i < 2 * COUNT(kBlocks); ++i) {
    const bool by_columns = i % 2;
    const Quantized* x = random_quantized(131, 203, kBlocks[i / 2]);
    fp8rt_tensor_desc laid_out =
        SIZED(fp8rt_tensor_desc, .dtype = FP8RT_E5M2, .rows = 131, .cols = 203, .block = x->block,
              .layout = by_columns ? FP8RT_LAYOUT_COLUMN_MAJOR : FP8RT_LAYOUT_ROW_MAJOR);
    fp8rt_tensor* tensor = create_tensor(laid_out);
    uint64_t bytes = 0;
    uint64_t scales_bytes = 0;
    OK(fp8rt_tensor_lay_out, &laid_out, &bytes, &scales_bytes);

    const fp8rt_tensor_desc desc = describe(tensor);
    EXPECT(desc.row_stride == laid_out.row_stride && desc.col_stride == laid_out.col_stride);
    EXPECT(desc.scales_row_stride == laid_out.scales_row_stride);
    EXPECT(desc.scales_col_stride == laid_out.scales_col_stride);
    EXPECT((by_columns ? desc.row_stride : desc.col_stride) == 1);
    EXPECT((by_columns ? desc.col_stride : desc.row_stride) % 16 == 0 && desc.address % 256 == 0);
    EXPECT((int64_t)bytes > 130 * desc.row_stride + 202 * desc.col_stride);
    EXPECT((int64_t)scales_bytes / 4 > (x->scales->rows - 1) * desc.scales_row_stride +
                                           (x->scales->cols - 1) * desc.scales_col_stride);

    OK(fp8rt_copy, x->tensor, tensor, NULL);
    const Quantized* copy = copy_of(tensor);
    expect_same(copy->codes, x->codes);
    expect_same(copy->scales, x->scales);
    end_case();
  }
}

TEST(tensors, named_layouts_are_dense) {
  const fp8rt_tensor_desc desc =
      describe(wrap_tensor(SIZED(fp8rt_tensor_desc, .dtype = FP8RT_E4M3FN, .rows = 5, .cols = 300,
                                 .layout = FP8RT_LAYOUT_ROW_MAJOR, .block = FP8RT_BLOCK_1X128,
                                 .scales_layout = FP8RT_LAYOUT_COLUMN_MAJOR)));
  EXPECT(desc.layout == FP8RT_LAYOUT_STRIDED && desc.scales_layout == FP8RT_LAYOUT_STRIDED);
  EXPECT(desc.row_stride == 300 && desc.col_stride == 1);
  EXPECT(desc.scales_row_stride == 1 && desc.scales_col_stride == 5);
}

TEST(tensors, a_named_layout_takes_a_pitch) {
  const uint64_t address = matrix_of("x", FP8RT_FLOAT32, 1, 5, (float[]){1, 2, 3, 4, 5})->address;
  expect_download(wrap_tensor(SIZED(fp8rt_tensor_desc, FP8RT_FLOAT32, 2, 2, FP8RT_LAYOUT_ROW_MAJOR,
                                    .row_stride = 3, .address = address)),
                  matrix_of("by rows", FP8RT_FLOAT32, 2, 2, (float[]){1, 2, 4, 5}));
  expect_download(
      wrap_tensor(SIZED(fp8rt_tensor_desc, FP8RT_FLOAT32, 2, 2, FP8RT_LAYOUT_COLUMN_MAJOR,
                        .col_stride = 3, .address = address)),
      matrix_of("by columns", FP8RT_FLOAT32, 2, 2, (float[]){1, 4, 2, 5}));
}

TEST(tensors, a_description_can_be_wrapped_again) {
  for (Order order = kAligned; order <= kOneElement; ++order) {
    const Quantized* x = new_quantized("x", FP8RT_E5M2, 3, 300, FP8RT_BLOCK_1X128, (Layout){order},
                                       (Layout){kOneElement - order});
    fill_bits(x->codes);
    fill_bits(x->scales);
    const Quantized* copy = copy_of(wrap_tensor(describe(x->tensor)));
    expect_same(copy->codes, x->codes);
    expect_same(copy->scales, x->scales);
    end_case();
  }
}

TEST(tensors, set_address_moves_a_tensor_and_not_its_views) {
  const Matrix* first = matrix_of("first", FP8RT_FLOAT32, 1, 3, (float[]){1, 2, 3});
  const Matrix* second = matrix_of("second", FP8RT_FLOAT32, 1, 3, (float[]){4, 5, 6});
  fp8rt_tensor* tensor = wrap_tensor(SIZED(fp8rt_tensor_desc, .dtype = FP8RT_FLOAT32, .rows = 1,
                                           .cols = 3, .layout = FP8RT_LAYOUT_ROW_MAJOR));
  OK(fp8rt_tensor_set_address, tensor, first->address, 0);
  const fp8rt_tensor* view = transposed_view(tensor);
  OK(fp8rt_tensor_set_address, tensor, second->address, 0);
  expect_download(tensor, second);
  expect_download(view, first);
}

TEST(tensors, a_view_keeps_its_memory_alive) {
  Matrix* x = new_matrix("x", FP8RT_UINT8, 1, 1 << 20, (Layout){kDense, .exact = true});
  fill_bits(x);
  const fp8rt_tensor* view = transposed_view(x->buffer);
  destroy_now(x->buffer);
  new_matrix("a tenant for freed memory", FP8RT_UINT8, 1, 1 << 20, (Layout){kDense, .exact = true});
  expect_download(view, x);
}
