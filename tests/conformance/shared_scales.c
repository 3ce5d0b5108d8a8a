// No call changes the value of an element outside its output, as writing a shared scale would.
#include "support/scaler.h"

#define SHARED(...) INVALID("shares a scale|row or 1x128", __VA_ARGS__)

static fp8rt_tensor* like(const fp8rt_tensor* tensor, fp8rt_dtype dtype, fp8rt_block block) {
  const fp8rt_tensor_desc desc = describe(tensor);
  return create_tensor(SIZED(fp8rt_tensor_desc, dtype, desc.rows, desc.cols, .block = block));
}

static fp8rt_tensor* new_codes(int64_t rows, int64_t cols) {
  return create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, rows, cols));
}

static void expect_no_call_writes(fp8rt_tensor* view, fp8rt_scaler* scaler) {
  const fp8rt_tensor_desc desc = describe(view);
  const fp8rt_tensor* x = like(view, FP8RT_FLOAT32, FP8RT_BLOCK_TENSOR);
  SHARED(fp8rt_quantize, scaler, x, view, NULL, NULL, NULL);
  SHARED(fp8rt_quantize, scaler, x, view, NULL, NULL, new_plan());
  SHARED(fp8rt_quantize, scaler, transposed_view(x), NULL, view, NULL, NULL);
  SHARED(fp8rt_copy, like(view, desc.dtype, desc.block), view, NULL);
  SHARED(fp8rt_matmul, new_codes(desc.rows, 16), new_codes(16, desc.cols), view,
         &SIZED(fp8rt_matmul_options, .out_scaler = scaler), NULL);

  fp8rt_tensor* scales = NULL;
  OK(fp8rt_tensor_view_scales, view, &scales);
  const int64_t count = describe(own_tensor(scales)).rows * describe(scales).cols;
  SHARED(fp8rt_tensor_upload, scales, allocate(count, sizeof(float)), count * sizeof(float), NULL);
}

static Quantized* filled(Scaler* scaler, fp8rt_block block) {
  Matrix* x = new_matrix("x", FP8RT_FLOAT32, 300, 8, (Layout){kAligned});
  fill_normal(x, 1);
  return quantize(scaler, x, block);
}

TEST(shared_scales, a_view_that_shares_one_is_no_output) {
  const struct {
    fp8rt_block block;
    int64_t first, count;
  } cases[] = {{FP8RT_BLOCK_TENSOR, 0, 4},   {FP8RT_BLOCK_TENSOR, 4, 296},
               {FP8RT_BLOCK_TENSOR, 300, 0}, {FP8RT_BLOCK_COLUMN, 128, 128},
               {FP8RT_BLOCK_128X1, 0, 200},  {FP8RT_BLOCK_128X128, 256, 43}};
  for (int i = 0; i < COUNT(cases); ++i) {
    Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
    const Quantized* q = filled(scaler, cases[i].block);
    fp8rt_tensor* view = rows_view(q->tensor, cases[i].first, cases[i].count);
    expect_no_call_writes(view, scaler->handle);
    expect_no_call_writes(rows_view(view, 0, cases[i].count), scaler->handle);
    expect_no_call_writes(transposed_view(view), scaler->handle);
    expect_no_call_writes(rows_view(transposed_view(view), 0, 8), scaler->handle);
    expect_unchanged(q->codes);
    expect_unchanged(q->scales);
    end_case();
  }
}

TEST(shared_scales, nor_is_a_range_of_columns_with_row_scales) {
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  const Quantized* q = filled(scaler, FP8RT_BLOCK_ROW);
  fp8rt_tensor* columns = transposed_view(rows_view(transposed_view(q->tensor), 0, 4));
  expect_no_call_writes(columns, scaler->handle);
  expect_no_call_writes(rows_view(columns, 10, 20), scaler->handle);
}

TEST(shared_scales, a_layer_saves_into_no_such_view) {
  const fp8rt_dtype format = native_formats().e4m3;
  fp8rt_tensor* half = rows_view(create_tensor(SIZED(fp8rt_tensor_desc, format, 16, 8)), 0, 8);
  const fp8rt_tensor* x = like(half, FP8RT_FLOAT32, FP8RT_BLOCK_TENSOR);
  fp8rt_tensor* y = like(half, FP8RT_FLOAT32, FP8RT_BLOCK_TENSOR);
  SHARED(fp8rt_linear_forward, x, x, NULL, y, half, NULL, NULL, NULL);
  SHARED(fp8rt_linear_forward, x, x, NULL, y, NULL, half, NULL, NULL);
}

TEST(shared_scales, an_outputs_scales_may_not_repeat) {
  const Quantized* out = new_quantized("out", FP8RT_E4M3FN, 4, 8, FP8RT_BLOCK_ROW,
                                       (Layout){kAligned}, (Layout){kOneElement});
  INVALID("out's scales|overlap", fp8rt_copy, like(out->tensor, FP8RT_E4M3FN, FP8RT_BLOCK_ROW),
          out->tensor, NULL);
}

TEST(shared_scales, ranges_of_whole_blocks_are_written_apart) {
  for (int i = 0; i < COUNT(kBlocks); ++i) {
    Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
    Matrix* x = new_matrix("x", FP8RT_FLOAT32, 300, 8, (Layout){kAligned});
    fill_normal(x, 1);
    Quantized* out = new_output(scaler, 300, 8, kBlocks[i]);
    const int64_t cut = blocks_down(kBlocks[i], 300) == 1 ? 300 : 128;
    // The first is cut from a view that shares a scale, and leaves that scale out.
    fp8rt_tensor* first = rows_view(rows_view(out->tensor, 0, cut == 128 ? 200 : 300), 0, cut);
    OK(fp8rt_quantize, scaler->handle, rows_view(x->tensor, 0, cut), first, NULL, NULL, NULL);
    if (cut < 300) {
      OK(fp8rt_quantize, scaler->handle, rows_view(x->tensor, cut, 300 - cut),
         rows_view(out->tensor, cut, 300 - cut), NULL, NULL, NULL);
    }
    expect_quantized(scaler, (Quantizing){x, out});
    end_case();
  }
}

TEST(shared_scales, codes_alone_can_be_uploaded_to_any_range) {
  Quantized* q = filled(new_scaler(dynamic_desc(FP8RT_E4M3FN)), FP8RT_BLOCK_TENSOR);
  OK(fp8rt_tensor_upload, rows_view(q->tensor, 5, 1), (uint8_t[8]){0}, 8, NULL);
  for (int col = 0; col < 8; ++col) set_bits(q->codes, 5, col, 0);
  expect_unchanged(q->codes);
  expect_unchanged(q->scales);
}
