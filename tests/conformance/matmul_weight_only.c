// 16-bit activations against FP8 weights.
#include <math.h>
#include <string.h>

#include "support/product.h"

static const fp8rt_dtype kActivations[] = {FP8RT_BFLOAT16, FP8RT_FLOAT16};
static const fp8rt_block kWeightBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_128X128,
                                            FP8RT_BLOCK_COLUMN, FP8RT_BLOCK_128X1};

static void fill_with(Matrix* matrix, float value) {
  FOR_EACH_ELEMENT(matrix, row, col) set(matrix, row, col, value);
  push(matrix);
}

// Column c of b has the code c at one place along K, and zeros at the others.
static void check_every_code(fp8rt_dtype activations, fp8rt_dtype format) {
  enum { kCodes = 256, kDepth = 19 };
  Product* product =
      new_product((Problem){1, kCodes, kDepth, .a_format = activations, .b_format = format});
  Matrix* codes = product->b->codes;
  fill_with(product->a->codes, 1);
  fill_with(product->b->scales, 1);
  FOR_EACH_ELEMENT(codes, k, col) set_bits(codes, k, col, k == col % kDepth ? (uint32_t)col : 0);
  push(codes);
  run_with_plan_noted(product);
  pull(product->out);
  const bool flushes =
      activations == FP8RT_FLOAT16 && strstr(context_info().architecture, "gfx90a");
  Differences differences = {"out"};
  for (uint32_t code = 0; code < kCodes; ++code) {
    const double exact = decode(format, code);
    const double got = get(product->out, 0, code);
    if (got == exact || (isnan(got) && isnan(exact))) continue;
    if (!flushes || got != 0 || fabs(exact) >= 0x1p-14) {
      add_difference(&differences, 0, code, got, exact);
    }
  }
  report_differences(&differences, kCodes);
  end_case();
}

TEST(matmul_weight_only, every_code_is_widened_exactly) {
  for (int i = 0; i < COUNT(kActivations) * COUNT(kFp8Formats); ++i) {
    check_every_code(kActivations[i % 2], kFp8Formats[i / 2]);
  }
}

TEST(matmul_weight_only, sums_may_pass_the_range_of_float16) {
  Product* product =
      new_product((Problem){3, 20, 4096, .a_format = FP8RT_FLOAT16, .out_type = FP8RT_FLOAT16});
  fill_with(product->a->codes, 64);
  fill_with(product->b->codes, 448);
  fill_with(product->b->scales, 0x1p-14F);
  run_with_plan_noted(product);
  pull(product->out);
  FOR_EACH_ELEMENT(product->out, row, col) EXPECT(get(product->out, row, col) == 7168);
}

TEST(matmul_weight_only, bfloat16_keeps_its_range) {
  for (int exponent = -80; exponent <= 80; exponent += 160) {
    Product* product = new_product((Problem){3, 40, 200, .a_format = FP8RT_BFLOAT16});
    Matrix* a = product->a->codes;
    FOR_EACH_ELEMENT(a, row, k) set(a, row, k, ldexpf(get(a, row, k), exponent));
    push(a);
    run_and_expect(product);
    end_case();
  }
}

TEST(matmul_weight_only, each_block_at_each_height) {
  static const int64_t kHeights[] = {1, 7, 29, 64, 100, 300};
  for (int i = 0; i < COUNT(kHeights) * COUNT(kWeightBlocks); ++i) {
    Problem problem = {kHeights[i / 4], sized(530, 140) + i, sized(1100, 260) + 7 * i};
    problem.a_format = kActivations[i / 4 % 2];
    problem.b_block = kWeightBlocks[i % 4];
    problem.out_type = kFloatTypes[i % 3];
    problem.data = i % 8 < 2 || i % 8 > 5 ? kNormal : kIntegers;
    check_product(problem);
  }
}

TEST(matmul_weight_only, any_size_layout_and_epilogue) {
  for (int i = 0; i < sized(60, 16); ++i) {
    Problem problem = {random_between(1, 16), random_between(1, 150), random_between(1, 300)};
    if (i % 8 == 7) problem.k = 0;
    if (i % 8 == 3) problem.n = 2;
    problem.a_format = FP8RT_BFLOAT16;
    problem.b_block = kWeightBlocks[i % 4];
    problem.out_type = kFloatTypes[i % 3];
    problem.bias_type = i % 2 == 0 ? kFloatTypes[i / 2 % 3] : 0;
    problem.data = kIntegers;
    problem.alpha = -2;
    problem.has_residual = i % 5 < 2;
    problem.accumulate = i % 5 == 2;
    problem.beta = i % 5 < 3 ? 0.5F : 0;
    problem.a_layout = random_input_layout();
    problem.weight_layout = random_input_layout();
    problem.scales_layout = random_input_layout();
    problem.bias_layout = random_input_layout();
    problem.residual_layout = random_input_layout();
    problem.out_layout = random_output_layout();
    check_product(problem);
  }
}

TEST(matmul_weight_only, the_activation_comes_last) {
  Product* product = new_product((Problem){5, 200, 520, .a_format = FP8RT_BFLOAT16,
                                           .bias_type = FP8RT_FLOAT32, .data = kIntegers});
  run_and_expect(product);
  const Grid expected = values_of(product->out);
  for (int64_t i = 0; i < expected.rows * expected.cols; ++i) {
    expected.at[i] = fmaxf(expected.at[i], 0);
  }
  product->problem.activates = true;
  product->problem.activation = FP8RT_ACTIVATION_RELU;
  run_with_plan_noted(product);
  pull(product->out);
  FOR_EACH_ELEMENT(product->out, row, col) {
    EXPECT(get(product->out, row, col) == expected.at[row * expected.cols + col]);
  }
}
