// Sizes and offsets that do not fit in 32 bits. These tests need about 2.3 GB of device memory.
#include "support/scaler.h"

static fp8rt_tensor* row_of(const fp8rt_tensor* tensor, int64_t row) {
  fp8rt_tensor* view = NULL;
  OK(fp8rt_tensor_view_rows, tensor, row, 1, &view);
  return own_tensor(view);
}

static void check_two_billion(fp8rt_block block, const char* config) {
  const int64_t rows = sized(65536, 96);
  const int64_t cols = 34816;

  // Row r is a window that starts 8 r elements into one line, so rows differ and take no room.
  enum { kShift = 8 };
  Matrix* line = new_matrix("line", FP8RT_BFLOAT16, 1, cols + kShift * rows, (Layout){kAligned});
  FOR_EACH_ELEMENT(line, row, col) set(line, row, col, random_normal() * (float)(1 + col));
  // Every row holds the largest element, so it has the whole tensor's scale when alone too.
  for (int64_t col = 0; block == FP8RT_BLOCK_TENSOR && col < line->cols; col += cols) {
    set(line, 0, col, 0x1p23F);
  }
  push(line);
  const fp8rt_tensor* x =
      wrap_tensor(SIZED(fp8rt_tensor_desc, .dtype = FP8RT_BFLOAT16, .rows = rows, .cols = cols,
                        .row_stride = kShift, .col_stride = 1, .address = line->address));
  fp8rt_tensor* out = create_tensor(
      SIZED(fp8rt_tensor_desc, .dtype = FP8RT_E4M3FN, .rows = rows, .cols = cols, .block = block));
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  const fp8rt_quantize_options options = SIZED(fp8rt_quantize_options, .config = config);
  OK(fp8rt_quantize, scaler->handle, x, out, NULL, &options, NULL);

  const int64_t row_at_two_billion = (INT64_C(1) << 31) / cols % rows;
  const int64_t checked[] = {0, row_at_two_billion, rows - 1};
  for (int i = 0; i < COUNT(checked); ++i) {
    note("row %d", (int)checked[i]);
    const Matrix* alone =
        matrix_of("x", FP8RT_BFLOAT16, 1, cols, values_of(line).at + kShift * checked[i]);
    Quantized* row = new_output(scaler, 1, cols, block);
    OK(fp8rt_copy, row_of(out, checked[i]), row->tensor, NULL);
    expect_quantized(scaler, (Quantizing){alone, row});
  }
}

TEST(large, rows_past_two_billion_elements_equal_those_rows_alone) {
  check_two_billion(FP8RT_BLOCK_ROW, NULL);
}

TEST(large, two_billion_elements_share_one_scale) {
  check_two_billion(FP8RT_BLOCK_TENSOR, NULL);
  end_case();
  if (on_gpu()) check_two_billion(FP8RT_BLOCK_TENSOR, "strategy=resident blocks=4");
}

// Three rows, the last of which starts past 2^31 bytes.
static fp8rt_tensor* far_apart(const fp8rt_tensor* buffer, int64_t offset, fp8rt_dtype dtype,
                               int64_t cols, uint64_t scale_address) {
  const int64_t pitch = describe(buffer).cols / 2 - 65536;
  return wrap_tensor(SIZED(fp8rt_tensor_desc, .dtype = dtype, .rows = 3, .cols = cols,
                           .row_stride = pitch / size_of(dtype), .col_stride = 1,
                           .address = describe(buffer).address + (uint64_t)offset,
                           .scales_address = scale_address));
}

TEST(large, strides_may_span_gigabytes) {
  enum { kCols = 200 };
  const fp8rt_tensor* buffer = new_buffer((INT64_C(1) << sized(31, 20)) + (1 << 20));
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  Matrix* x = new_matrix("x", FP8RT_FLOAT32, 3, kCols, (Layout){kAligned});
  fill_normal(x, 1);
  const Matrix* scale = new_matrix("scale", FP8RT_FLOAT32, 1, 1, (Layout){kDense});
  fp8rt_tensor* far_x = far_apart(buffer, 0, FP8RT_FLOAT32, kCols, 0);
  fp8rt_tensor* far_codes = far_apart(buffer, 4096, FP8RT_E4M3FN, kCols, scale->address);
  OK(fp8rt_copy, x->tensor, far_x, NULL);

  Quantized* near_codes = new_output(scaler, 3, kCols, FP8RT_BLOCK_TENSOR);
  OK(fp8rt_quantize, scaler->handle, far_x, near_codes->tensor, NULL, NULL, NULL);
  expect_quantized(scaler, (Quantizing){x, near_codes});

  OK(fp8rt_quantize, scaler->handle, x->tensor, far_codes, NULL, NULL, NULL);
  Matrix* from_far = new_matrix("far product", FP8RT_FLOAT32, 3, 3, (Layout){kAligned});
  Matrix* from_near = new_matrix("near product", FP8RT_FLOAT32, 3, 3, (Layout){kAligned});
  fp8rt_tensor* far_out = far_apart(buffer, 8192, FP8RT_FLOAT32, 3, 0);
  const fp8rt_tensor* b = transposed_view(near_codes->tensor);
  OK(fp8rt_matmul, near_codes->tensor, b, from_near->tensor, NULL, NULL);
  pull(from_near);
  EXPECT(get(from_near, 2, 2) > 0);

  OK(fp8rt_matmul, far_codes, transposed_view(far_codes), from_far->tensor, NULL, NULL);
  pull(from_far);
  expect_same(from_far, from_near);

  fill_poison(from_far);
  OK(fp8rt_matmul, near_codes->tensor, b, far_out, NULL, NULL);
  OK(fp8rt_copy, far_out, from_far->tensor, NULL);
  pull(from_far);
  expect_same(from_far, from_near);
}
