// Matmuls over ragged rows, over ragged K and in batches, against a loop of dense products.
#include <math.h>
#include <string.h>

#include "support/grouped.h"

static const fp8rt_block kActivationBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW,
                                                FP8RT_BLOCK_1X128};

// Zero fields give aligned operands, float32 output and no bias. `weight_block` is of [N, K].
typedef struct {
  int64_t m, n, k;  // The ragged one is left out.
  fp8rt_block a_block, weight_block;
  fp8rt_dtype out_type;
  Data data;
  bool has_bias, accumulate, fast_accum, keep_unused_rows, random_layouts;
  bool every_config;
  fp8rt_dtype a_type;  // Over ragged rows, 16 bits in place of FP8.
} Spec;

static Layout layout_for(const Spec* spec) {
  return spec->random_layouts ? random_output_layout() : (Layout){kAligned};
}

static Spec random_spec(int index) {
  return (Spec){random_size(200),
                random_size(300),
                random_size(400) - one_in(20),
                kScaleKinds[index % COUNT(kScaleKinds)].a,
                transposed_block(kScaleKinds[index % COUNT(kScaleKinds)].b),
                PICK(kFloatTypes),
                one_in(2) ? kIntegers : kNormal,
                one_in(2),
                one_in(3),
                one_in(3),
                false,
                true};
}

static void fill_addend(Matrix* matrix) {
  FOR_EACH_ELEMENT(matrix, row, col) set(matrix, row, col, (float)random_between(-9, 9));
  push(matrix);
}

static Matrix* new_bias(const Spec* spec, int64_t count) {
  if (!spec->has_bias) return NULL;
  Matrix* bias = new_matrix("bias", PICK(kFloatTypes), count, spec->n, layout_for(spec));
  fill_addend(bias);
  return bias;
}

static QuantizedStack* new_factors(const Spec* spec, const char* name, int64_t count, int64_t rows,
                                   fp8rt_block block) {
  QuantizedStack* stack = new_quantized_stack(name, native_formats().e4m3, count, rows, spec->k,
                                              block, layout_for(spec));
  for (int64_t g = 0; g < count; ++g) fill_operand(&stack->matrices[g], spec->data);
  return stack;
}

static fp8rt_matmul_options options_for(const Spec* spec, const Matrix* bias,
                                        const Groups* groups) {
  return SIZED(fp8rt_matmul_options, spec->accumulate, spec->fast_accum,
               .bias = bias ? bias->tensor : NULL, .ends = groups ? groups->ends->tensor : NULL,
               .counts = groups ? counts_of(groups) : NULL,
               .keep_unused_rows = spec->keep_unused_rows);
}

// The line of the default search space that follows `options->config`, or NULL after the last.
static const char* next_config(const fp8rt_tensor* a, const fp8rt_tensor* weight, fp8rt_tensor* out,
                               const fp8rt_matmul_options* options) {
  char* rest = NULL;
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_matmul, a, transposed_view(weight), out, options, planned);
  uint64_t size = 0;
  OK(fp8rt_plan_configs, planned->plan, FP8RT_SPACE_DEFAULT, NULL, 0, &size);
  char* text = allocate((int64_t)size, 1);
  OK(fp8rt_plan_configs, planned->plan, FP8RT_SPACE_DEFAULT, text, size, &size);
  const char* line = strtok_r(text, "\n", &rest);
  EXPECT((line != NULL) == on_gpu());
  if (!options->config) return line;
  while (strcmp(line, options->config) != 0) line = strtok_r(NULL, "\n", &rest);
  return strtok_r(NULL, "\n", &rest);
}

// Runs in the workspace that a plan asks for.
static void multiply(const fp8rt_tensor* a, const fp8rt_tensor* weight, fp8rt_tensor* out,
                     const fp8rt_matmul_options* options) {
  const fp8rt_tensor* b = transposed_view(weight);
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_matmul, a, b, out, options, planned);
  note("plan: %s", explain(planned));
  fp8rt_run run = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&run, planned);
  OK(fp8rt_matmul, a, b, out, options, &run);
  pull(workspace);
}

static Product addends_of(const Spec* spec, const Matrix* bias, int64_t group, Grid before) {
  return (Product){{.fast_accum = spec->fast_accum, .data = spec->data},
                   .bias = bias ? rows_of(bias, bias->rows > 1 ? group : 0, 1) : NULL,
                   .before = spec->accumulate ? before : (Grid){0}};
}

// ---- Ragged rows

typedef struct {
  Spec spec;
  Groups* groups;
  Quantized* a;
  QuantizedStack* weight;
  Matrix *bias, *out;
  Grid before;
  fp8rt_matmul_options options;
} RaggedRows;

// Unused rows of `a` and their scales get NaN.
static void fill_ragged_rows(RaggedRows* rows) {
  Quantized* a = rows->a;
  fill_operand(a, rows->spec.data);
  for (int64_t row = 0; row < a->codes->rows; ++row) {
    if (is_used(rows->groups, row)) continue;
    for (int64_t col = 0; col < a->codes->cols; ++col) {
      set_bits(a->codes, row, col, a->scales ? nan_code(a->codes->dtype) : 0x7FFF);
      if (a->block != FP8RT_BLOCK_TENSOR) set(a->scales, row, block_of_col(a->block, col), NAN);
    }
  }
  push(a->codes);
  if (a->scales) push(a->scales);
  fill_addend(rows->out);
  rows->before = values_of(rows->out);
}

static RaggedRows new_ragged_rows(Spec spec, Offsets offsets) {
  RaggedRows rows = {spec, new_groups(offsets)};
  Layout scales = layout_for(&spec);
  scales.by_columns = !scales.by_columns;
  rows.a = new_quantized("a", spec.a_type ? spec.a_type : native_formats().e4m3, offsets.rows,
                         spec.k, spec.a_block, layout_for(&spec), scales);
  rows.weight = new_factors(&spec, "weight", offsets.count, spec.n, spec.weight_block);
  rows.bias = new_bias(&spec, spec.random_layouts && one_in(4) ? 1 : offsets.count);
  rows.out = new_matrix("out", spec.out_type ? spec.out_type : FP8RT_FLOAT32, offsets.rows, spec.n,
                        layout_for(&spec));
  rows.options = options_for(&spec, rows.bias, rows.groups);
  fill_ragged_rows(&rows);
  return rows;
}

static void expect_ragged_rows(const RaggedRows* rows) {
  const Groups* groups = rows->groups;
  pull(rows->out);
  for (int64_t g = 0; g < groups->count; ++g) {
    const int64_t start = groups->starts[g];
    const int64_t size = groups->sizes[g];
    if (size == 0) continue;
    expect_layer_product(
        group_of_rows(rows->a, groups, g), &rows->weight->matrices[g],
        rows_of(rows->out, start, size),
        addends_of(&rows->spec, rows->bias, g, rows_of_grid(rows->before, start, size)));
  }
  const bool keeps = rows->spec.accumulate || rows->spec.keep_unused_rows;
  expect_unused_rows(rows->out, groups, keeps ? rows->before : (Grid){0});
}

static void check_ragged_rows(const RaggedRows* rows) {
  multiply(rows->a->tensor, rows->weight->tensor, rows->out->tensor, &rows->options);
  expect_ragged_rows(rows);
  end_case();
}

TEST(grouped_matmul, ragged_rows_of_any_size) {
  for (int i = 0; i < COUNT(kOffsets) * sized(COUNT(kScaleKinds), 1); ++i) {
    const Pairing kind = kScaleKinds[(i + i / COUNT(kOffsets) + 2) % COUNT(kScaleKinds)];
    const RaggedRows rows =
        new_ragged_rows((Spec){0, 200, 272, kind.a, transposed_block(kind.b),
                               i % 2 ? FP8RT_FLOAT32 : FP8RT_BFLOAT16, kIntegers},
                        kOffsets[i % COUNT(kOffsets)]);
    check_ragged_rows(&rows);
  }
}

TEST(grouped_matmul, ragged_rows_with_any_options_and_layouts) {
  for (int i = 0; i < sized(32, 6); ++i) {
    Spec spec = random_spec(i);
    spec.keep_unused_rows = one_in(3);
    const int64_t count = random_size(sized(i % 4 ? 9 : 70, 5));
    RaggedRows rows = new_ragged_rows(spec, random_offsets(random_size(sized(900, 200)), count));
    rows.options.expected_rows = one_in(2) ? 0 : random_size(1 << 20);
    check_ragged_rows(&rows);
  }
}

TEST(grouped_matmul, ragged_rows_of_16_bit_activations) {
  for (int i = 0; i < sized(12, 4); ++i) {
    Spec spec = random_spec(i);
    spec.a_type = i % 4 < 2 ? FP8RT_FLOAT16 : FP8RT_BFLOAT16;
    spec.a_block = FP8RT_BLOCK_TENSOR;
    if (i == 1) spec.k = 0;
    RaggedRows rows = new_ragged_rows(spec, random_offsets(random_size(sized(900, 200)), 4));
    rows.options.expected_rows = i % 3;
    check_ragged_rows(&rows);
  }
}

TEST(grouped_matmul, ragged_rows_fill_every_multiprocessor) {
  for (int i = 0; i < sized(2, 0); ++i) {
    const RaggedRows rows = new_ragged_rows(
        (Spec){0, 1032, 272, i ? FP8RT_BLOCK_1X128 : FP8RT_BLOCK_ROW,
               i ? FP8RT_BLOCK_128X128 : FP8RT_BLOCK_ROW, FP8RT_BFLOAT16, kIntegers},
        random_offsets(on_gpu() ? 5000 : 900, 5));
    check_ragged_rows(&rows);
  }
}

TEST(grouped_matmul, more_groups_than_a_block_has_threads) {
  enum { kRows = 700, kCount = 600 };
  int32_t ends[kCount];
  for (int g = 0; g < kCount; ++g) ends[g] = g % 7 == 0 ? g + (int32_t)random_between(-9, 40) : 0;
  const RaggedRows rows =
      new_ragged_rows((Spec){0, 8, 16, FP8RT_BLOCK_ROW, FP8RT_BLOCK_ROW, .data = kIntegers},
                      (Offsets){kRows, kCount, ends});
  check_ragged_rows(&rows);
}

TEST(grouped_matmul, a_nan_scale_stays_in_its_expert) {
  RaggedRows rows =
      new_ragged_rows((Spec){0, 72, 144, FP8RT_BLOCK_1X128, FP8RT_BLOCK_128X128}, kOffsets[0]);
  set(rows.weight->matrices[0].scales, 0, 1, NAN);
  push(rows.weight->scales->whole);
  check_ragged_rows(&rows);
}

// The scales' product has few bits in float32, and the results are normal numbers.
TEST(grouped_matmul, a_product_of_scales_may_leave_the_range) {
  for (int i = 1; i < COUNT(kScaleKinds); ++i) {
    const RaggedRows rows = new_ragged_rows(
        (Spec){0, 72, 272, kScaleKinds[i].a, transposed_block(kScaleKinds[i].b), .data = kIntegers},
        kOffsets[0]);
    Matrix* const codes[] = {rows.a->codes, rows.weight->codes->whole};
    Matrix* const scales[] = {rows.a->scales, rows.weight->scales->whole};
    for (int side = 0; side < 2; ++side) {
      FOR_EACH_ELEMENT(codes[side], row, col) set(codes[side], row, col, 128);
      FOR_EACH_ELEMENT(scales[side], row, col) {
        set(scales[side], row, col, ldexpf(1, (int)random_between(-74, -72)));
      }
      push(codes[side]);
      push(scales[side]);
    }
    check_ragged_rows(&rows);
  }
}

TEST(grouped_matmul, a_graph_replays_with_new_offsets) {
  RaggedRows rows = new_ragged_rows((Spec){0, 72, 144, FP8RT_BLOCK_ROW, FP8RT_BLOCK_ROW},
                                    (Offsets)ENDS(24, 8, 16, 24));
  const fp8rt_tensor* b = transposed_view(rows.weight->tensor);
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_matmul, rows.a->tensor, b, rows.out->tensor, &rows.options, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  OK(fp8rt_matmul, rows.a->tensor, b, rows.out->tensor, &rows.options, side);
  OK(fp8rt_graph_end, graph);
  const Offsets later[] = {ENDS(24, 0, 23, 24), ENDS(24, 3, 3, 9)};
  for (int i = 0; i < COUNT(later); ++i) {
    set_offsets(rows.groups, later[i]);
    fill_ragged_rows(&rows);
    OK(fp8rt_graph_launch, graph, side->stream);
    OK(fp8rt_synchronize, context, side->stream);
    expect_ragged_rows(&rows);
  }
}

// ---- Ragged K

// All that no group owns is NaN.
static Quantized* new_padded_factor(const Spec* spec, const char* name, int64_t features,
                                    fp8rt_block block, const Groups* groups) {
  const fp8rt_dtype format = native_formats().e4m3;
  Quantized* padded = new_padded(name, format, features, block, groups, layout_for(spec));
  FOR_EACH_ELEMENT(padded->codes, row, col) set_bits(padded->codes, row, col, nan_code(format));
  push(padded->codes);
  for (int64_t g = 0; g < groups->count; ++g) {
    if (groups->sizes[g] == 0) continue;
    Matrix* slots = group_of_padded(padded, groups, g, true)->codes;
    FOR_EACH_ELEMENT(slots, row, col) set_bits(slots, row, col, 0);
    fill_operand(group_of_padded(padded, groups, g, false), spec->data);
  }
  return padded;
}

static void check_ragged_k(Spec spec, Offsets offsets) {
  const Groups* groups = new_groups(offsets);
  const Quantized* a = new_padded_factor(&spec, "a", spec.m, spec.a_block, groups);
  const Quantized* b = new_padded_factor(&spec, "b", spec.n, spec.weight_block, groups);
  Stack* out = new_stack("out", spec.out_type ? spec.out_type : FP8RT_FLOAT32, groups->count,
                         spec.m, spec.n, layout_for(&spec));
  if (spec.accumulate) fill_addend(out->whole);
  Grid* before = allocate(groups->count, sizeof *before);
  for (int64_t g = 0; spec.accumulate && g < groups->count; ++g) {
    before[g] = values_of(&out->matrices[g]);
  }
  fp8rt_matmul_options options = options_for(&spec, NULL, groups);
  options.ragged_k = true;
  // It may be left 0 unless an end needs clamping.
  bool needs_total = spec.accumulate;
  for (int64_t g = 0; g < offsets.count; ++g) needs_total |= offsets.ends[g] > offsets.rows;
  options.total_rows = needs_total ? groups->rows : 0;
  do {
    if (options.config) fill_addend(out->whole);
    multiply(a->tensor, b->tensor, out->tensor, &options);
    pull(out->whole);
    for (int64_t g = 0; g < groups->count; ++g) {
      if (groups->sizes[g] == 0) {
        expect_zero_or_as_before(&out->matrices[g], before[g]);
      } else {
        expect_layer_product(group_of_padded(a, groups, g, false),
                             group_of_padded(b, groups, g, false), &out->matrices[g],
                             addends_of(&spec, NULL, g, before[g]));
      }
    }
    if (spec.every_config)
      options.config = next_config(a->tensor, b->tensor, out->tensor, &options);
  } while (options.config);
  end_case();
}

TEST(grouped_matmul, ragged_k_of_any_size) {
  for (int i = 0; i < COUNT(kOffsets) * sized(COUNT(kActivationBlocks), 1); ++i) {
    const fp8rt_block block = kActivationBlocks[(i + 2) % COUNT(kActivationBlocks)];
    check_ragged_k((Spec){200, 136, 0, block, block, i % 4 == 2 ? FP8RT_BFLOAT16 : FP8RT_FLOAT32,
                          kIntegers, .accumulate = i / COUNT(kOffsets) == 1},
                   kOffsets[i % COUNT(kOffsets)]);
  }
}

TEST(grouped_matmul, ragged_k_with_any_options_and_layouts) {
  for (int i = 0; i < sized(24, 5); ++i) {
    Spec spec = random_spec(i);
    spec.a_block = PICK(kActivationBlocks);
    spec.weight_block = one_in(3) ? PICK(kActivationBlocks) : spec.a_block;
    const int64_t count = random_size(sized(i % 4 ? 9 : 40, 4));
    check_ragged_k(spec, random_offsets(random_size(sized(900, 300)), count));
  }
}

// ---- Configurations

// More groups than a warp has lanes, which end anywhere in a tile, and some of whose ends fall.
static Offsets many_groups(int64_t rows) {
  enum { kCount = 40 };
  int32_t* ends = allocate(kCount, sizeof *ends);
  for (int g = 0; g < kCount; ++g) ends[g] = (int32_t)(g % 7 == 3 ? g * rows / kCount : g - 30);
  return (Offsets){rows, kCount, ends, NULL};
}

// With few multiprocessors each takes several tiles.
static void limit_multiprocessors(void) {
  context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 4));
}

TEST(grouped_matmul, ragged_rows_in_every_configuration) {
  for (int i = 0; i < sized(4, 1); ++i) {
    limit_multiprocessors();
    const Pairing kind = kScaleKinds[i < 2 ? 2 : 1];
    RaggedRows rows = new_ragged_rows(
        (Spec){0, sized(264, 136), sized(528, 144), kind.a, transposed_block(kind.b),
               FP8RT_BFLOAT16, kIntegers, .has_bias = i == 1, .fast_accum = i == 3},
        i == 1 ? kOffsets[7] : many_groups(sized(1400, 300)));
    const fp8rt_tensor* a = rows.a->tensor;
    const fp8rt_tensor* weight = rows.weight->tensor;
    multiply(a, weight, rows.out->tensor, &rows.options);
    expect_ragged_rows(&rows);
    // The result is exact, so each other must equal the first in full.
    Matrix* out =
        new_matrix("out", FP8RT_BFLOAT16, rows.out->rows, rows.out->cols, (Layout){kAligned});
    while ((rows.options.config = next_config(a, weight, out->tensor, &rows.options))) {
      fill_addend(out);
      multiply(a, weight, out->tensor, &rows.options);
      pull(out);
      expect_same(out, rows.out);
    }
    end_case();
  }
}

TEST(grouped_matmul, ragged_k_in_every_configuration) {
  for (int i = 0; i < sized(2, 1); ++i) {
    limit_multiprocessors();
    const fp8rt_block block = i ? FP8RT_BLOCK_ROW : FP8RT_BLOCK_1X128;
    check_ragged_k((Spec){sized(328, 72), sized(392, 72), 0, block, block, FP8RT_BFLOAT16,
                          kIntegers, .every_config = true},
                   kOffsets[6 + i]);
  }
}

// ---- Batches

TEST(grouped_matmul, strided_batches_with_either_operand_shared) {
  for (int i = 0; i < sized(24, 6); ++i) {
    Spec spec = random_spec(i);
    spec.random_layouts = i >= 4;
    if (i % 5 == 4) spec.a_block = FP8RT_BLOCK_128X128;
    const int64_t count = random_between(2, 4);
    QuantizedStack* a = new_factors(&spec, "a", i % 3 == 1 ? 1 : count, spec.m, spec.a_block);
    QuantizedStack* b = new_factors(&spec, "b", i % 3 == 2 ? 1 : count, spec.n, spec.weight_block);
    const Matrix* bias = new_bias(&spec, one_in(2) ? 1 : count);
    Stack* out = new_stack("out", spec.out_type, count, spec.m, spec.n, layout_for(&spec));
    fill_addend(out->whole);
    Grid before[4];
    for (int64_t g = 0; g < count; ++g) before[g] = values_of(&out->matrices[g]);
    const fp8rt_matmul_options options = options_for(&spec, bias, NULL);
    multiply(a->tensor, b->tensor, out->tensor, &options);
    pull(out->whole);
    for (int64_t g = 0; g < count; ++g) {
      expect_layer_product(&a->matrices[g % a->codes->count], &b->matrices[g % b->codes->count],
                           &out->matrices[g], addends_of(&spec, bias, g, before[g]));
    }
    end_case();
  }
}

TEST(grouped_matmul, an_fp8_output_is_the_float32_one_quantized) {
  const Spec spec = {20, 136, 48, FP8RT_BLOCK_ROW, FP8RT_BLOCK_ROW, .data = kIntegers};
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  RaggedRows rows = new_ragged_rows(spec, kOffsets[2]);
  Quantized* out = new_output(scaler, rows.out->rows, spec.n, FP8RT_BLOCK_TENSOR);
  multiply(rows.a->tensor, rows.weight->tensor, rows.out->tensor, &rows.options);
  rows.options.out_scaler = scaler->handle;
  multiply(rows.a->tensor, rows.weight->tensor, out->tensor, &rows.options);
  pull(rows.out);
  expect_quantized(scaler, (Quantizing){rows.out, out});

  const QuantizedStack* a = new_factors(&spec, "a", 3, spec.m, spec.a_block);
  Stack* exact = new_stack("exact", FP8RT_FLOAT32, 3, spec.m, spec.n, (Layout){kAligned});
  QuantizedStack* outs = new_quantized_stack("out", FP8RT_E4M3FN, 3, spec.m, spec.n,
                                             FP8RT_BLOCK_128X128, (Layout){kAligned});
  multiply(a->tensor, rows.weight->tensor, exact->tensor, NULL);
  multiply(a->tensor, rows.weight->tensor, outs->tensor,
           &SIZED(fp8rt_matmul_options, .out_scaler = scaler->handle));
  pull(exact->whole);
  expect_stack(outs, model_stack(&scaler->model, exact, FP8RT_BLOCK_128X128, false));
}

// ---- Refusals

TEST(grouped_matmul, bad_calls_are_refused_and_change_nothing) {
  const RaggedRows rows =
      new_ragged_rows((Spec){0, 6, 7, FP8RT_BLOCK_ROW}, (Offsets)ENDS(9, 2, 4, 9));
  const fp8rt_tensor* a = rows.a->tensor;
  const fp8rt_tensor* b = transposed_view(rows.weight->tensor);
  const fp8rt_tensor* ends = rows.groups->ends->tensor;
  const fp8rt_tensor* two_ends = new_groups((Offsets)ENDS(9, 2, 9))->ends->tensor;
  const fp8rt_dtype format = rows.a->codes->dtype;
  fp8rt_tensor* out = rows.out->tensor;
#define MATMUL(status, words, a, b, out, ...) \
  REFUSED(status, words, fp8rt_matmul, a, b, out, &SIZED(fp8rt_matmul_options, __VA_ARGS__), NULL)
  MATMUL(FP8RT_INVALID, "out is 9x6|3x9x6", a, b, out, .ends = NULL);
  MATMUL(FP8RT_INVALID, "counts is set|ends is NULL", a, b, out, .counts = ends);
  MATMUL(FP8RT_INVALID, "ends is float32|int32", a, b, out, .ends = rows_view(out, 0, 1));
  MATMUL(FP8RT_INVALID, "ends is 3x1|row", a, b, out, .ends = transposed_view(ends));
  MATMUL(FP8RT_INVALID, "b is 3x7x6|each of 2", a, b, out, .ends = two_ends);
  MATMUL(FP8RT_INVALID, "counts is 1x2|1x3", a, b, out, .ends = ends, .counts = two_ends);
  MATMUL(FP8RT_INVALID, "expected_rows is -1", a, b, out, .ends = ends, .expected_rows = -1);
  MATMUL(FP8RT_INVALID, "bias is 9x6|3x6", a, b, out, .bias = out, .ends = ends);
  MATMUL(FP8RT_INVALID, "total_rows|ragged_k", a, b, out, .ends = ends, .total_rows = 9);
  MATMUL(FP8RT_INVALID, "a is 9x7|9x384", a, b, out, .ends = ends, .total_rows = 9, .ragged_k = 1);
  MATMUL(FP8RT_UNSUPPORTED, "a has 128x128|grouped rows",
         create_tensor(SIZED(fp8rt_tensor_desc, format, 9, 7, .block = FP8RT_BLOCK_128X128)), b,
         out, .ends = ends);
  MATMUL(FP8RT_UNSUPPORTED, "out has column|grouped rows", a, b,
         create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, 9, 6, .block = FP8RT_BLOCK_COLUMN)),
         .out_scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN))->handle, .ends = ends);

  const fp8rt_tensor* padded =
      new_padded("padded", format, 6, FP8RT_BLOCK_ROW, rows.groups, (Layout){kAligned})->tensor;
  const fp8rt_tensor* plain =
      create_tensor(SIZED(fp8rt_tensor_desc, format, 9, 384, .block = FP8RT_BLOCK_ROW));
  MATMUL(FP8RT_INVALID, "b has scales_groups", plain, transposed_view(padded), out, .ends = NULL);
  MATMUL(FP8RT_INVALID, "a has a scales_groups of 1|3 groups", plain, transposed_view(padded), out,
         .ends = ends, .total_rows = 9, .ragged_k = 1);
  expect_unchanged(rows.out);
}
