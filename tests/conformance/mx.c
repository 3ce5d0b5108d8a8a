// MXFP8's e8m0 scales: how they are chosen, read, viewed and copied. quantize.c has random shapes.
#include <float.h>
#include <math.h>

#include "support/output.h"

static const fp8rt_block kMxBlocks[] = {FP8RT_BLOCK_1X32, FP8RT_BLOCK_32X1};

static Quantized* random_mx(fp8rt_dtype format, int64_t rows, int64_t cols, fp8rt_block block) {
  const Layout layout = random_input_layout();
  Quantized* x = new_quantized("x", format, rows, cols, block, layout, random_input_layout());
  fill_bits(x->codes);
  fill_bits(x->scales);
  return x;
}

static Quantized* output_like(const Quantized* x, fp8rt_dtype format, int64_t rows) {
  const Layout layout = random_output_layout();
  return new_quantized("out", format, rows, x->codes->cols, x->block, layout,
                       random_output_layout());
}

static Quantizing both_ways(const Scaler* scaler, const Matrix* x) {
  return (Quantizing){x, new_output(scaler, x->rows, x->cols, FP8RT_BLOCK_1X32),
                      new_output(scaler, x->cols, x->rows, FP8RT_BLOCK_1X32)};
}

TEST(mx, scales_are_rounded_up_so_that_nothing_clips) {
  const float amaxes[] = {448, 449, 0x1p-130F, 0, FLT_MAX, INFINITY};
  const uint32_t scales[] = {127, 128, 0, 0, 247, 0};
  const float values[] = {448, 224, 0, 0, 256, NAN};
  const Quantized* out =
      quantize(new_scaler(dynamic_desc(FP8RT_E4M3FN)),
               matrix_of("x", FP8RT_FLOAT32, COUNT(amaxes), 1, amaxes), FP8RT_BLOCK_1X32);
  for (int i = 0; i < COUNT(amaxes); ++i) {
    EXPECT(get_bits(out->scales, i, 0) == scales[i]);
    EXPECT(get_bits(out->codes, i, 0) == encode(FP8RT_E4M3FN, values[i]));
  }
}

// The diagonal has each power of two times the format's largest value, and the next value above.
TEST(mx, every_scale_changes_just_past_the_largest_value) {
  for (int i = 0; i < sized(12, 3); ++i) {
    const fp8rt_dtype format = kFp8Formats[i % 4];
    Matrix* x = new_matrix("x", kFloatTypes[i % 3], 2 * 280, 32, (Layout){kAligned});
    FOR_EACH_ELEMENT(x, row, col) {
      const float edge = ldexpf(largest_value(format), (int)row / 2 - 158);
      const bool is_amax = col == row % 32;
      set(x, row, col, is_amax ? edge : edge * (random_uniform() - 0.5F));
      if (is_amax) set_bits(x, row, col, get_bits(x, row, col) + (uint32_t)row % 2);
    }
    push(x);
    Scaler* scaler = new_scaler(dynamic_desc(format));
    check_quantize(scaler, both_ways(scaler, x));
    quantize(scaler, x, FP8RT_BLOCK_1X32);
    end_case();
  }
}

TEST(mx, long_wide_and_empty_matrices) {
  const int64_t length = sized(70001, 3001);
  const int64_t shapes[][2] = {{3, length}, {length, 3}, {sized(896, 160), 1056},
                               {1, 4096},   {0, 40},     {40, 0}};
  for (int i = 0; i < COUNT(shapes); ++i) {
    Matrix* x = new_input("x", FP8RT_BFLOAT16, shapes[i][0], shapes[i][1], false);
    if (x->rows * x->cols > 0) sprinkle_nan_and_infinity(x);
    Scaler* scaler = new_scaler(dynamic_desc(native_formats().e4m3));
    check_quantize(scaler, both_ways(scaler, x));
    quantize(scaler, x, FP8RT_BLOCK_1X32);
    end_case();
  }
}

// A GPU's block takes several tiles where it has many for each SM.
TEST(mx, many_tiles_for_each_processor) {
  context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 1));
  const int64_t shapes[][2] = {{520, 776}, {264, 771}};
  for (int i = 0; i < COUNT(shapes); ++i) {
    const Matrix* x = new_input("x", FP8RT_BFLOAT16, shapes[i][0], shapes[i][1], false);
    Scaler* scaler = new_scaler(dynamic_desc(native_formats().e4m3));
    check_quantize(scaler, both_ways(scaler, x));
  }
}

TEST(mx, dequantizing_takes_every_scale) {
  for (int i = 0; i < sized(24, 6); ++i) {
    const int64_t rows = random_size(200);
    const Quantized* x =
        random_mx(kFp8Formats[i / 2 % 4], rows, random_size(300), kMxBlocks[i % 2]);
    Matrix* out =
        new_matrix("out", kFloatTypes[i % 3], rows, x->codes->cols, random_output_layout());
    OK(fp8rt_dequantize, x->tensor, out->tensor, NULL);
    const Grid expected = values_of(x->codes);
    FOR_EACH_ELEMENT(out, row, col) expected.at[row * out->cols + col] *= scale_at(x, row, col);
    pull(out);
    expect_values(out, expected);
    end_case();
  }
}

TEST(mx, a_view_of_the_scales_is_copied_as_bytes_or_cast_to_float32) {
  for (int i = 0; i < 4; ++i) {
    const Quantized* x = random_mx(FP8RT_E4M3FN, 130, 300, kMxBlocks[i % 2]);
    const Matrix* scales = x->scales;
    fp8rt_tensor* view = NULL;
    OK(fp8rt_tensor_view_scales, x->tensor, &view);
    EXPECT(describe(own_tensor(view)).dtype == FP8RT_E8M0FNU);
    const fp8rt_dtype dtypes[] = {FP8RT_UINT8, FP8RT_E8M0FNU, FP8RT_FLOAT32, FP8RT_BFLOAT16};
    Matrix* outs[COUNT(dtypes)];
    for (int j = 0; j < COUNT(dtypes); ++j) {
      outs[j] = new_matrix("out", dtypes[j], scales->rows, scales->cols, random_output_layout());
    }
    OK(fp8rt_copy, view, outs[0]->tensor, NULL);
    OK(fp8rt_copy, outs[0]->tensor, outs[1]->tensor, NULL);
    OK(fp8rt_copy, view, outs[2]->tensor, NULL);
    INVALID("e8m0fnu|bfloat16", fp8rt_copy, view, outs[3]->tensor, NULL);
    INVALID("float32|e8m0fnu", fp8rt_copy, outs[2]->tensor, outs[1]->tensor, NULL);
    pull(outs[1]);
    expect_same(outs[1], scales);
    pull(outs[2]);
    expect_values(outs[2], values_of(scales));
    end_case();
  }
}

TEST(mx, a_range_of_rows_survives_the_librarys_own_layout) {
  for (int i = 0; i < 2; ++i) {
    const Quantized* x = random_mx(FP8RT_E5M2, 100, 170, kMxBlocks[i]);
    fp8rt_tensor* own =
        create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_E5M2, 100, 170, .block = x->block));
    const Quantized* out = output_like(x, FP8RT_E5M2, 68);
    OK(fp8rt_copy, x->tensor, own, NULL);
    OK(fp8rt_copy, rows_view(own, 32, 68), out->tensor, NULL);
    pull(out->scales);
    Matrix scales = *x->scales;
    scales.origin += block_of_row(x->block, 32) * scales.row_stride;
    expect_same(out->scales, &scales);
    fp8rt_tensor* view = NULL;
    if (i == 1) INVALID("multiple of 32", fp8rt_tensor_view_rows, own, 16, 8, &view);
  }
}

TEST(mx, a_copy_to_fnuz_doubles_the_scales) {
  const Quantized* x = random_mx(FP8RT_E4M3FN, 200, 300, FP8RT_BLOCK_1X32);
  const Quantized* out = output_like(x, FP8RT_E4M3FNUZ, 200);
  OK(fp8rt_copy, x->tensor, out->tensor, NULL);
  const Grid doubled = values_of(x->scales);
  for (int64_t i = 0; i < doubled.rows * doubled.cols; ++i) {
    doubled.at[i] = doubled.at[i] < 0x1p127F ? 2 * doubled.at[i] : NAN;
  }
  pull(out->scales);
  expect_values(out->scales, doubled);
}

TEST(mx, each_matrix_of_a_stack_is_quantized_alone) {
  enum { kMatrices = 3, kRows = 40, kCols = 72 };
  const Matrix* x = new_input("x", FP8RT_BFLOAT16, kMatrices * kRows, kCols, false);
  fp8rt_tensor_desc desc = describe(x->tensor);
  desc.rows = kRows;
  desc.matrices = kMatrices;
  desc.matrix_stride = kRows * desc.row_stride;
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  fp8rt_tensor* stack = create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, kCols, kRows,
                                            .block = FP8RT_BLOCK_1X32, .matrices = kMatrices));
  OK(fp8rt_quantize, scaler->handle, wrap_tensor(desc), NULL, stack, NULL, NULL);
  for (int i = 0; i < kMatrices; ++i) {
    Matrix part = *x;
    part.rows = kRows;
    part.origin += i * desc.matrix_stride * size_of(x->dtype);
    fp8rt_tensor* view = NULL;
    OK(fp8rt_tensor_view_matrices, stack, i, 1, &view);
    Quantized* out = new_output(scaler, kCols, kRows, FP8RT_BLOCK_1X32);
    OK(fp8rt_copy, own_tensor(view), out->tensor, NULL);
    expect_quantized(scaler, (Quantizing){&part, NULL, out});
  }
}

typedef struct {
  const Matrix* x;
  Output* y;
  bool is_norm;
} Pass;

static void call_pass(void* test, bool reference, const fp8rt_run* run) {
  const Pass* pass = test;
  const fp8rt_output* y = form_of(pass->y, reference);
  if (pass->is_norm) {
    OK(fp8rt_norm_forward, pass->x->tensor, NULL, NULL, y, NULL, run);
  } else {
    OK(fp8rt_activation_forward, pass->x->tensor, NULL, y, NULL, run);
  }
}

static void trust_the_reference(void* test) { (void)test; }

TEST(mx, norms_and_activations_write_it) {
  const int parts[] = {kQuantized, kQuantized | kTransposed, kValues | kTransposed};
  for (int i = 0; i < sized(12, 6); ++i) {
    const Matrix* x = new_input("x", FP8RT_BFLOAT16, 70, i < 6 ? 264 : random_size(9000), i >= 6);
    const OutputSpec spec = {parts[i / 2 % 3], FP8RT_BLOCK_1X32, .random_layouts = i >= 6};
    Pass pass = {x, new_result_output("y", x, spec, false), i % 2};
    check_outputs((OutputCheck){&pass, call_pass, trust_the_reference, {pass.y}});
    end_case();
  }
}

TEST(mx, quantizing_needs_a_dynamic_scaler_with_no_margin) {
  const Matrix* x = new_input("x", FP8RT_FLOAT32, 4, 64, false);
  fp8rt_scaler_desc desc = dynamic_desc(FP8RT_E4M3FN);
  desc.margin = 1;
  const Scaler* scaler = new_scaler(desc);
  fp8rt_tensor* out = new_output(scaler, 4, 64, FP8RT_BLOCK_1X32)->tensor;
  UNSUPPORTED("margin of 1|1x32", fp8rt_quantize, scaler->handle, x->tensor, out, NULL, NULL, NULL);
  UNSUPPORTED("1x32|dynamic", fp8rt_quantize, new_scaler(static_desc(FP8RT_E4M3FN, 1))->handle,
              x->tensor, out, NULL, NULL, NULL);
}
