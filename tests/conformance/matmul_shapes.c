// Any sizes, strides and alignment.
#include "support/product.h"

static Problem with_random_layouts(Problem problem) {
  problem.a_layout = random_input_layout();
  problem.weight_layout = random_input_layout();
  problem.out_layout = random_output_layout();
  problem.scales_layout = random_input_layout();
  problem.bias_layout = random_input_layout();
  // Repeated elements repeat one rounding error, which a limit on a norm does not allow for.
  if (problem.a_layout.order >= kOneRow || problem.weight_layout.order >= kOneRow) {
    problem.data = kIntegers;
  }
  return problem;
}

static void check_random_problems(Pairing pairing) {
  for (int i = 0; i < sized(60, 10); ++i) {
    Problem problem = with_scales((Problem){.data = i % 3 ? kIntegers : kNormal}, pairing);
    problem.m = random_size(400);
    problem.n = random_size(400);
    problem.k = random_size(700);
    problem.bias_type = one_in(2) ? 0 : PICK(kFloatTypes);
    check_product(i % 4 ? with_random_layouts(problem) : problem);
  }
}

TEST(matmul_shapes, random_with_tensor_scales) { check_random_problems(kScaleKinds[0]); }
TEST(matmul_shapes, random_with_row_scales) { check_random_problems(kScaleKinds[1]); }
TEST(matmul_shapes, random_with_square_blocks) { check_random_problems(kScaleKinds[2]); }
TEST(matmul_shapes, random_with_line_blocks) { check_random_problems(kScaleKinds[3]); }

TEST(matmul_shapes, every_size_from_one_up) {
  for (int size = 1; size <= sized(40, 3); ++size) {
    check_product((Problem){size, size, size, .data = kIntegers, .a_layout = {kDense},
                            .weight_layout = {kDense}, .out_layout = {kDense}});
    check_product((Problem){size, 130, 1, .data = kIntegers});
    check_product((Problem){130, size, 127 + size, .data = kIntegers});
  }
}

TEST(matmul_shapes, few_rows_with_long_k) {
  const int64_t rows[] = {1, 7, 16, 33, 64, 127};
  for (int i = 0; i < COUNT(rows); ++i) {
    const Problem problem = {rows[i], i % 2 ? 523 : 512, sized(14336, 2560) - 9 * i,
                             .bias_type = FP8RT_FLOAT32, .data = i % 3 ? kIntegers : kNormal};
    check_product(with_scales(problem, kScaleKinds[i % 4]));
  }
  check_product((Problem){3, sized(28675, 4099), 260, .data = kIntegers});
}

// A persistent kernel takes several tiles on each multiprocessor. The reduced size gets there by
// allowing few multiprocessors.
static void check_many_tiles(Pairing pairing, fp8rt_dtype out_type) {
  for (int i = 0; i < 2; ++i) {
    fp8rt_context* tested = context;
    if (sized(false, true)) {
      context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 4));
    }
    const Problem problem = {sized(3001, 701),      sized(3080, 776) + i,        200 + 136 * i,
                             .out_type = out_type,  .bias_type = FP8RT_BFLOAT16, .data = kIntegers,
                             .out_layout = {kDense}};
    check_product(with_scales(problem, pairing));
    context = tested;
  }
}

TEST(matmul_shapes, many_tiles_with_tensor_scales) {
  check_many_tiles(kScaleKinds[0], FP8RT_FLOAT32);
}
TEST(matmul_shapes, many_tiles_with_row_scales) {
  check_many_tiles(kScaleKinds[1], FP8RT_BFLOAT16);
}
TEST(matmul_shapes, many_tiles_with_square_blocks) {
  check_many_tiles(kScaleKinds[2], FP8RT_BFLOAT16);
}
TEST(matmul_shapes, many_tiles_with_line_blocks) {
  check_many_tiles(kScaleKinds[3], FP8RT_FLOAT32);
}

TEST(matmul_shapes, any_limit_on_processors_gives_the_right_answer) {
  const int most = on_gpu() ? context_info().processors : 7;
  for (int limit = 1; limit <= 7; limit += 2) {
    context = new_context(
        SIZED(fp8rt_context_options, .cpu_threads = limit, .max_multiprocessors = limit));
    EXPECT(context_info().processors == (limit < most ? limit : most));
    run_and_expect(new_product((Problem){601, 530, 300, .data = kIntegers}));
    run_and_expect(new_product((Problem){5, 1030, 1100, .data = kIntegers}));
  }
}

TEST(matmul_shapes, row_scales_in_buffers_of_exact_size) {
  const Layout exact = {kDense, .exact = true};
  check_product((Problem){sized(8352, 288), sized(1536, 256), sized(4096, 512), FP8RT_BLOCK_ROW,
                          FP8RT_BLOCK_COLUMN, .out_type = FP8RT_BFLOAT16, .a_layout = exact,
                          .weight_layout = exact, .out_layout = exact, .scales_layout = exact});
}

TEST(matmul_shapes, no_rows_or_columns_give_an_empty_result) {
  check_product((Problem){0, 16, 16});
  check_product((Problem){16, 0, 16, .bias_type = FP8RT_FLOAT32});
}

TEST(matmul_shapes, an_empty_sum_gives_the_bias_or_zeros) {
  for (int i = 0; i < COUNT(kScaleKinds); ++i) {
    check_product(with_scales((Problem){16, 16, 0, .data = kIntegers}, kScaleKinds[i]));
  }
  check_product((Problem){16, 16, 0, .bias_type = FP8RT_FLOAT16, .data = kIntegers});
  check_product(
      (Problem){130, 19, 0, .bias_type = FP8RT_FLOAT32, .accumulate = true, .data = kIntegers});
}

TEST(matmul_shapes, anything_may_start_one_element_into_its_buffer) {
  for (int i = 0; i < 5; ++i) {
    Problem problem = {200,
                       264,
                       304,
                       FP8RT_BLOCK_ROW,
                       FP8RT_BLOCK_COLUMN,
                       .out_type = FP8RT_BFLOAT16,
                       .bias_type = FP8RT_BFLOAT16};
    Layout* layouts[] = {&problem.a_layout, &problem.weight_layout, &problem.scales_layout,
                         &problem.out_layout, &problem.bias_layout};
    *layouts[i] = (Layout){kDense, .offset = 1};
    check_product(problem);
  }
}

// The pitch is 4096, so three columns that are not the output's share its last 16 bytes.
TEST(matmul_shapes, a_column_slice_leaves_its_neighbours_alone) {
  check_product((Problem){130, 4093, 128, .out_type = FP8RT_BFLOAT16});
  check_product((Problem){130, 4093, 128});
  check_product((Problem){5, 4093, 128});
}

TEST(matmul_shapes, block_scales_may_be_row_or_column_major) {
  Product* product = new_product(
      with_scales((Problem){1193, 200, 520, .scales_layout = {kDense}}, kScaleKinds[2]));
  run_and_expect(product);
  const Grid from_row_major = values_of(product->out);

  Quantized* a = new_quantized("a", FP8RT_E4M3FN, 1193, 520, FP8RT_BLOCK_1X128, (Layout){kAligned},
                               (Layout){kDense, .by_columns = true, .exact = true});
  OK(fp8rt_copy, product->a->tensor, a->tensor, NULL);
  pull_quantized(a);
  product->a = a;
  reset_output(product);
  run_and_expect(product);
  expect_values(product->out, from_row_major);
}

TEST(matmul_shapes, every_order_of_each_matrix) {
  for (int order = kAligned; order <= kOneElement; ++order) {
    for (int by_columns = 0; by_columns < 2; ++by_columns) {
      const Layout layout = {(Order)order, by_columns};
      check_product((Problem){150, 140, 170, .data = kIntegers, .a_layout = layout});
      check_product((Problem){150, 140, 170, .data = kIntegers, .weight_layout = layout});
      if (order >= kOneRow) continue;
      check_product((Problem){150, 140, 170, .data = kIntegers, .out_layout = layout});
      check_product((Problem){150, 140, 170, FP8RT_BLOCK_ROW, FP8RT_BLOCK_COLUMN,
                              .bias_type = FP8RT_FLOAT32, .accumulate = true, .data = kIntegers,
                              .out_layout = layout});
    }
  }
}
