// Operations that are refused. Each test then shows that nothing changed and that a good call on
// the same handles works.
#include "support/product.h"
#include "support/scaler.h"

#define MATMUL(...) (&SIZED(fp8rt_matmul_options, __VA_ARGS__))
#define AMAXES(...) (&SIZED(fp8rt_quantize_options, __VA_ARGS__))

static fp8rt_tensor* plain(fp8rt_dtype dtype, int64_t rows, int64_t cols) {
  return create_tensor(SIZED(fp8rt_tensor_desc, .dtype = dtype, .rows = rows, .cols = cols));
}

static fp8rt_tensor* blocked(int64_t rows, int64_t cols, fp8rt_block block) {
  return create_tensor(
      SIZED(fp8rt_tensor_desc, .dtype = FP8RT_E4M3FN, .rows = rows, .cols = cols, .block = block));
}

static void expect_untouched_and_working(const Product* product) {
  expect_unchanged(product->out);
  expect_unchanged(product->a->codes);
  expect_unchanged(product->a->scales);
  run_and_expect(product);
}

TEST(bad_calls, matmul_shapes_and_types) {
  const Product* product = new_product((Problem){32, 64, 100});
  const fp8rt_tensor* a = product->a->tensor;
  const fp8rt_tensor* b = product->b->tensor;
  fp8rt_tensor* out = product->out->tensor;
  INVALID("32x100|128x64", fp8rt_matmul, a, plain(FP8RT_E4M3FN, 128, 64), out, NULL, NULL);
  INVALID("out|64x32|32x64", fp8rt_matmul, a, b, transposed_view(out), NULL, NULL);
  INVALID("a is float32", fp8rt_matmul, plain(FP8RT_FLOAT32, 32, 100), b, out, NULL, NULL);
  INVALID("b is bfloat16", fp8rt_matmul, a, plain(FP8RT_BFLOAT16, 100, 64), out, NULL, NULL);
  INVALID("b is|uint8", fp8rt_matmul, a, plain(FP8RT_UINT8, 100, 64), out, NULL, NULL);
  INVALID("out|uint8", fp8rt_matmul, a, b, plain(FP8RT_UINT8, 32, 64), NULL, NULL);
  INVALID("bias|1x63", fp8rt_matmul, a, b, out, MATMUL(.bias = plain(FP8RT_FLOAT32, 1, 63)), NULL);
  INVALID("bias|e4m3fn", fp8rt_matmul, a, b, out, MATMUL(.bias = plain(FP8RT_E4M3FN, 1, 64)), NULL);
  expect_untouched_and_working(product);
}

TEST(bad_calls, matmul_operands_that_make_sense_but_are_not_supported) {
  const Product* product = new_product((Problem){32, 64, 100});
  const fp8rt_tensor* a = product->a->tensor;
  const fp8rt_tensor* b = product->b->tensor;
  fp8rt_tensor* out = product->out->tensor;
  UNSUPPORTED("e4m3fnuz", fp8rt_matmul, a, plain(FP8RT_E4M3FNUZ, 100, 64), out, NULL, NULL);
  UNSUPPORTED("column|quantize a", fp8rt_matmul, blocked(32, 100, FP8RT_BLOCK_COLUMN), b, out, NULL,
              NULL);
  UNSUPPORTED("128x1|quantize a", fp8rt_matmul, blocked(32, 100, FP8RT_BLOCK_128X1), b, out, NULL,
              NULL);
  UNSUPPORTED("row|quantize b", fp8rt_matmul, a, blocked(100, 64, FP8RT_BLOCK_ROW), out, NULL,
              NULL);
  UNSUPPORTED("1x128|quantize b", fp8rt_matmul, a, blocked(100, 64, FP8RT_BLOCK_1X128), out, NULL,
              NULL);

  fp8rt_tensor_desc too_long = describe(a);
  too_long.cols = (INT64_C(1) << 31) - 1023;
  too_long.layout = FP8RT_LAYOUT_BROADCAST;
  too_long.col_stride = 0;
  const fp8rt_tensor* wide = wrap_tensor(too_long);
  UNSUPPORTED("2147482625|2147482624", fp8rt_matmul, wide, transposed_view(wide),
              plain(FP8RT_FLOAT32, 32, 32), NULL, NULL);
  expect_untouched_and_working(product);
}

TEST(bad_calls, matmul_with_fp8_output) {
  const Product* product = new_product((Problem){32, 64, 100});
  const fp8rt_tensor* a = product->a->tensor;
  const fp8rt_tensor* b = product->b->tensor;
  const Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  const fp8rt_matmul_options* scaled = MATMUL(.out_scaler = scaler->handle);
  const Quantized* out = new_output(scaler, 32, 64, FP8RT_BLOCK_TENSOR);
  INVALID("out_scaler", fp8rt_matmul, a, b, out->tensor, NULL, NULL);
  INVALID("out_scaler|float32", fp8rt_matmul, a, b, product->out->tensor, scaled, NULL);
  INVALID("e5m2|e4m3fn", fp8rt_matmul, a, b, plain(FP8RT_E5M2, 32, 64), scaled, NULL);
  UNSUPPORTED("row|delayed", fp8rt_matmul, a, b, blocked(32, 64, FP8RT_BLOCK_ROW), scaled, NULL);
  UNSUPPORTED("accumulate", fp8rt_matmul, a, b, out->tensor,
              MATMUL(.accumulate = 1, .out_scaler = scaler->handle), NULL);
  expect_unchanged(out->codes);
  expect_state(scaler);
  expect_untouched_and_working(product);
}

static fp8rt_tensor* floats_at(uint64_t address, int64_t rows, int64_t cols, int64_t row_stride) {
  return wrap_tensor(SIZED(fp8rt_tensor_desc, .dtype = FP8RT_FLOAT32, .rows = rows, .cols = cols,
                           .layout = FP8RT_LAYOUT_BROADCAST, .row_stride = row_stride,
                           .col_stride = 1, .address = address));
}

TEST(bad_calls, outputs_that_overlap) {
  const Product* product = new_product((Problem){4, 8, 128, .a_block = FP8RT_BLOCK_ROW});
  const fp8rt_tensor* a = product->a->tensor;
  const fp8rt_tensor* b = product->b->tensor;
  const uint64_t out = product->out->address;
  INVALID("out overlaps a", fp8rt_matmul, a, b, floats_at(product->a->codes->address, 4, 8, 8),
          NULL, NULL);
  INVALID("out overlaps a's scales", fp8rt_matmul, a, b,
          floats_at(product->a->scales->address, 4, 8, 8), NULL, NULL);
  INVALID("out overlaps bias", fp8rt_matmul, a, b, product->out->tensor,
          MATMUL(.bias = floats_at(out, 1, 8, 8)), NULL);
  INVALID("out|overlap", fp8rt_matmul, a, b, floats_at(out, 4, 8, 0), NULL, NULL);
  INVALID("out|overlap", fp8rt_matmul, a, b, floats_at(out, 4, 8, 7), NULL, NULL);
  INVALID("overlaps|workspace", fp8rt_matmul, a, b, product->out->tensor, NULL,
          &SIZED(fp8rt_run, .workspace = out + 127, .workspace_bytes = 64));
  INVALID("out overlaps x", fp8rt_copy, floats_at(out, 1, 8, 8), floats_at(out + 28, 1, 8, 8),
          NULL);
  expect_untouched_and_working(product);
}

TEST(bad_calls, interleaved_slices_of_one_matrix_do_not_overlap) {
  Matrix* whole = new_matrix("whole", FP8RT_FLOAT32, 5, 16, (Layout){kDense});
  fill_normal(whole, 1);
  const Grid expected = values_of(whole);
  FOR_EACH_ELEMENT(whole, row, col) expected.at[row * 16 + col] = get(whole, row, col % 8);
  OK(fp8rt_copy, floats_at(whole->address, 5, 8, 16), floats_at(whole->address + 32, 5, 8, 16),
     NULL);
  pull(whole);
  expect_values(whole, expected);
}

TEST(bad_calls, handles_of_two_contexts) {
  const Product* product = new_product((Problem){32, 64, 100});
  const Matrix* x = new_matrix("x", FP8RT_FLOAT32, 32, 100, (Layout){kAligned});
  fp8rt_context* first = context;
  context = new_context(SIZED(fp8rt_context_options));
  const Product* other = new_product(product->problem);
  const Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  const fp8rt_run* planned = new_plan();
  context = first;

  const fp8rt_tensor* a = product->a->tensor;
  fp8rt_tensor* out = product->out->tensor;
  INVALID("b |context", fp8rt_matmul, a, other->b->tensor, out, NULL, NULL);
  INVALID("out |context", fp8rt_matmul, a, product->b->tensor, other->out->tensor, NULL, NULL);
  INVALID("plan|context", fp8rt_matmul, a, product->b->tensor, out, NULL, planned);
  INVALID("scaler|context", fp8rt_quantize, scaler->handle, x->tensor, product->a->tensor, NULL,
          NULL, NULL);
  INVALID("context", fp8rt_copy, other->out->tensor, out, NULL);
  expect_untouched_and_working(product);
}

TEST(bad_calls, a_host_address_given_as_device_memory) {
  skip_without_gpu();
  context = new_context(SIZED(fp8rt_context_options, .check_addresses = 1));
  const Product* product = new_product((Problem){32, 64, 100});
  const uint64_t host = (uintptr_t)allocate(INT64_C(32) * 64, sizeof(float));
  INVALID("out|address", fp8rt_matmul, product->a->tensor, product->b->tensor,
          floats_at(host, 32, 64, 64), NULL, NULL);
  INVALID("x|address", fp8rt_copy, floats_at(host, 32, 64, 64), product->out->tensor, NULL);
  expect_untouched_and_working(product);
}

TEST(bad_calls, quantize_arguments) {
  Matrix* input = new_matrix("x", FP8RT_FLOAT32, 4, 8, (Layout){kAligned});
  fill_normal(input, 1);
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  Quantized* output = new_output(scaler, 4, 8, FP8RT_BLOCK_TENSOR);
  fp8rt_scaler* delayed = scaler->handle;
  fp8rt_scaler* dynamic = new_scaler(dynamic_desc(FP8RT_E4M3FN))->handle;
  const fp8rt_tensor* x = input->tensor;
  fp8rt_tensor* out = output->tensor;

  INVALID("x |uint8", fp8rt_quantize, delayed, plain(FP8RT_UINT8, 4, 8), out, NULL, NULL, NULL);
  INVALID("out|e5m2|e4m3fn", fp8rt_quantize, delayed, x, plain(FP8RT_E5M2, 4, 8), NULL, NULL, NULL);
  INVALID("out|4x9|4x8", fp8rt_quantize, delayed, x, plain(FP8RT_E4M3FN, 4, 9), NULL, NULL, NULL);
  INVALID("out_transposed|4x8|8x4", fp8rt_quantize, delayed, x, out, plain(FP8RT_E4M3FN, 4, 8),
          NULL, NULL);
  INVALID("out_transposed|overlaps", fp8rt_quantize, delayed, x, out, transposed_view(out), NULL,
          NULL);
  INVALID("out_transposed|row|tensor", fp8rt_quantize, dynamic, x, out,
          blocked(8, 4, FP8RT_BLOCK_ROW), NULL, NULL);
  UNSUPPORTED("row|delayed", fp8rt_quantize, delayed, x, blocked(4, 8, FP8RT_BLOCK_ROW), NULL, NULL,
              NULL);
  INVALID("amax|1x2|1x1", fp8rt_quantize, delayed, x, out, NULL,
          AMAXES(.amax = plain(FP8RT_FLOAT32, 1, 2)), NULL);
  INVALID("amax|float16", fp8rt_quantize, delayed, x, out, NULL,
          AMAXES(.amax = plain(FP8RT_FLOAT16, 1, 1)), NULL);
  INVALID("amax_transposed", fp8rt_quantize, delayed, x, out, NULL,
          AMAXES(.amax_transposed = plain(FP8RT_FLOAT32, 1, 1)), NULL);

  fp8rt_scaler* stateless = NULL;
  OK(fp8rt_scaler_wrap, context, &scaler->model.desc, 0, &stateless);
  INVALID("state|placeholder", fp8rt_quantize, own_scaler(stateless), x, out, NULL, NULL, NULL);

  expect_unchanged(output->codes);
  expect_unchanged(output->scales);
  expect_state(scaler);
  check_quantize(scaler, (Quantizing){input, output});
}

TEST(bad_calls, dequantize_amax_copy_and_transfers) {
  const Matrix* output = new_matrix("out", FP8RT_FLOAT32, 4, 8, (Layout){kAligned});
  fp8rt_tensor* out = output->tensor;
  const fp8rt_tensor* x = plain(FP8RT_FLOAT32, 4, 8);
  const fp8rt_tensor* codes = plain(FP8RT_E4M3FN, 4, 8);
  INVALID("x |float32|FP8", fp8rt_dequantize, x, out, NULL);
  INVALID("out|4x8|4x7", fp8rt_dequantize, plain(FP8RT_E4M3FN, 4, 7), out, NULL);
  INVALID("out|e5m2", fp8rt_dequantize, codes, plain(FP8RT_E5M2, 4, 8), NULL);
  INVALID("out|4x8|4x1", fp8rt_amax, x, FP8RT_BLOCK_ROW, out, NULL);
  INVALID("block|9", fp8rt_amax, x, 9, out, NULL);
  INVALID("x |e4m3fn", fp8rt_amax, codes, FP8RT_BLOCK_TENSOR, plain(FP8RT_FLOAT32, 1, 1), NULL);
  INVALID("uint8|float32", fp8rt_copy, plain(FP8RT_UINT8, 4, 8), out, NULL);
  INVALID("8x4|4x8", fp8rt_copy, transposed_view(x), out, NULL);
  INVALID("tensor|row", fp8rt_copy, codes, blocked(4, 8, FP8RT_BLOCK_ROW), NULL);

  float host[33] = {0};
  INVALID("bytes|132|128", fp8rt_tensor_upload, out, host, sizeof host, NULL);
  INVALID("bytes|127|128", fp8rt_tensor_download, out, host, 127, NULL);
  INVALID("host|NULL", fp8rt_tensor_upload, out, NULL, 128, NULL);
  EXPECT(host[0] == 0);
  expect_unchanged(output);
}

TEST(bad_calls, updates) {
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  fp8rt_group* group = new_group(&scaler, 1);
  check_quantize(scaler, (Quantizing){matrix_of("x", FP8RT_FLOAT32, 1, 1, (float[]){3})});
  fp8rt_tensor* two = plain(FP8RT_FLOAT32, 1, 2);
  fp8rt_tensor* state = NULL;
  OK(fp8rt_scaler_view_state, scaler->handle, &state);
  fp8rt_tensor* own_scale = floats_at(describe(own_tensor(state)).address, 1, 1, 1);

  INVALID("amax|1x2|1x1", fp8rt_scaler_update, scaler->handle, two, NULL);
  INVALID("amaxes|1x2|1x1", fp8rt_group_update, group, two, NULL);
  INVALID("amaxes|bfloat16", fp8rt_group_gather, group, plain(FP8RT_BFLOAT16, 1, 1), NULL);
  INVALID("amaxes|overlaps", fp8rt_group_gather, group, own_scale, NULL);
  expect_state(scaler);
}
