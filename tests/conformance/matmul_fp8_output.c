// An FP8 output is what quantizing the float32 result of the same call would give.
#include "support/product.h"
#include "support/scaler.h"

static Quantized* check_fp8_output(const Product* product, Scaler* scaler, fp8rt_block block,
                                   Layout layout) {
  Quantized* out = new_quantized("FP8 out", scaler->model.desc.format, product->out->rows,
                                 product->out->cols, block, layout, random_output_layout());
  fp8rt_matmul_options options = options_of(product);
  options.out_scaler = scaler->handle;
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor, &options, planned);
  note("plan with FP8 out: %s", explain(planned));
  // Garbage shows a read of scratch that was not written. initcheck cannot: it misses TMA's stores.
  fp8rt_run run = SIZED(fp8rt_run);
  add_workspace(&run, planned);
  OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor, &options, &run);
  expect_quantized(scaler, (Quantizing){product->out, out});
  expect_state(scaler);
  return out;
}

static Product* finished_product(Problem problem) {
  Product* product = new_product(problem);
  run_and_expect(product);
  return product;
}

static void check_shapes_and_layouts(fp8rt_scaling scaling, fp8rt_block block, Pairing pairing) {
  const Problem problems[] = {{200, 264, 300, .bias_type = FP8RT_BFLOAT16},
                              {5, 200, 2100},
                              {sized(1100, 131), 1031, 130},
                              {20, 130, 0, .bias_type = FP8RT_FLOAT32}};
  const Layout layouts[] = {{kAligned}, {kOddPitch, .offset = 1}, {kDense, .by_columns = true}};
  for (int i = 0; i < COUNT(problems); ++i) {
    const Product* product = finished_product(with_scales(problems[i], pairing));
    fp8rt_scaler_desc desc = random_scaler_desc(scaling, i == 1 ? FP8RT_E5M2 : FP8RT_E4M3FN);
    desc.scale *= 16;
    Scaler* scaler = new_scaler(desc);
    for (int j = 0; j < COUNT(layouts); ++j) {
      check_fp8_output(product, scaler, block, layouts[j]);
      update(scaler);
    }
    end_case();
  }
}

TEST(matmul_fp8_output, through_a_static_scaler) {
  check_shapes_and_layouts(FP8RT_SCALING_STATIC, FP8RT_BLOCK_TENSOR, kScaleKinds[0]);
}

TEST(matmul_fp8_output, through_a_delayed_scaler) {
  check_shapes_and_layouts(FP8RT_SCALING_DELAYED, FP8RT_BLOCK_TENSOR, kScaleKinds[0]);
}

TEST(matmul_fp8_output, with_a_tensor_scale) {
  check_shapes_and_layouts(FP8RT_SCALING_DYNAMIC, FP8RT_BLOCK_TENSOR, kScaleKinds[0]);
}

TEST(matmul_fp8_output, with_row_scales) {
  check_shapes_and_layouts(FP8RT_SCALING_DYNAMIC, FP8RT_BLOCK_ROW, kScaleKinds[1]);
}

TEST(matmul_fp8_output, with_blocks_of_1x128) {
  check_shapes_and_layouts(FP8RT_SCALING_DYNAMIC, FP8RT_BLOCK_1X128, kScaleKinds[2]);
}

TEST(matmul_fp8_output, in_any_block_and_format) {
  const Product* product = finished_product((Problem){200, 264, 300});
  for (int i = 0; i < COUNT(kBlocks); ++i) {
    check_fp8_output(product, new_scaler(dynamic_desc(kFp8Formats[i % 4])), kBlocks[i],
                     (Layout){kAligned});
  }
  check_fp8_output(product, new_scaler(static_desc(FP8RT_E4M3FNUZ, 0.2F)), FP8RT_BLOCK_TENSOR,
                   (Layout){kAligned});
}

TEST(matmul_fp8_output, with_several_tiles_for_each_multiprocessor) {
  for (int i = 0; i < 4; ++i) {
    context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 2));
    const Product* product = finished_product((Problem){390, 1001, 700, .fast_accum = i % 2});
    const Layout layout = {i < 2 ? kAligned : kOddPitch};
    check_fp8_output(product, new_scaler(static_desc(FP8RT_E4M3FN, 1)), FP8RT_BLOCK_TENSOR, layout);
    check_fp8_output(product, new_scaler(dynamic_desc(FP8RT_E5M2)), FP8RT_BLOCK_1X128, layout);
    Scaler* delayed = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
    for (int step = 0; step < 2; ++step) {
      check_fp8_output(product, delayed, FP8RT_BLOCK_TENSOR, layout);
      update(delayed);
    }
    end_case();
  }
}

TEST(matmul_fp8_output, a_frozen_scaler_records_nothing) {
  const Product* product = finished_product((Problem){200, 264, 300});
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  for (int seeded = 0; seeded < 2; ++seeded) {
    for (int frozen = 1; frozen >= 0; --frozen) {
      freeze(scaler, frozen);
      check_fp8_output(product, scaler, FP8RT_BLOCK_TENSOR, (Layout){kAligned});
    }
    update(scaler);
  }
}

TEST(matmul_fp8_output, after_alpha_a_residual_and_an_activation) {
  for (int i = 0; i < 3; ++i) {
    Product* product = finished_product((Problem){i == 0 ? 5 : 200, 264, i == 0 ? 2100 : 300,
                                                  .bias_type = FP8RT_BFLOAT16,
                                                  .has_residual = i == 2, .alpha = 0.1F});
    product->problem.activates = true;
    product->problem.activation = FP8RT_ACTIVATION_GELU;
    if (product->residual) {
      FOR_EACH_ELEMENT(product->residual, row, col) {
        set(product->residual, row, col, (float)(row - col));
      }
      push(product->residual);
    }
    run_product(product, NULL);
    pull(product->out);
    Scaler* delayed = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
    check_fp8_output(product, delayed, FP8RT_BLOCK_TENSOR, (Layout){kAligned});
    update(delayed);
    if (product->residual) {
      Matrix* narrow = new_matrix("residual", FP8RT_FLOAT16, 200, 264, (Layout){kOddPitch});
      FOR_EACH_ELEMENT(narrow, row, col) set(narrow, row, col, (float)(row - col));
      push(product->residual = narrow);
    }
    check_fp8_output(product, delayed, FP8RT_BLOCK_TENSOR, (Layout){kAligned});
    check_fp8_output(product, new_scaler(dynamic_desc(FP8RT_E5M2)), FP8RT_BLOCK_1X128,
                     (Layout){kAligned});
    end_case();
  }
}

TEST(matmul_fp8_output, halving_a_static_scale_doubles_the_codes) {
  const Product* product = finished_product((Problem){200, 264, 4, .data = kIntegers});
  const Quantized* whole = check_fp8_output(product, new_scaler(static_desc(FP8RT_E4M3FN, 1)),
                                            FP8RT_BLOCK_TENSOR, (Layout){kAligned});
  const Quantized* half = check_fp8_output(product, new_scaler(static_desc(FP8RT_E4M3FN, 0.5F)),
                                           FP8RT_BLOCK_TENSOR, (Layout){kAligned});
  const Grid doubled = values_of(whole->codes);
  for (int64_t i = 0; i < doubled.rows * doubled.cols; ++i) doubled.at[i] *= 2;
  expect_values(half->codes, doubled);
}

TEST(matmul_fp8_output, an_empty_result_still_gets_its_scale) {
  const Product* product = finished_product((Problem){0, 16, 16});
  check_fp8_output(product, new_scaler(static_desc(FP8RT_E4M3FN, 0.5F)), FP8RT_BLOCK_TENSOR,
                   (Layout){kAligned});
}
