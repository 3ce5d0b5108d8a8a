// One matmul with its data, and its comparison with float64 on the same codes.
#pragma once

#include "matrix.h"

typedef enum {
  kNormal,
  kPositive,
  // Small integers under power-of-two scales. Every sum is exact in every accumulator, so the
  // result has to be the exact one, rounded once.
  kIntegers,
} Data;

// Zero fields give aligned e4m3fn operands with tensor scales, float32 output and no bias.
typedef struct {
  int64_t m, n, k;
  fp8rt_block a_block, b_block;
  fp8rt_dtype a_format, b_format, out_type, bias_type;
  bool accumulate, fast_accum;
  Data data;
  Layout a_layout;
  Layout weight_layout;  // Of b's transpose, [N, K].
  Layout out_layout, scales_layout, bias_layout;
  bool mirrored_scales;  // `scales_layout` is that of the transpose of b's scales.
  const char* config;
  bool has_residual;  // Apart from the output.
  Layout residual_layout;
  float alpha, beta;  // 0 leaves them out.
  bool activates;     // `expect_product` cannot check it.
  fp8rt_activation activation;
} Problem;

typedef struct {
  Problem problem;
  Quantized* a;
  Quantized* b;
  Matrix* bias;
  Matrix* out;
  Grid before;  // The residual, or what an accumulating call adds to.
  Matrix* residual;
} Product;

// One pairing of blocks for each way in which a kernel can apply scales.
typedef struct {
  fp8rt_block a, b;
} Pairing;

extern const Pairing kScaleKinds[4];

Problem with_scales(Problem problem, Pairing pairing);

Product* new_product(Problem problem);
void fill_operand(Quantized* operand, Data data);

// Poisons the output again, or puts back what it is to be added to.
void reset_output(Product* product);

fp8rt_matmul_options options_of(const Product* product);
void run_product(const Product* product, const fp8rt_run* run);
void run_with_plan_noted(const Product* product);

// Pulls the output and holds it to the contract. A large one is compared on a sample that has its
// edges and a part of every tile, and is searched in full for poison.
void expect_product(const Product* product);

void run_and_expect(const Product* product);

// All of the above, as one case.
void check_product(Problem problem);
