// Quantizing grouped rows, and their padded transpose.
#include "support/grouped.h"

static const fp8rt_block kRowBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW, FP8RT_BLOCK_1X128};

// `outputs` has a bit for `out` and one for `out_transposed`.
static void check_groups(Scaler* scaler, const Matrix* x, const Groups* groups, fp8rt_block block,
                         int outputs, Layout layout) {
  const fp8rt_dtype format = scaler->model.desc.format;
  Quantized* out = new_quantized("out", format, x->rows, x->cols, block, layout, layout);
  Quantized* padded = new_padded("out_transposed", format, x->cols, block, groups, layout);
  OK(fp8rt_quantize, scaler->handle, x->tensor, outputs & 1 ? out->tensor : NULL,
     outputs & 2 ? padded->tensor : NULL,
     &SIZED(fp8rt_quantize_options, .ends = groups->ends->tensor, .counts = counts_of(groups)),
     NULL);
  const Grid values = values_of(x);
  const Quantized* rows = model_groups(&scaler->model, values, groups, block, false);
  if (outputs & 1) expect_rows(out, groups, rows);
  if (outputs & 2) {
    expect_padded(padded, groups, model_groups(&scaler->model, values, groups, block, true));
  }
  expect_state(scaler);
}

TEST(grouped_quantize, each_group_gets_what_it_would_get_alone) {
  for (int i = 0; i < COUNT(kOffsets) * COUNT(kRowBlocks); ++i) {
    const Groups* groups = new_groups(kOffsets[i / COUNT(kRowBlocks)]);
    Matrix* x = new_matrix("x", FP8RT_BFLOAT16, groups->rows, 136, (Layout){kAligned});
    fill_groups(x, groups, 1);
    check_groups(new_scaler(dynamic_desc(native_formats().e4m3)), x, groups,
                 kRowBlocks[i % COUNT(kRowBlocks)], 3, (Layout){kAligned});
    end_case();
  }
}

TEST(grouped_quantize, any_routing_shape_and_layout) {
  for (int i = 0; i < sized(45, 6); ++i) {
    const Groups* groups =
        new_groups(random_offsets(random_size(sized(700, 300)), random_size(sized(70, 6))));
    Matrix* x =
        new_matrix("x", PICK(kFloatTypes), groups->rows, random_size(270), random_input_layout());
    fill_groups(x, groups, 1);
    check_groups(new_scaler(random_scaler_desc(FP8RT_SCALING_DYNAMIC, PICK(kFp8Formats))), x,
                 groups, kRowBlocks[i % COUNT(kRowBlocks)], (int)random_between(1, 3),
                 random_output_layout());
    end_case();
  }
}

TEST(grouped_quantize, so_many_groups_that_a_warp_clamps_several) {
  enum { kGroups = 1100 };
  int32_t* ends = allocate(kGroups, sizeof *ends);
  for (int g = 0; g < kGroups; ++g) ends[g] = g / 2 - (int32_t)random_between(0, 9);
  const Groups* groups = new_groups((Offsets){500, kGroups, ends});
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, groups->rows, 2, (Layout){kAligned});
  fill_groups(x, groups, 1);
  check_groups(new_scaler(dynamic_desc(native_formats().e4m3)), x, groups, FP8RT_BLOCK_1X128, 2,
               (Layout){kAligned});
}

TEST(grouped_quantize, a_delayed_scaler_records_only_the_used_rows) {
  const Groups* groups = new_groups(kOffsets[7]);
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, groups->rows, 40, (Layout){kAligned});
  Scaler* delayed = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  for (int step = 0; step < 4; ++step) {
    fill_groups(x, groups, (float)(1 + step));
    check_groups(delayed, x, groups, FP8RT_BLOCK_TENSOR, 3 - step, (Layout){kAligned});
    update(delayed);
  }
  check_groups(new_scaler(static_desc(FP8RT_E5M2, 0.3F)), x, groups, FP8RT_BLOCK_TENSOR, 3,
               (Layout){kAligned});
}
