// Stacks of matrices, and integer tensors: describing, moving and quantizing them.
#include <string.h>

#include "support/grouped.h"

static fp8rt_tensor* matrices_view(const fp8rt_tensor* stack, int64_t first, int64_t count) {
  fp8rt_tensor* view = NULL;
  OK(fp8rt_tensor_view_matrices, stack, first, count, &view);
  return own_tensor(view);
}

TEST(stacks, are_laid_out_one_matrix_after_another) {
  fp8rt_tensor_desc desc =
      SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, 200, 130, .block = FP8RT_BLOCK_128X128, .matrices = 3);
  const fp8rt_tensor* stack = create_tensor(desc);
  uint64_t bytes = 0;
  uint64_t scales_bytes = 0;
  OK(fp8rt_tensor_lay_out, &desc, &bytes, &scales_bytes);
  EXPECT(desc.matrices == 3 && desc.row_stride == 144 && desc.matrix_stride == 200 * 144);
  EXPECT(desc.scales_matrix_stride == 4 && bytes == 3 * 200 * 144 && scales_bytes == 3 * 16);

  const fp8rt_tensor_desc last = describe(transposed_view(matrices_view(stack, 2, 1)));
  EXPECT(last.matrices == 0 && last.rows == 130 && last.cols == 200);
  EXPECT(last.address == describe(stack).address + 2 * 200 * 144);
  EXPECT(last.scales_address == describe(stack).scales_address + 2 * 16);
  const fp8rt_tensor_desc dense = describe(wrap_tensor(
      SIZED(fp8rt_tensor_desc, FP8RT_FLOAT32, 5, 7, FP8RT_LAYOUT_COLUMN_MAJOR, .matrices = 2)));
  EXPECT(dense.matrix_stride == 35 && dense.col_stride == 5);
}

TEST(stacks, are_transferred_and_copied_in_any_layout) {
  enum { kCount = 3, kRows = 5, kCols = 19 };
  for (int i = 0; i < sized(20, 5); ++i) {
    Stack* from = new_stack("from", FP8RT_FLOAT32, kCount, kRows, kCols, random_output_layout());
    Stack* to = new_stack("to", FP8RT_FLOAT32, kCount, kRows, kCols, random_output_layout());
    const Grid values = new_grid(kCount * kRows, kCols);
    const Grid back = new_grid(kCount * kRows, kCols);
    const size_t bytes = sizeof(float) * kCount * kRows * kCols;
    for (int j = 0; j < kCount * kRows * kCols; ++j) values.at[j] = (float)j;
    OK(fp8rt_tensor_upload, from->tensor, values.at, bytes, NULL);
    OK(fp8rt_copy, from->tensor, to->tensor, NULL);
    OK(fp8rt_tensor_download, to->tensor, back.at, bytes, NULL);
    EXPECT(memcmp((const void*)values.at, (const void*)back.at, bytes) == 0);
    pull(to->whole);
    for (int g = 0; g < kCount; ++g) {
      expect_values(&to->matrices[g], rows_of_grid(values, g * kRows, kRows));
    }
    end_case();
  }
}

TEST(stacks, integers_are_transferred_through_a_pitch) {
  const int64_t ids[2][3] = {{1, -2, INT64_MAX}, {INT64_MIN, 5, 0x100000006}};
  int64_t transposed[3][2];
  fp8rt_tensor* tensor = create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_INT64, 2, 3));
  OK(fp8rt_tensor_upload, tensor, ids, sizeof ids, NULL);
  OK(fp8rt_tensor_download, transposed_view(tensor), transposed, sizeof transposed, NULL);
  for (int i = 0; i < 6; ++i) EXPECT(transposed[i % 3][i / 3] == ids[i / 3][i % 3]);
}

TEST(stacks, each_matrix_has_its_own_amaxes_and_is_dequantized_by_its_own_scales) {
  const fp8rt_block block = FP8RT_BLOCK_128X128;
  QuantizedStack* q = new_quantized_stack("q", FP8RT_E4M3FN, 3, 130, 20, block, (Layout){kDense});
  Stack* x = new_stack("x", FP8RT_FLOAT32, 3, 130, 20, (Layout){kOddPitch, .offset = 1});
  Stack* amaxes = new_stack("amaxes", FP8RT_FLOAT32, 3, 2, 1, (Layout){kDense});
  for (int g = 0; g < 3; ++g) fill_operand(&q->matrices[g], kIntegers);
  OK(fp8rt_dequantize, q->tensor, x->tensor, NULL);
  OK(fp8rt_amax, x->tensor, block, amaxes->tensor, NULL);
  pull(x->whole);
  pull(amaxes->whole);
  for (int g = 0; g < 3; ++g) {
    const Quantized* matrix = &q->matrices[g];
    const Grid values = values_of(matrix->codes);
    const Grid expected = new_grid(2, 1);
    FOR_EACH_ELEMENT(&values, row, col) values.at[row * 20 + col] *= scale_at(matrix, row, col);
    oracle_amax(values, block, expected);
    expect_values(&x->matrices[g], values);
    expect_values(&amaxes->matrices[g], expected);
  }
}

// `outputs` has a bit for `out` and one for `out_transposed`.
static void check_stack(Scaler* scaler, const Stack* x, fp8rt_block block, int outputs,
                        bool is_aligned) {
  QuantizedStack* outs[2] = {NULL, NULL};
  for (int i = 0; i < 2; ++i) {
    if (!(outputs >> i & 1)) continue;
    outs[i] = new_quantized_stack(i ? "out_transposed" : "out", scaler->model.desc.format, x->count,
                                  i ? x->matrices->cols : x->matrices->rows,
                                  i ? x->matrices->rows : x->matrices->cols, block,
                                  is_aligned ? (Layout){kAligned} : random_output_layout());
  }
  OK(fp8rt_quantize, scaler->handle, x->tensor, outs[0] ? outs[0]->tensor : NULL,
     outs[1] ? outs[1]->tensor : NULL, NULL, NULL);
  for (int i = 0; i < 2; ++i) {
    const Quantized* expected = model_stack(&scaler->model, x, block, i);
    if (outs[i]) expect_stack(outs[i], expected);
  }
  expect_state(scaler);
}

TEST(stack_quantize, each_matrix_gets_the_blocks_that_it_would_get_alone) {
  for (int i = 0; i < COUNT(kBlocks); ++i) {
    Stack* x = new_stack("x", FP8RT_BFLOAT16, 3, 200, 136, (Layout){kAligned});
    fill_stack(x, 1);
    check_stack(new_scaler(dynamic_desc(native_formats().e4m3)), x, kBlocks[i], 3, true);
    end_case();
  }
}

TEST(stack_quantize, so_many_tiles_that_a_block_takes_several) {
  Stack* x = new_stack("x", FP8RT_BFLOAT16, sized(1400, 50), 2, 520, (Layout){kAligned});
  fill_stack(x, 1);
  check_stack(new_scaler(dynamic_desc(native_formats().e4m3)), x, FP8RT_BLOCK_128X128, 1, true);
}

TEST(stack_quantize, any_shape_and_layout) {
  for (int i = 0; i < sized(36, 6); ++i) {
    Stack* x =
        new_stack("x", PICK(kFloatTypes), random_between(2, 5), random_size(200) - one_in(20),
                  random_size(200) - one_in(20), random_input_layout());
    fill_stack(x, 1);
    check_stack(new_scaler(random_scaler_desc(FP8RT_SCALING_DYNAMIC, PICK(kFp8Formats))), x,
                kBlocks[i % COUNT(kBlocks)], (int)random_between(1, 3), false);
    end_case();
  }
}

TEST(stack_quantize, a_delayed_or_static_scale_serves_every_matrix) {
  Stack* x = new_stack("x", FP8RT_BFLOAT16, 3, 40, 136, (Layout){kAligned});
  Scaler* delayed = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  for (int step = 0; step < 4; ++step) {
    fill_stack(x, (float)(1 + step));
    check_stack(delayed, x, FP8RT_BLOCK_TENSOR, 3 - step, true);
    update(delayed);
  }
  check_stack(new_scaler(static_desc(FP8RT_E5M2, 0.3F)), x, FP8RT_BLOCK_TENSOR, 3, true);
}

TEST(stacks, bad_descriptions_views_and_uses_are_refused) {
#define WRAP(words, ...) \
  INVALID(words, fp8rt_tensor_wrap, context, &SIZED(fp8rt_tensor_desc, __VA_ARGS__), &tensor)
  fp8rt_tensor* tensor = NULL;
  WRAP("matrices is -1", FP8RT_FLOAT32, 2, 3, FP8RT_LAYOUT_ROW_MAJOR, .matrices = -1);
  WRAP("matrix_stride is 0", FP8RT_FLOAT32, 2, 3, .row_stride = 3, .col_stride = 1, .matrices = 2);
  WRAP("scales_matrix_stride is 0", FP8RT_E5M2, 2, 3, FP8RT_LAYOUT_ROW_MAJOR, .matrices = 2);
  WRAP("too large", FP8RT_FLOAT32, 1 << 20, 1 << 20, FP8RT_LAYOUT_ROW_MAJOR, .matrices = 1 << 20);
  WRAP("too large", FP8RT_FLOAT32, 2, 3, FP8RT_LAYOUT_ROW_MAJOR, .matrices = 3,
       .matrix_stride = INT64_MIN);
  WRAP("scales_groups|row or column", FP8RT_E5M2, 2, 3, FP8RT_LAYOUT_ROW_MAJOR, .scales_groups = 2);

  const Stack* x = new_stack("x", FP8RT_FLOAT32, 3, 4, 8, (Layout){kDense});
  INVALID("first is 2|3 matrices", fp8rt_tensor_view_matrices, x->tensor, 2, 2, &tensor);
  INVALID("out is 2x4x8|3x4x8", fp8rt_copy, x->tensor, matrices_view(x->tensor, 0, 2), NULL);
  INVALID("out overlaps x", fp8rt_copy, matrices_view(x->tensor, 0, 2),
          matrices_view(x->tensor, 1, 2), NULL);
  INVALID("x is 3x4x8|not a stack", fp8rt_activation_forward, x->tensor, NULL,
          &SIZED(fp8rt_output, .values = x->tensor), NULL, NULL);
  fp8rt_tensor_desc desc = describe(create_tensor(
      SIZED(fp8rt_tensor_desc, FP8RT_E5M2, 4, 8, .block = FP8RT_BLOCK_TENSOR, .matrices = 3)));
  fp8rt_scaler* scaler = new_scaler(dynamic_desc(FP8RT_E5M2))->handle;
  desc.scales_layout = FP8RT_LAYOUT_BROADCAST;
  desc.scales_matrix_stride = 0;
  fp8rt_tensor* one_scale = wrap_tensor(desc);
  INVALID("out's scales|overlap", fp8rt_quantize, scaler, x->tensor, one_scale, NULL, NULL, NULL);
  INVALID("shares a scale", fp8rt_quantize, scaler, matrices_view(x->tensor, 1, 1),
          matrices_view(one_scale, 1, 1), NULL, NULL, NULL);
  desc.scales_matrix_stride = 1;
  desc.matrix_stride = 2 * desc.row_stride;
  INVALID("out is 3x4x8|overlap", fp8rt_quantize, scaler, x->tensor, wrap_tensor(desc), NULL, NULL,
          NULL);
}
