// Data on which a matmul can be nearly right: long sums, extremes and values that are not finite.
#include <math.h>

#include "support/product.h"

TEST(matmul_numerics, long_sums_of_one_sign_stay_within_the_limit) {
  const int64_t k = sized(65536, 8192);
  check_product((Problem){130, 72, k, .data = kPositive});
  check_product((Problem){3, 72, k, .data = kPositive});
  check_product(with_scales((Problem){130, 72, k / 4, .data = kPositive}, kScaleKinds[2]));
}

// Past some length, a kernel stops trusting even a float32 accumulator.
TEST(matmul_numerics, a_very_long_sum_stays_within_the_limit) {
  for (int i = 0; i < 2; ++i) {
    const fp8rt_dtype format = i ? FP8RT_E4M3FNUZ : FP8RT_E4M3FN;
    check_product((Problem){4, 8, sized(1 << 21, 65600), .a_format = format, .b_format = format,
                            .data = kPositive});
  }
}

// Only the last terms are not zero, and every product of two codes is exact in float32.
static void check_every_code(fp8rt_dtype a_format, fp8rt_dtype b_format, int64_t k) {
  Product* product = new_product(
      (Problem){256, 256, k, .a_format = a_format, .b_format = b_format, .data = kIntegers});
  FOR_EACH_ELEMENT(product->a->codes, code, i) {
    set_bits(product->a->codes, code, i, i == k - 1 ? (uint32_t)code : 0);
    set_bits(product->b->codes, i, code, i == k - 1 ? (uint32_t)code : 0);
  }
  push(product->a->codes);
  push(product->b->codes);
  run_and_expect(product);
  end_case();
}

// A kernel that widens codes treats each byte of a word in its own way.
TEST(matmul_numerics, every_code_times_every_code) {
  for (int64_t k = 1; k <= 4; ++k) {
    for (int i = 0; i < COUNT(kFp8Formats); ++i)
      check_every_code(kFp8Formats[i], kFp8Formats[i], k);
  }
  check_every_code(FP8RT_E5M2, FP8RT_E4M3FN, 1);
  check_every_code(FP8RT_E4M3FNUZ, FP8RT_E5M2FNUZ, 1);
}

TEST(matmul_numerics, nan_stays_in_its_row_and_column) {
  for (int i = 0; i < 2 * COUNT(kScaleKinds); ++i) {
    const Problem problem = i % 2 ? (Problem){5, 200, 520} : (Problem){130, 200, 300};
    Product* product = new_product(with_scales(problem, kScaleKinds[i / 2]));
    set(product->a->codes, 3, problem.k - 1, NAN);
    set(product->b->codes, 0, problem.n - 1, NAN);
    push(product->a->codes);
    push(product->b->codes);
    run_with_plan_noted(product);
    pull(product->out);
    Differences differences = {"whether out is NaN"};
    FOR_EACH_ELEMENT(product->out, row, col) {
      const bool spoiled = row == 3 || col == problem.n - 1;
      const bool is_nan = isnan(get(product->out, row, col));
      if (is_nan != spoiled) add_difference(&differences, row, col, is_nan, spoiled);
    }
    report_differences(&differences, problem.m * problem.n);
    end_case();
  }
}

static void multiply_scales(Quantized* operand, float factor) {
  Matrix* scales = operand->scales;
  FOR_EACH_ELEMENT(scales, row, col) set(scales, row, col, get(scales, row, col) * factor);
  push(scales);
}

// A sum times either scale alone would overflow, or lose its bits to underflow.
TEST(matmul_numerics, extreme_scales_are_multiplied_first) {
  for (int i = 0; i < 4 * COUNT(kScaleKinds); ++i) {
    const Problem problem = i % 4 < 2 ? (Problem){200, 264, 300} : (Problem){5, 200, 520};
    Product* product = new_product(with_scales(problem, kScaleKinds[i / 4]));
    multiply_scales(product->a, i % 2 ? 0x1p126F : 0x1p-117F);
    multiply_scales(product->b, i % 2 ? 0x1p-117F : 0x1p126F);
    run_and_expect(product);
    end_case();
  }
}

TEST(matmul_numerics, float16_overflows_to_infinity) {
  Product* product = new_product(with_scales(
      (Problem){200, 264, 300, .out_type = FP8RT_FLOAT16, .data = kIntegers}, kScaleKinds[2]));
  multiply_scales(product->a, 512);
  run_with_plan_noted(product);
  expect_product(product);
  int infinite = 0;
  FOR_EACH_ELEMENT(product->out, row, col) infinite += isinf(get(product->out, row, col)) != 0;
  EXPECT(infinite > 0 && infinite < 200 * 264);
}

TEST(matmul_numerics, the_same_call_gives_the_same_bits) {
  const Problem problems[] = {{5, 520, sized(8192, 2048)}, {sized(700, 200), 520, 1100}};
  for (int i = 0; i < COUNT(problems); ++i) {
    Product* product = new_product(problems[i]);
    run_and_expect(product);
    const Grid first = values_of(product->out);
    for (int repeat = 0; repeat < sized(8, 2); ++repeat) {
      reset_output(product);
      run_with_plan_noted(product);
      pull(product->out);
      expect_values(product->out, first);
    }
    expect_unchanged(product->a->codes);
    expect_unchanged(product->b->codes);
    end_case();
  }
}
