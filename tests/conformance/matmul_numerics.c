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

// The scales' product is 0, or has few bits, or is infinite, where the results are normal numbers.
TEST(matmul_numerics, a_product_of_scales_may_leave_the_range) {
  const Problem problems[] = {{sized(300, 140), 264, 300}, {5, 200, 1100}};
  for (int i = 0; i < 6 * COUNT(kScaleKinds); ++i) {
    Problem problem = with_scales(problems[i % 2], kScaleKinds[i / 6]);
    problem.a_format = problem.b_format = FP8RT_E5M2;
    problem.data = kIntegers;
    Product* product = new_product(problem);
    const int exponents[][2] = {{-75, -76}, {-44, -106}, {70, 70}};
    const int* exponent = exponents[i / 2 % 3];
    Quantized* operands[] = {product->a, product->b};
    for (int side = 0; side < 2; ++side) {
      Matrix* codes = operands[side]->codes;
      const float factor = exponent[side] < 0 ? 0x1p14F : 0x1p-14F;
      FOR_EACH_ELEMENT(codes, row, col) set(codes, row, col, get(codes, row, col) * factor);
      push(codes);
      multiply_scales(operands[side], ldexpf(1, exponent[side]));
    }
    run_and_expect(product);
    end_case();
  }
}

// Only a late step along K, or a single row, has an extreme scale.
TEST(matmul_numerics, one_extreme_scale_changes_no_other_row) {
  for (int i = 1; i < COUNT(kScaleKinds); ++i) {
    Product* product = new_product(with_scales(
        (Problem){sized(300, 140), 264, 1100, .bias_type = FP8RT_FLOAT32}, kScaleKinds[i]));
    run_and_expect(product);
    const Grid before = values_of(product->out);
    Matrix* scales = product->a->scales;
    set(scales, 70, scales->cols / 2, 0x1p-90F);
    push(scales);
    reset_output(product);
    run_and_expect(product);
    FOR_EACH_ELEMENT(product->out, row, col) {
      if (row == 70) before.at[row * before.cols + col] = get(product->out, row, col);
    }
    expect_values(product->out, before);
    end_case();
  }
}

// The bound of docs/numerics.md that holds for any data.
static void check_worst_case(Product* product) {
  const Matrix* a = product->a->codes;
  const Matrix* b = product->b->codes;
  push(product->a->codes);
  push(product->b->codes);
  run_with_plan_noted(product);
  pull(product->out);
  const double scale = (double)get(product->a->scales, 0, 0) * get(product->b->scales, 0, 0);
  Differences differences = {"out"};
  FOR_EACH_ELEMENT(product->out, row, col) {
    double exact = 0;
    double magnitudes = 0;
    for (int64_t i = 0; i < a->cols; ++i) {
      exact += scale * get(a, row, i) * get(b, i, col);
      magnitudes += scale * fmaxf(get(a, row, i), 0x1p-6F) * fmaxf(get(b, i, col), 0x1p-6F);
    }
    const double got = get(product->out, row, col);
    if (!(fabs(got - exact) <= (on_gpu() ? 1.7e-2 : 1e-5) * magnitudes)) {
      add_difference(&differences, row, col, got, exact);
    }
  }
  report_differences(&differences, a->rows * b->cols);
  end_case();
}

// A tensor core cuts each product off some 13 bits below the largest one that it adds.
TEST(matmul_numerics, large_channels_keep_the_worst_case_bound) {
  Product* product = new_product((Problem){40, 72, sized(4096, 512), .data = kPositive});
  Matrix* a = product->a->codes;
  Matrix* b = product->b->codes;
  FOR_EACH_ELEMENT(a, row, i) set(a, row, i, get(a, row, i) / (i % 100 == 0 ? 1.0F : 30.0F));
  FOR_EACH_ELEMENT(b, i, col) set(b, i, col, get(b, i, col) / (i % 100 == 0 ? 1.0F : 30.0F));
  check_worst_case(product);

  // One large product, whose code of a may be subnormal, and then 127 of each smaller size.
  for (int subnormal = 0; subnormal < 2; ++subnormal) {
    product = new_product((Problem){126, 126, 128, .data = kPositive});
    a = product->a->codes;
    b = product->b->codes;
    const int first_code = subnormal ? 0x01 : 0x78;
    FOR_EACH_ELEMENT(a, row, i) set_bits(a, row, i, i > 0 ? row + 1 : first_code);
    FOR_EACH_ELEMENT(b, i, col) set_bits(b, i, col, i > 0 ? col + 1 : 0x78);
    check_worst_case(product);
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
