// Every configuration that the tuner may choose gives right answers on ragged shapes.
#include <stdlib.h>
#include <string.h>

#include "support/product.h"

typedef struct {
  int count;
  char** lines;
} Configs;

static Configs configs_of(const Product* product) {
  const char* all = getenv("FP8RT_TEST_ALL_CONFIGS");
  const fp8rt_space space =
      all && strcmp(all, "1") == 0 ? FP8RT_SPACE_EXHAUSTIVE : FP8RT_SPACE_DEFAULT;
  const fp8rt_run* planned = new_plan();
  run_product(product, planned);
  uint64_t size = 0;
  OK(fp8rt_plan_configs, planned->plan, space, NULL, 0, &size);
  char* text = allocate((int64_t)size, 1);
  OK(fp8rt_plan_configs, planned->plan, space, text, size, &size);

  Configs configs = {0, (char**)allocate((int64_t)size, sizeof(char*))};
  char* rest = NULL;
  for (char* line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
    configs.lines[configs.count++] = line;
  }
  return configs;
}

// One plan for them all, which compiles them in parallel.
static void prepare_all(Product* product, Configs configs) {
  const fp8rt_run* planned = new_plan();
  for (int i = 0; i < configs.count; ++i) {
    product->problem.config = configs.lines[i];
    run_product(product, planned);
  }
  OK(fp8rt_plan_prepare, planned->plan);
}

// The result is exact, so once the default one is found right, each other must equal it in full.
static void compare_configs(Product* product, Configs configs) {
  const Problem* problem = &product->problem;
  prepare_all(product, configs);
  product->problem.config = NULL;
  run_and_expect(product);
  const Matrix* expected = product->out;
  product->out = new_matrix("out", expected->dtype, problem->m, problem->n, problem->out_layout);
  for (int i = 0; i < configs.count; ++i) {
    clear_notes();
    note("M %d, N %d, K %d, out's row stride %d, pinned: %s", (int)problem->m, (int)problem->n,
         (int)problem->k, (int)product->out->row_stride, configs.lines[i]);
    product->problem.config = configs.lines[i];
    reset_output(product);
    run_with_plan_noted(product);
    pull(product->out);
    expect_same(product->out, expected);
  }
}

static void check_configs(Problem problem) {
  problem.bias_type = FP8RT_FLOAT32;
  problem.data = kIntegers;
  Product* product = new_product(problem);
  const Configs configs = configs_of(product);
  EXPECT((configs.count > 0) == on_gpu());

  if (configs.count > 0) compare_configs(product, configs);
  end_case();
}

static void check_wide(Pairing pairing, bool fast_accum) {
  // With few multiprocessors each takes several tiles of a small problem.
  context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 8));
  check_configs(with_scales((Problem){sized(1093, 325), sized(1061, 293), sized(1100, 460),
                                      .out_type = FP8RT_BFLOAT16, .fast_accum = fast_accum},
                            pairing));
}

static void check_skinny(Pairing pairing, bool fast_accum) {
  check_configs(with_scales((Problem){27, sized(1061, 293), 2100, .out_type = FP8RT_BFLOAT16,
                                      .fast_accum = fast_accum, .out_layout = {kOddPitch}},
                            pairing));
}

// The wide problem's limit on multiprocessors rules out the split schedule, and the skinny one
// leaves most of a wide tile empty.
static void check_middling(Pairing pairing, bool fast_accum) {
  check_configs(with_scales((Problem){sized(203, 139), sized(296, 168), sized(2100, 1100),
                                      .out_type = FP8RT_FLOAT16, .fast_accum = fast_accum},
                            pairing));
}

TEST(configs, tensor_scales) { check_wide(kScaleKinds[0], false); }
TEST(configs, tensor_scales_fast) { check_wide(kScaleKinds[0], true); }
TEST(configs, row_scales) { check_wide(kScaleKinds[1], false); }
TEST(configs, row_scales_fast) { check_wide(kScaleKinds[1], true); }
TEST(configs, square_blocks) { check_wide(kScaleKinds[2], false); }
TEST(configs, line_blocks) { check_wide(kScaleKinds[3], false); }

TEST(configs, few_rows_tensor_scales) { check_skinny(kScaleKinds[0], false); }
TEST(configs, few_rows_tensor_scales_fast) { check_skinny(kScaleKinds[0], true); }
TEST(configs, few_rows_row_scales) { check_skinny(kScaleKinds[1], false); }
TEST(configs, few_rows_row_scales_fast) { check_skinny(kScaleKinds[1], true); }
TEST(configs, few_rows_square_blocks) { check_skinny(kScaleKinds[2], false); }
TEST(configs, few_rows_line_blocks) { check_skinny(kScaleKinds[3], false); }

TEST(configs, few_tiles_tensor_scales) { check_middling(kScaleKinds[0], false); }
TEST(configs, few_tiles_row_scales_fast) { check_middling(kScaleKinds[1], true); }
TEST(configs, few_tiles_square_blocks) { check_middling(kScaleKinds[2], false); }
TEST(configs, few_tiles_line_blocks) { check_middling(kScaleKinds[3], false); }

TEST(configs, mx_scales) { check_middling((Pairing){FP8RT_BLOCK_1X32, FP8RT_BLOCK_32X1}, false); }

TEST(configs, weight_only) {
  fp8rt_context* const whole = context;
  const int64_t heights[] = {27, 60, 9, 300};
  for (int i = 0; i < sized(COUNT(heights), 1); ++i) {
    context = i < 2 ? whole : new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 4));
    check_configs((Problem){heights[i], sized(1061, 93), sized(2100, 600),
                            .b_block = i % 2 ? FP8RT_BLOCK_COLUMN : FP8RT_BLOCK_128X1,
                            .a_format = FP8RT_BFLOAT16, .out_type = FP8RT_BFLOAT16});
  }
}

TEST(configs, a_residual_and_alpha) {
  fp8rt_context* const whole = context;
  for (int i = 0; i < 4; ++i) {
    context = i < 2 ? new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 8)) : whole;
    const Problem problem = {i == 3 ? 27 : sized(i < 2 ? 709 : 203, 139),
                             sized(i < 2 ? 680 : 296, 168),
                             sized(1100, 460),
                             .out_type = i == 1 ? FP8RT_FLOAT32 : FP8RT_BFLOAT16,
                             .fast_accum = i == 0,
                             .has_residual = true,
                             .alpha = -2,
                             .beta = 0.5F};
    check_configs(with_scales(problem, kScaleKinds[(i + 1) % 3]));
  }
}

// A tile may leave during the next one's steps, of which there may be too few.
TEST(configs, many_short_tiles_fast) {
  const int64_t depths[] = {100, 300, 700};
  for (int i = 0; i < COUNT(depths); ++i) {
    context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 4));
    check_configs((Problem){sized(581, 325), sized(549, 293), depths[i], .out_type = FP8RT_BFLOAT16,
                            .fast_accum = true, .out_layout = {i == 1 ? kOddPitch : kAligned}});
  }
}

// TMA brings scales that are contiguous down the rows and aligned, and a warp copies any others.
TEST(configs, block_scales_that_tma_reads) {
  for (int kind = 2; kind < 4; ++kind) {
    const Layout by_columns = {kAligned, .by_columns = true};
    const Problem problem = {28,
                             sized(1060, 292),
                             sized(4200, 2200),
                             .out_type = FP8RT_BFLOAT16,
                             .scales_layout = by_columns,
                             .mirrored_scales = true};
    check_configs(with_scales(problem, kScaleKinds[kind]));
  }
}

static bool runs_hoppers_matmul(void) {
  return strcmp(context_info().architecture, "sm_90") == 0 && !getenv("FP8RT_MMA");
}

// Whichever of them the heuristic favours, all ways to combine these must work.
TEST(configs, swap_split_k_and_multicast) {
  char* lines[] = {"tile=128x144x128 swap=1",
                   "tile=128x136x128 swap=1 cluster=2x1 split=3",
                   "tile=128x104x128 swap=1 cluster=2x1",
                   "tile=128x152x128 swap=1 cluster=2x1",
                   "tile=128x88x128 swap=1 cluster=2x2",
                   "tile=128x144x128 swap=1 cluster=1x2 split=4",
                   "tile=128x144x128 swap=1 cluster=2x2 split=2",
                   "tile=64x48x128 swap=1 split=8",
                   "tile=256x96x128 swap=1 cluster=2x1 split=2",
                   "tile=128x192x128 split=6",
                   "tile=192x96x128 split=5",
                   "tile=128x256x128 cluster=2x1 split=2"};
  const Layout layouts[] = {{kAligned}, {kOddPitch}, {kAligned, .by_columns = true}, {kAligned}};
  for (int i = 0; i < COUNT(kScaleKinds); ++i) {
    Product* product = new_product(
        with_scales((Problem){sized(331, 150), sized(1061, 296) + (i == 3 ? 3 : 0), 1100,
                              .out_type = FP8RT_BFLOAT16, .bias_type = i % 2 ? FP8RT_FLOAT32 : 0,
                              .fast_accum = i == 1, .data = kIntegers, .out_layout = layouts[i]},
                    kScaleKinds[i]));
    if (runs_hoppers_matmul()) {
      // The last is too wide where each column has a block scale of its own.
      compare_configs(product, (Configs){COUNT(lines) - (i >= 2), lines});
    } else {
      run_and_expect(product);
    }
    end_case();
  }
}

static void check_extreme_scales(Configs configs) {
  Product* product =
      new_product(with_scales((Problem){sized(900, 300), sized(1040, 280), 300,
                                        .out_type = FP8RT_BFLOAT16, .data = kIntegers},
                              kScaleKinds[1]));
  Matrix* of_rows = product->a->scales;
  Matrix* of_columns = product->b->scales;
  set(of_rows, 130, 0, 0x1p-90F);
  set(of_rows, of_rows->rows - 1, 0, 0x1p-70F);
  set(of_columns, 0, 260, 0x1p80F);
  push(of_rows);
  push(of_columns);
  if (runs_hoppers_matmul()) {
    compare_configs(product, configs);
  } else {
    run_and_expect(product);
  }
}

// Such a tile's epilogue takes more rounds than those of the tiles before and after it.
TEST(configs, extreme_scales_in_some_of_a_blocks_tiles) {
  char* lines[] = {"tile=128x128x128 schedule=pingpong", "tile=128x256x128 cluster=2x1",
                   "tile=128x136x128 swap=1"};
  context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 4));
  check_extreme_scales((Configs){COUNT(lines), lines});
}

// Some warps then have no results to store, and with three parts of a swapped tile a whole block.
TEST(configs, extreme_scales_with_split_k) {
  char* lines[] = {"tile=128x128x128 split=2", "tile=128x136x128 swap=1 split=3",
                   "tile=64x64x128 schedule=split swap=1 split=3"};
  check_extreme_scales((Configs){COUNT(lines), lines});
}

// Blocks claim tiles from a counter, which launches that overlap must not share.
TEST(configs, overlapping_launches_each_compute_every_tile) {
  enum { kStreams = 4 };
  context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 6));
  Product* products[kStreams];
  const fp8rt_run* runs[kStreams];
  fp8rt_graph* graphs[kStreams];
  for (int i = 0; i < kStreams; ++i) {
    products[i] = new_product(
        (Problem){sized(1500, 300) + 130 * i, sized(1100, 520), 200, .data = kIntegers});
    runs[i] = new_stream();
    run_product(products[i], runs[i]);
    graphs[i] = begin_graph(runs[0]);
    run_product(products[i], runs[0]);
    OK(fp8rt_graph_end, graphs[i]);
  }
  for (int round = 0; round < sized(4, 2); ++round) {
    for (int i = 0; i < kStreams; ++i) OK(fp8rt_synchronize, context, runs[i]->stream);
    for (int i = 0; i < kStreams; ++i) reset_output(products[i]);
    for (int i = 0; i < kStreams; ++i) {
      if ((i + round) % 3 == 0) {
        run_product(products[i], runs[i]);
      } else {
        OK(fp8rt_graph_launch, graphs[i], runs[i]->stream);
      }
    }
    for (int i = 0; i < kStreams; ++i) {
      OK(fp8rt_synchronize, context, runs[i]->stream);
      expect_product(products[i]);
    }
  }
}

// No GPU has matrix instructions for both families, so this and the others try both kinds.
TEST(configs, fnuz_formats) {
  check_configs((Problem){sized(203, 75), 296, sized(2100, 600), .a_format = FP8RT_E5M2FNUZ,
                          .b_format = FP8RT_E4M3FNUZ, .out_type = FP8RT_BFLOAT16});
}

TEST(configs, an_unknown_line_is_refused) {
  const Product* product = new_product((Problem){20, 20, 20});
  const fp8rt_matmul_options options = SIZED(fp8rt_matmul_options, .config = "no_such_kernel");
  INVALID("config|no_such_kernel", fp8rt_matmul, product->a->tensor, product->b->tensor,
          product->out->tensor, &options, NULL);
  expect_unchanged(product->out);
}
