// The experts layer, against the contract's dataflow in plain C.
#include <inttypes.h>
#include <math.h>

#include "support/grouped.h"

// Zero fields give gated SiLU in bfloat16 with real stacks, int32 ids and aligned rows.
typedef struct {
  int64_t tokens, top_k, experts, hidden, inner;
  fp8rt_recipe recipe;
  fp8rt_dtype dtype;
  bool ungated_relu_squared, has_biases, frozen, accumulate, wide_ids, random_layouts;
  float clamp;
} Spec;

// One of the two projections.
typedef struct {
  Stack *values, *gradient;
  QuantizedStack* frozen;
  Matrix *bias, *grad_bias;
  const fp8rt_tensor* tensor;
} Projection;

typedef struct {
  Spec spec;
  Matrix *x, *weights, *y, *saved, *grad_y, *grad_x, *grad_weights;
  Matrix* id_words;  // Each id has two if they are wide.
  const fp8rt_tensor* ids;
  Projection up, down;
  fp8rt_experts_options options;
  Groups* groups;
  int64_t* pairs;  // Of each sorted row.
} Experts;

static const fp8rt_block kRowBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW, FP8RT_BLOCK_1X128};
static const fp8rt_block kWeightBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW,
                                            FP8RT_BLOCK_128X128};

// ---- The layer's data

static Layout layout_for(const Spec* spec) {
  return spec->random_layouts ? random_output_layout() : (Layout){kAligned};
}

static Projection new_projection(const Spec* spec, const char* name, int64_t n, int64_t k) {
  const int64_t experts = spec->experts;
  Projection projection = {
      new_stack(name, spec->dtype, experts, n, k, layout_for(spec)),
      new_stack("a stack's gradient", FP8RT_FLOAT32, experts, n, k, layout_for(spec))};
  fill_stack(projection.values, 1 / sqrtf((float)k));
  projection.tensor = projection.values->tensor;
  if (spec->accumulate) fill_stack(projection.gradient, 0.1F);
  if (spec->has_biases) {
    projection.bias = new_matrix("a bias", spec->dtype, experts, n, layout_for(spec));
    projection.grad_bias =
        new_matrix("a bias's gradient", FP8RT_FLOAT32, experts, n, layout_for(spec));
    fill_normal(projection.bias, 0.5F);
    if (spec->accumulate) fill_normal(projection.grad_bias, 0.1F);
  }
  if (spec->frozen) {
    const fp8rt_dtype format = native_formats().e4m3;
    projection.frozen = new_quantized_stack(name, format, experts, n, k,
                                            kWeightBlocks[spec->recipe], layout_for(spec));
    projection.tensor = projection.frozen->tensor;
    OK(fp8rt_quantize, new_scaler(dynamic_desc(format))->handle, projection.values->tensor,
       projection.frozen->tensor, NULL, NULL, NULL);
  }
  return projection;
}

// Skewed, with an expert that gets nothing, and with ids out of range, whose weights are NaN.
static void choose_routing(Experts* layer) {
  const Spec* spec = &layer->spec;
  const int64_t rows = spec->tokens * spec->top_k;
  const int64_t strays[] = {-1, spec->experts, INT32_MIN, spec->wide_ids ? 1LL << 32 : INT32_MAX};
  const int64_t idle = spec->experts > 2 ? random_between(1, spec->experts - 1) : -1;
  int64_t* ids = allocate(rows, sizeof *ids);
  FOR_EACH_ELEMENT(layer->weights, token, choice) {
    int64_t id = random_between(0, random_between(0, spec->experts - 1));
    if (id == idle) id = 0;
    const bool strays_off = one_in(12);
    if (strays_off) id = PICK(strays);
    ids[token * spec->top_k + choice] = id;
    set(layer->weights, token, choice, strays_off ? NAN : 0.1F + random_uniform());
    set_bits(layer->id_words, token, choice << spec->wide_ids, (uint32_t)id);
    if (spec->wide_ids)
      set_bits(layer->id_words, token, 2 * choice + 1, (uint32_t)((uint64_t)id >> 32));
  }
  push(layer->weights);
  push(layer->id_words);
  int32_t* ends = allocate(spec->experts, sizeof *ends);
  int32_t row = 0;
  for (int64_t g = 0; g < spec->experts; ++g) {
    for (int64_t pair = 0; pair < rows; ++pair) {
      if (ids[pair] == g) layer->pairs[row++] = pair;
    }
    ends[g] = row;
  }
  layer->groups = new_groups((Offsets){rows, spec->experts, ends});
}

static Experts* new_experts(Spec spec) {
  note("experts: top %" PRId64 " of %" PRId64 ", recipe %d, frozen %d, accumulate %d, clamp %g",
       spec.top_k, spec.experts, spec.recipe, spec.frozen, spec.accumulate, spec.clamp);
  if (!spec.dtype) spec.dtype = FP8RT_BFLOAT16;
  const int64_t m = spec.tokens;
  const int64_t wide = spec.ungated_relu_squared ? spec.inner : 2 * spec.inner;
  Experts* layer = allocate(1, sizeof *layer);
  layer->spec = spec;
  layer->x = new_matrix("x", spec.dtype, m, spec.hidden, layout_for(&spec));
  layer->y = new_matrix("y", spec.dtype, m, spec.hidden, layout_for(&spec));
  layer->grad_y = new_matrix("grad_y", spec.dtype, m, spec.hidden, layout_for(&spec));
  layer->grad_x = new_matrix("grad_x", spec.dtype, m, spec.hidden, layout_for(&spec));
  layer->saved = new_matrix("saved", spec.dtype, m * spec.top_k, wide, layout_for(&spec));
  // Clamped values are all alike, and 16-bit weights would put many of them on a tie between codes.
  const fp8rt_dtype weights_type = PICK(kFloatTypes);
  layer->weights = new_matrix("weights", spec.clamp > 0 ? FP8RT_FLOAT32 : weights_type, m,
                              spec.top_k, layout_for(&spec));
  layer->grad_weights =
      new_matrix("grad_weights", layer->weights->dtype, m, spec.top_k, layout_for(&spec));
  layer->id_words = new_matrix("ids", FP8RT_INT32, m, spec.top_k << spec.wide_ids,
                               spec.wide_ids ? (Layout){kAligned} : layout_for(&spec));
  layer->ids = !spec.wide_ids
                   ? layer->id_words->tensor
                   : wrap_tensor(SIZED(fp8rt_tensor_desc, FP8RT_INT64, m, spec.top_k,
                                       .row_stride = layer->id_words->row_stride / 2,
                                       .col_stride = 1, .address = layer->id_words->address));
  layer->up = new_projection(&spec, "up", wide, spec.hidden);
  layer->down = new_projection(&spec, "down", spec.hidden, spec.inner);
  layer->options = SIZED(
      fp8rt_experts_options, spec.recipe,
      spec.ungated_relu_squared ? FP8RT_ACTIVATION_RELU_SQUARED : FP8RT_ACTIVATION_SILU, spec.clamp,
      .accumulate = spec.accumulate, .up_bias = spec.has_biases ? layer->up.bias->tensor : NULL,
      .down_bias = spec.has_biases ? layer->down.bias->tensor : NULL);
  layer->pairs = allocate(m * spec.top_k, sizeof(int64_t));
  fill_normal(layer->x, 1);
  fill_normal(layer->grad_y, 0.1F);
  choose_routing(layer);
  return layer;
}

static fp8rt_experts_gradients all_gradients(const Experts* layer) {
  const bool has_biases = layer->spec.has_biases;
  return SIZED(fp8rt_experts_gradients, .x = layer->grad_x->tensor, layer->grad_weights->tensor,
               layer->up.gradient->tensor, layer->down.gradient->tensor,
               has_biases ? layer->up.grad_bias->tensor : NULL,
               has_biases ? layer->down.grad_bias->tensor : NULL);
}

static void run_passes(const Experts* layer, fp8rt_experts_gradients gradients,
                       const fp8rt_run* run) {
  OK(fp8rt_experts_forward, layer->x->tensor, layer->ids, layer->weights->tensor, layer->up.tensor,
     layer->down.tensor, layer->y->tensor, layer->saved->tensor, &layer->options, run);
  OK(fp8rt_experts_backward, layer->grad_y->tensor, layer->x->tensor, layer->ids,
     layer->weights->tensor, layer->up.tensor, layer->down.tensor, layer->saved->tensor, &gradients,
     &layer->options, run);
}

// ---- The oracle. Its grids have a row for each sorted row, and zeros in the unused ones.

#define AT(grid, row, col) ((grid).at[(row) * (grid).cols + (col)])
#define FOR_EACH_SORTED_ROW(groups, g, row)                                                   \
  for (int64_t g = 0; (g) < (groups)->count; ++(g))                                           \
    for (int64_t row = (groups)->starts[g]; (row) < (groups)->starts[g] + (groups)->sizes[g]; \
         ++(row))

static float rounded(const Experts* layer, double value) {
  return decode(layer->spec.dtype, encode(layer->spec.dtype, (float)value));
}

static int64_t token_of(const Experts* layer, int64_t row) {
  return layer->pairs[row] / layer->spec.top_k;
}

static float weight_of(const Experts* layer, int64_t row) {
  return get(layer->weights, token_of(layer, row), layer->pairs[row] % layer->spec.top_k);
}

static Grid gathered(const Experts* layer, const Matrix* tokens) {
  const Grid rows = new_grid(layer->groups->rows, tokens->cols);
  FOR_EACH_SORTED_ROW(layer->groups, g, row) {
    for (int64_t col = 0; col < rows.cols; ++col) {
      AT(rows, row, col) = get(tokens, token_of(layer, row), col);
    }
  }
  return rows;
}

static Grid combined(const Experts* layer, Grid rows, bool is_weighted) {
  const Grid tokens = new_grid(layer->spec.tokens, rows.cols);
  FOR_EACH_SORTED_ROW(layer->groups, g, row) {
    for (int64_t col = 0; col < rows.cols; ++col) {
      AT(tokens, token_of(layer, row), col) +=
          AT(rows, row, col) * (is_weighted ? weight_of(layer, row) : 1);
    }
  }
  return tokens;
}

static Model* model_for(const Experts* layer, bool is_gradient) {
  const bool is_wide = is_gradient && layer->spec.recipe == FP8RT_RECIPE_TENSOR;
  Model* model = allocate(1, sizeof *model);
  model->desc = dynamic_desc(is_wide ? native_formats().e5m2 : native_formats().e4m3);
  return model;
}

static Quantized* quantized_rows(const Experts* layer, Grid rows, bool is_gradient,
                                 bool transposed) {
  return model_groups(model_for(layer, is_gradient), rows, layer->groups,
                      kRowBlocks[layer->spec.recipe], transposed);
}

static Quantized* quantized_stack(const Experts* layer, const Projection* projection,
                                  bool transposed) {
  return model_stack(model_for(layer, false), projection->values, kWeightBlocks[layer->spec.recipe],
                     transposed);
}

static Grid dequantized(const Quantized* quantized) {
  const Grid values = values_of(quantized->codes);
  FOR_EACH_ELEMENT(&values, row, col) AT(values, row, col) *= scale_at(quantized, row, col);
  return values;
}

// out += a @ b^T
static void add_product(Grid out, Grid a, Grid b) {
  FOR_EACH_ELEMENT(&out, row, col) {
    double sum = AT(out, row, col);
    for (int64_t k = 0; k < a.cols; ++k) sum += (double)AT(a, row, k) * AT(b, col, k);
    AT(out, row, col) = (float)sum;
  }
}

static Grid row_products(const Experts* layer, const Quantized* a, const Quantized* b,
                         const Matrix* bias) {
  const Groups* groups = layer->groups;
  const Grid out = new_grid(groups->rows, b->codes->rows);
  for (int64_t g = 0; g < groups->count; ++g) {
    const Grid rows = rows_of_grid(out, groups->starts[g], groups->sizes[g]);
    add_product(rows, dequantized(&a[g]), dequantized(&b[g]));
    FOR_EACH_ELEMENT(&rows, row, col) {
      AT(rows, row, col) = rounded(layer, AT(rows, row, col) + (bias ? get(bias, g, col) : 0));
    }
  }
  return out;
}

// The gradient of a projection's input. A frozen stack's row scales move into `gradient`.
static Grid passed_through(const Experts* layer, const Projection* projection, Grid gradient) {
  if (!layer->spec.frozen || layer->spec.recipe != FP8RT_RECIPE_ROW) {
    return row_products(layer, quantized_rows(layer, gradient, true, false),
                        quantized_stack(layer, projection, true), NULL);
  }
  Quantized* stack = quantized_stack(layer, projection, false);
  const Grid folded = new_grid(gradient.rows, gradient.cols);
  FOR_EACH_SORTED_ROW(layer->groups, g, row) {
    for (int64_t col = 0; col < folded.cols; ++col) {
      AT(folded, row, col) = AT(gradient, row, col) * get(stack[g].scales, col, 0);
    }
  }
  for (int64_t g = 0; g < layer->groups->count; ++g) {
    FOR_EACH_ELEMENT(stack[g].scales, row, col) set(stack[g].scales, row, col, 1);
    stack[g] = *transposed_quantized(&stack[g]);
  }
  return row_products(layer, quantized_rows(layer, folded, true, false), stack, NULL);
}

typedef struct {
  double value, by_gate, by_up;
} Activated;

static Activated activated_at(const Spec* spec, Grid projected, int64_t row, int64_t col) {
  const double limit = spec->clamp > 0 ? spec->clamp : INFINITY;
  const double given = AT(projected, row, col);
  const double gate = fmin(given, limit);
  if (spec->ungated_relu_squared) {
    return (Activated){fmax(gate, 0) * gate, given > limit ? 0 : 2 * fmax(gate, 0)};
  }
  const double given_up = AT(projected, row, spec->inner + col);
  const double up = fmax(fmin(given_up, limit), -limit);
  const double sigmoid = 1 / (1 + exp(-gate));
  return (Activated){gate * sigmoid * up,
                     given > limit ? 0 : up * sigmoid * (1 + gate * (1 - sigmoid)),
                     fabs(given_up) > limit ? 0 : gate * sigmoid};
}

// A last bit of one product can change a code of the next, so results are held to a small part of
// what quantizing itself costs, 4e-2. What the oracle leaves at exactly 0 or as it was must be so.
static void expect_near(const Matrix* got, Grid expected) {
  double errors = 0;
  double squares = 0;
  FOR_EACH_ELEMENT(got, row, col) {
    errors += pow(get(got, row, col) - AT(expected, row, col), 2);
    squares += pow(AT(expected, row, col), 2);
  }
  const double limit = on_gpu() ? 2e-2 : 6e-3;
  if (!(sqrt(errors) <= limit * sqrt(squares))) {
    mismatch("%s has a relative error of %.3g, and its limit is %.3g", got->name,
             sqrt(errors / squares), limit);
  }
}

static Grid addend_of(const Experts* layer, const Matrix* gradient) {
  return layer->spec.accumulate ? values_of(gradient) : new_grid(gradient->rows, gradient->cols);
}

static void expect_stack_gradient(const Experts* layer, const Stack* got, Grid gradient,
                                  Grid input) {
  const Quantized* a = quantized_rows(layer, gradient, true, true);
  const Quantized* b = quantized_rows(layer, input, false, true);
  Grid* expected = allocate(got->count, sizeof *expected);
  for (int64_t g = 0; g < got->count; ++g) expected[g] = addend_of(layer, &got->matrices[g]);
  pull(got->whole);
  for (int64_t g = 0; g < got->count; ++g) {
    add_product(expected[g], dequantized(&a[g]), dequantized(&b[g]));
    // One changed code is much of a tiny group's gradient.
    if (layer->groups->sizes[g] == 0) expect_values(&got->matrices[g], expected[g]);
    if (layer->groups->sizes[g] * gradient.cols >= 256) expect_near(&got->matrices[g], expected[g]);
  }
}

static void expect_bias_gradient(const Experts* layer, Matrix* got, Grid gradient,
                                 bool is_weighted) {
  const Grid expected = addend_of(layer, got);
  FOR_EACH_SORTED_ROW(layer->groups, g, row) {
    for (int64_t col = 0; col < got->cols; ++col) {
      AT(expected, g, col) += AT(gradient, row, col) * (is_weighted ? weight_of(layer, row) : 1);
    }
  }
  pull(got);
  expect_near(got, expected);
}

static void expect_forward_pass(const Experts* layer) {
  const Groups* groups = layer->groups;
  Quantized* x = quantized_rows(layer, gathered(layer, layer->x), false, false);
  const Quantized* up = quantized_stack(layer, &layer->up, false);
  pull(layer->saved);
  for (int64_t g = 0; g < groups->count; ++g) {
    if (groups->sizes[g] == 0) continue;
    expect_layer_product(&x[g], &up[g], rows_of(layer->saved, groups->starts[g], groups->sizes[g]),
                         (Product){.bias = layer->up.bias ? rows_of(layer->up.bias, g, 1) : NULL});
  }
  const Grid projected = values_of(layer->saved);
  const Grid h = new_grid(groups->rows, layer->spec.inner);
  FOR_EACH_SORTED_ROW(groups, g, row) {
    for (int64_t col = 0; col < h.cols; ++col) {
      AT(h, row, col) = rounded(layer, activated_at(&layer->spec, projected, row, col).value);
    }
  }
  const Grid outputs = row_products(layer, quantized_rows(layer, h, false, false),
                                    quantized_stack(layer, &layer->down, false), layer->down.bias);
  pull(layer->y);
  expect_near(layer->y, combined(layer, outputs, true));
}

static void expect_backward_pass(const Experts* layer, fp8rt_experts_gradients wanted) {
  const Spec* spec = &layer->spec;
  const Grid projected = values_of(layer->saved);
  const Grid grad_y = gathered(layer, layer->grad_y);
  const Grid grad_h = passed_through(layer, &layer->down, grad_y);
  const Grid weighted_h = new_grid(grad_h.rows, grad_h.cols);
  const Grid grad_projected = new_grid(projected.rows, projected.cols);
  const Grid grad_weights = new_grid(spec->tokens, spec->top_k);
  FOR_EACH_SORTED_ROW(layer->groups, g, row) {
    const float weight = weight_of(layer, row);
    double dot = 0;
    for (int64_t col = 0; col < spec->inner; ++col) {
      const Activated h = activated_at(spec, projected, row, col);
      const float gradient = weight * AT(grad_h, row, col);
      dot += AT(grad_h, row, col) * h.value;
      AT(weighted_h, row, col) = rounded(layer, weight * h.value);
      AT(grad_projected, row, col) = rounded(layer, gradient * h.by_gate);
      if (spec->ungated_relu_squared) continue;
      AT(grad_projected, row, spec->inner + col) = rounded(layer, gradient * h.by_up);
    }
    for (int64_t col = 0; spec->has_biases && col < spec->hidden; ++col) {
      dot += AT(grad_y, row, col) * get(layer->down.bias, g, col);
    }
    grad_weights.at[layer->pairs[row]] = (float)dot;
  }
  if (wanted.x) {
    pull(layer->grad_x);
    expect_near(layer->grad_x,
                combined(layer, passed_through(layer, &layer->up, grad_projected), false));
  }
  if (wanted.weights) {
    pull(layer->grad_weights);
    expect_near(layer->grad_weights, grad_weights);
  }
  if (wanted.up) {
    expect_stack_gradient(layer, layer->up.gradient, grad_projected, gathered(layer, layer->x));
  }
  if (wanted.down) expect_stack_gradient(layer, layer->down.gradient, grad_y, weighted_h);
  if (wanted.up_bias) expect_bias_gradient(layer, layer->up.grad_bias, grad_projected, false);
  if (wanted.down_bias) expect_bias_gradient(layer, layer->down.grad_bias, grad_y, true);
}

static void check_passes(const Experts* layer, fp8rt_experts_gradients wanted) {
  const fp8rt_run* planned = new_plan();
  run_passes(layer, wanted, planned);
  note("plan: %s", explain(planned));
  fp8rt_run run = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&run, planned);
  run_passes(layer, wanted, &run);
  pull(workspace);
  expect_forward_pass(layer);
  expect_backward_pass(layer, wanted);
}

static void check_experts(Spec spec) {
  const Experts* layer = new_experts(spec);
  check_passes(layer, all_gradients(layer));
  end_case();
}

// ---- Tests

TEST(experts, every_recipe) {
  for (int recipe = 0; recipe < 3; ++recipe) {
    check_experts((Spec){sized(150, 130), 2, 4, 144, sized(136, 40), recipe, .wide_ids = recipe});
  }
}

TEST(experts, any_shape_layout_and_activation) {
  for (int i = 0; i < sized(15, 3); ++i) {
    check_experts((Spec){20 + random_size(100), random_size(4), random_size(7),
                         16 + random_size(130), 16 + random_size(130), i % 3, PICK(kFloatTypes),
                         .ungated_relu_squared = one_in(3), .accumulate = one_in(3),
                         .wide_ids = one_in(2), .random_layouts = true,
                         .clamp = one_in(2) ? 0.75F : 0});
  }
}

TEST(experts, many_experts_and_many_pairs) {
  check_experts((Spec){sized(1500, 40), 8, sized(300, 40), 16, 8, FP8RT_RECIPE_ROW});
}

// The ids fill several chunks of the sort, and the experts are more than a block's threads.
TEST(experts, more_pairs_than_one_launch_sorts) {
  const Experts* layer = new_experts((Spec){sized(4400, 270), 8, 260, 8, 8, FP8RT_RECIPE_BLOCK});
  check_passes(layer, SIZED(fp8rt_experts_gradients, .weights = layer->grad_weights->tensor));
}

// Only then can a GPU quantize the gate's gradient and up's in the kernel that computes them.
TEST(experts, whole_blocks_of_128_in_each_half) {
  check_experts((Spec){sized(200, 70), 2, 2, 40, 256, FP8RT_RECIPE_BLOCK, .clamp = 0.75F});
  check_experts((Spec){40, 2, 3, 264, 128, FP8RT_RECIPE_BLOCK, PICK(kFloatTypes),
                       .has_biases = true, .random_layouts = true});
}

// A GPU faults if it stores whole vectors of codes from where the second half begins.
TEST(experts, halves_that_share_an_aligned_vector) {
  check_experts((Spec){40, 2, 2, 16, 12, FP8RT_RECIPE_ROW});
}

TEST(experts, more_choices_than_a_thread_loads_at_once) {
  check_experts((Spec){9, 19, 4, 520, 8, FP8RT_RECIPE_ROW, PICK(kFloatTypes)});
}

TEST(experts, so_many_tiles_that_a_block_gathers_several) {
  const Experts* layer = new_experts((Spec){30, 2, 70, 264, 8, FP8RT_RECIPE_BLOCK});
  check_passes(layer, SIZED(fp8rt_experts_gradients, .up = layer->up.gradient->tensor));
}

TEST(experts, a_plan_prepares_and_sizes_every_smaller_batch) {
  for (int recipe = 0; recipe < sized(3, 1); ++recipe) {
    context = new_context(SIZED(fp8rt_context_options));
    Spec spec = {300, 8, 3, 16, 16, 2 - recipe};
    const Experts* largest = new_experts(spec);
    const fp8rt_run* planned = new_plan();
    run_passes(largest, all_gradients(largest), planned);
    OK(fp8rt_plan_prepare, planned->plan);
    const fp8rt_context_info prepared = context_info();
    fp8rt_run run = SIZED(fp8rt_run);
    Matrix* workspace = add_workspace(&run, planned);
    for (spec.tokens = 1; spec.tokens < 300; spec.tokens *= 17) {
      const Experts* layer = new_experts(spec);
      run_passes(layer, all_gradients(layer), &run);
    }
    pull(workspace);
    EXPECT(context_info().kernels_compiled == prepared.kernels_compiled);
    EXPECT(context_info().kernels_from_cache == prepared.kernels_from_cache);
  }
}

TEST(experts, biases) {
  for (int i = 0; i < sized(3, 2); ++i) {
    check_experts((Spec){40, 3, 4, 72, 40, 2 - i, .has_biases = true, .accumulate = i == 1,
                         .random_layouts = i > 0});
  }
}

TEST(experts, gradients_pass_through_frozen_stacks) {
  for (int recipe = 0; recipe < 3; ++recipe) {
    check_experts((Spec){40, 2, 3, 136, 40, recipe, .frozen = true});
  }
}

TEST(experts, each_gradient_alone) {
  const Experts* layer =
      new_experts((Spec){30, 2, 3, 48, 24, FP8RT_RECIPE_ROW, .has_biases = true});
  const fp8rt_experts_gradients all = all_gradients(layer);
  const fp8rt_experts_gradients each[] = {
      SIZED(fp8rt_experts_gradients, .x = all.x),
      SIZED(fp8rt_experts_gradients, .weights = all.weights),
      SIZED(fp8rt_experts_gradients, .up = all.up),
      SIZED(fp8rt_experts_gradients, .down = all.down),
      SIZED(fp8rt_experts_gradients, .up_bias = all.up_bias),
      SIZED(fp8rt_experts_gradients, .down_bias = all.down_bias)};
  for (int i = 0; i < COUNT(each); ++i) check_passes(layer, each[i]);
}

TEST(experts, without_tokens_or_choices_everything_is_zero) {
  check_experts((Spec){0, 2, 3, 32, 16, FP8RT_RECIPE_BLOCK, .has_biases = true});
  check_experts((Spec){5, 0, 3, 32, 16, FP8RT_RECIPE_TENSOR});
}

TEST(experts, one_graph_serves_any_routing_and_repeats_the_eager_bits) {
  Experts* layer = new_experts((Spec){40, 3, 5, 72, 40, FP8RT_RECIPE_BLOCK, .wide_ids = true});
  const fp8rt_experts_gradients wanted = all_gradients(layer);
  const fp8rt_run* planned = new_plan();
  run_passes(layer, wanted, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  run_passes(layer, wanted, side);
  OK(fp8rt_graph_end, graph);
  choose_routing(layer);
  OK(fp8rt_graph_launch, graph, side->stream);
  OK(fp8rt_synchronize, context, side->stream);
  expect_forward_pass(layer);
  expect_backward_pass(layer, wanted);

  run_passes(layer, wanted, NULL);
  OK(fp8rt_experts_forward, layer->x->tensor, layer->ids, layer->weights->tensor, layer->up.tensor,
     layer->down.tensor, layer->y->tensor, NULL, &layer->options, NULL);
  const Matrix* results[] = {layer->y, layer->grad_x, layer->grad_weights,
                             layer->up.gradient->whole, layer->down.gradient->whole};
  for (int i = 0; i < COUNT(results); ++i) expect_unchanged(results[i]);
}

TEST(experts, bad_calls_are_refused_and_change_nothing) {
  const Experts* layer = new_experts((Spec){5, 2, 3, 8, 6});
  const fp8rt_tensor* x = layer->x->tensor;
  const fp8rt_tensor* ids = layer->ids;
  const fp8rt_tensor* w = layer->weights->tensor;
  const fp8rt_tensor* up = layer->up.tensor;
  const fp8rt_tensor* down = layer->down.tensor;
  fp8rt_tensor* y = layer->y->tensor;
#define FORWARD(words, ...) INVALID(words, fp8rt_experts_forward, __VA_ARGS__, NULL)
  FORWARD("ids is NULL", x, NULL, w, up, down, y, NULL, NULL);
  FORWARD("ids is|int32 or int64", x, w, w, up, down, y, NULL, NULL);
  FORWARD("ids is 4x2|5x2", x, rows_view(ids, 0, 4), w, up, down, y, NULL, NULL);
  FORWARD("weights is 5x8|5x2", x, ids, x, up, down, y, NULL, NULL);
  FORWARD("up is 3x12x8|down is 3x6x8", x, ids, w, up, transposed_view(down), y, NULL, NULL);
  FORWARD("up is 3x7x8", x, ids, w, rows_view(up, 0, 7), down, y, NULL, NULL);
  FORWARD("y overlaps x", x, ids, w, up, down, layer->x->tensor, NULL, NULL);
  FORWARD("saved is 5x8|10x12", x, ids, w, up, down, y, layer->grad_x->tensor, NULL);
  FORWARD("up_bias is 5x8|3x12", x, ids, w, up, down, y, NULL,
          &SIZED(fp8rt_experts_options, .up_bias = x));
  FORWARD("clamp is -1", x, ids, w, up, down, y, NULL, &SIZED(fp8rt_experts_options, .clamp = -1));
#define BACKWARD(status, words, down, ...)                                                   \
  REFUSED(status, words, fp8rt_experts_backward, layer->grad_y->tensor, x, ids, w, up, down, \
          layer->saved->tensor, &SIZED(fp8rt_experts_gradients, __VA_ARGS__), NULL, NULL)
  BACKWARD(FP8RT_INVALID, "gradients->up is 3x8x6|3x12x8", down,
           .up = layer->down.gradient->tensor);
  BACKWARD(FP8RT_UNSUPPORTED, "down|128x1",
           create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, 8, 6, .block = FP8RT_BLOCK_1X128,
                               .matrices = 3)),
           .x = layer->grad_x->tensor);
  expect_unchanged(layer->y);
  expect_unchanged(layer->grad_x);
}
