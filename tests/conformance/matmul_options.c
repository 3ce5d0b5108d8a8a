// Scales, formats, output types, bias and accumulation. A GPU compiles a kernel for each
// combination, so these tests vary one thing at a time and keep to two shapes.
#include "support/product.h"

static const Problem kWide = {200, 264, 300};
static const Problem kSkinny = {5, 200, 520};

static void check_exact_and_normal(Problem problem) {
  check_product(problem);
  problem.data = kIntegers;
  check_product(problem);
}

static void check_every_pairing(Problem problem) {
  static const fp8rt_block kAlongRows[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW, FP8RT_BLOCK_1X128,
                                           FP8RT_BLOCK_128X128};
  for (int i = 0; i < COUNT(kAlongRows); ++i) {
    for (int j = 0; j < COUNT(kAlongRows); ++j) {
      check_exact_and_normal(
          with_scales(problem, (Pairing){kAlongRows[i], transposed_block(kAlongRows[j])}));
    }
  }
}

TEST(matmul_options, every_pairing_of_scales) { check_every_pairing(kWide); }

TEST(matmul_options, every_pairing_of_scales_with_few_rows) { check_every_pairing(kSkinny); }

static void check_family(fp8rt_dtype e4m3, fp8rt_dtype e5m2) {
  for (int i = 0; i < 4; ++i) {
    Problem problem = with_scales(kWide, kScaleKinds[i]);
    problem.a_format = i / 2 ? e5m2 : e4m3;
    problem.b_format = i % 2 ? e5m2 : e4m3;
    check_exact_and_normal(problem);
  }
  // A kernel for few rows may swap the operands, and has to swap their formats too.
  Problem problem = kSkinny;
  problem.a_format = e5m2;
  problem.b_format = e4m3;
  check_exact_and_normal(problem);
}

TEST(matmul_options, every_pairing_of_ocp_formats) { check_family(FP8RT_E4M3FN, FP8RT_E5M2); }

TEST(matmul_options, every_pairing_of_fnuz_formats) {
  check_family(FP8RT_E4M3FNUZ, FP8RT_E5M2FNUZ);
}

static void check_epilogues(Problem problem, fp8rt_dtype out_type) {
  problem.out_type = out_type;
  for (int i = 0; i < 2 * (1 + COUNT(kFloatTypes)); ++i) {
    problem.accumulate = i % 2;
    problem.bias_type = i < 2 ? 0 : kFloatTypes[i / 2 - 1];
    problem.bias_layout = random_input_layout();
    problem.out_layout = (Layout){i % 3 ? kAligned : kOddPitch};
    check_exact_and_normal(problem);
  }
}

TEST(matmul_options, float32_output_with_bias_and_accumulation) {
  check_epilogues(kWide, FP8RT_FLOAT32);
  check_epilogues(with_scales(kSkinny, kScaleKinds[1]), FP8RT_FLOAT32);
}

TEST(matmul_options, bfloat16_output_with_bias_and_accumulation) {
  check_epilogues(with_scales(kWide, kScaleKinds[1]), FP8RT_BFLOAT16);
  check_epilogues(kSkinny, FP8RT_BFLOAT16);
}

TEST(matmul_options, float16_output_with_bias_and_accumulation) {
  check_epilogues(with_scales(kWide, kScaleKinds[2]), FP8RT_FLOAT16);
  check_epilogues(with_scales(kSkinny, kScaleKinds[2]), FP8RT_FLOAT16);
}

TEST(matmul_options, fnuz_operands_with_bias_and_accumulation) {
  Problem problem = kWide;
  problem.a_format = problem.b_format = FP8RT_E4M3FNUZ;
  check_epilogues(problem, FP8RT_BFLOAT16);
}

TEST(matmul_options, fast_accumulation) {
  for (int i = 0; i < COUNT(kScaleKinds); ++i) {
    check_exact_and_normal(
        with_scales((Problem){200, 264, 300, .fast_accum = true}, kScaleKinds[i]));
  }
  check_exact_and_normal((Problem){5, 200, 520, .fast_accum = true});
  const Problem long_sums = {sized(200, 40), sized(264, 72), 4096, .fast_accum = true};
  Problem of_one_sign = long_sums;
  of_one_sign.data = kPositive;
  check_product(long_sums);
  check_product(of_one_sign);
}

TEST(matmul_options, scales_that_change_along_k_ignore_fast_accumulation) {
  check_product(with_scales(
      (Problem){sized(200, 40), sized(264, 72), 4096, .fast_accum = true, .data = kPositive},
      kScaleKinds[2]));
}
