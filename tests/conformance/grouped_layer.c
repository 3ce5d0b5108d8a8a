// A grouped linear layer: each product against the oracle's quantizing of each group.
#include <math.h>

#include "support/grouped.h"

static const fp8rt_block kRowBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW, FP8RT_BLOCK_1X128};
static const fp8rt_block kWeightBlocks[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW,
                                            FP8RT_BLOCK_128X128};

typedef struct {
  LayerSpec spec;  // Its `m` is left out.
  Groups* groups;
  Scaler *x_scaler, *w_scaler, *g_scaler;  // Without the spec's, only their models serve.
  Matrix *x, *g, *bias, *y, *grad_x, *grad_bias;
  Stack *w, *grad_weight;
  Quantized* saved_input;
  QuantizedStack* saved_weight;
  fp8rt_linear_options options;
} GroupedLayer;

static Layout layout_for(const LayerSpec* spec) {
  return spec->random_layouts ? random_output_layout() : (Layout){kAligned};
}

static Scaler* scaler_for(fp8rt_scaler_desc given, fp8rt_dtype format, fp8rt_scaler** option) {
  Scaler* scaler = new_scaler(given.struct_size ? given : dynamic_desc(format));
  if (given.struct_size) *option = scaler->handle;
  return scaler;
}

static void fill_layer(GroupedLayer* layer, float magnitude) {
  fill_groups(layer->x, layer->groups, magnitude);
  fill_groups(layer->g, layer->groups, 0.01F * magnitude);
  fill_stack(layer->w, 0.05F * magnitude);
  fill_normal(layer->bias, 1);
  if (!layer->spec.accumulate) return;
  fill_normal(layer->grad_x, 0.01F);
  fill_stack(layer->grad_weight, 0.1F);
  fill_normal(layer->grad_bias, 0.1F);
}

static GroupedLayer* new_grouped_layer(LayerSpec spec, Offsets offsets) {
  note("grouped layer: recipe %d, accumulate %d", spec.recipe, spec.accumulate);
  const fp8rt_dtype in = spec.in_type ? spec.in_type : FP8RT_BFLOAT16;
  const fp8rt_dtype out = spec.out_type ? spec.out_type : FP8RT_FLOAT32;
  const fp8rt_formats formats = native_formats();
  const int64_t count = offsets.count;
  GroupedLayer* layer = allocate(1, sizeof *layer);
  layer->spec = spec;
  const Groups* groups = layer->groups = new_groups(offsets);
  fp8rt_linear_options* options = &layer->options;
  *options = SIZED(fp8rt_linear_options, spec.recipe, .accumulate = spec.accumulate,
                   .accumulate_grad_x = spec.accumulate, .ends = groups->ends->tensor,
                   .counts = counts_of(groups));
  layer->x_scaler = scaler_for(spec.input_scaler, formats.e4m3, &options->input_scaler);
  layer->w_scaler = scaler_for(spec.weight_scaler, formats.e4m3, &options->weight_scaler);
  layer->g_scaler = scaler_for(spec.gradient_scaler, spec.recipe ? formats.e4m3 : formats.e5m2,
                               &options->gradient_scaler);
  layer->x = new_matrix("x", in, offsets.rows, spec.k, layout_for(&spec));
  layer->g = new_matrix("grad_y", in, offsets.rows, spec.n, layout_for(&spec));
  layer->w = new_stack("weight", in, count, spec.n, spec.k, layout_for(&spec));
  layer->bias = new_matrix("bias", in, count, spec.n, layout_for(&spec));
  layer->y = new_matrix("y", out, offsets.rows, spec.n, layout_for(&spec));
  layer->grad_x = new_matrix("grad_x", out, offsets.rows, spec.k, layout_for(&spec));
  layer->grad_weight = new_stack("grad_weight", out, count, spec.n, spec.k, layout_for(&spec));
  layer->grad_bias = new_matrix("grad_bias", FP8RT_FLOAT32, count, spec.n, layout_for(&spec));
  layer->saved_input = new_padded("saved_input", formats.e4m3, spec.k, kRowBlocks[spec.recipe],
                                  groups, layout_for(&spec));
  layer->saved_weight = new_quantized_stack("saved_weight", formats.e4m3, count, spec.k, spec.n,
                                            kWeightBlocks[spec.recipe], layout_for(&spec));
  fill_layer(layer, 1);
  return layer;
}

static void run_passes(const GroupedLayer* layer, const fp8rt_run* run) {
  OK(fp8rt_linear_forward, layer->x->tensor, layer->w->tensor, layer->bias->tensor,
     layer->y->tensor, layer->saved_input->tensor, layer->saved_weight->tensor, &layer->options,
     run);
  OK(fp8rt_linear_backward, layer->g->tensor, layer->saved_input->tensor,
     layer->saved_weight->tensor, layer->grad_x->tensor, layer->grad_weight->tensor,
     layer->grad_bias->tensor, &layer->options, run);
}

static Grid addend_of(const GroupedLayer* layer, const Matrix* gradient) {
  return layer->spec.accumulate ? values_of(gradient) : (Grid){0};
}

static void expect_row_products(const Groups* groups, Quantized* a, const Quantized* b, Matrix* out,
                                const Matrix* bias, Grid before) {
  pull(out);
  expect_unused_rows(out, groups, before);
  for (int64_t g = 0; g < groups->count; ++g) {
    const int64_t start = groups->starts[g];
    const int64_t size = groups->sizes[g];
    if (size == 0) continue;
    expect_layer_product(&a[g], &b[g], rows_of(out, start, size),
                         (Product){.bias = bias ? rows_of(bias, g, 1) : NULL,
                                   .before = rows_of_grid(before, start, size)});
  }
}

static void expect_weight_gradient(const GroupedLayer* layer, Quantized* g, const Quantized* x) {
  const Stack* out = layer->grad_weight;
  Grid* before = allocate(out->count, sizeof *before);
  for (int64_t i = 0; i < out->count; ++i) before[i] = addend_of(layer, &out->matrices[i]);
  pull(out->whole);
  for (int64_t i = 0; i < out->count; ++i) {
    if (layer->groups->sizes[i] == 0) {
      expect_zero_or_as_before(&out->matrices[i], before[i]);
    } else {
      expect_layer_product(&g[i], &x[i], &out->matrices[i], (Product){.before = before[i]});
    }
  }
}

static void expect_bias_gradient(const GroupedLayer* layer) {
  const Groups* groups = layer->groups;
  Matrix* out = layer->grad_bias;
  const Grid before = addend_of(layer, out);
  pull(out);
  Differences differences = {out->name};
  FOR_EACH_ELEMENT(out, g, col) {
    double sum = before.at ? before.at[g * out->cols + col] : 0;
    double magnitudes = fabs(sum);
    for (int64_t i = 0; i < groups->sizes[g]; ++i) {
      sum += get(layer->g, groups->starts[g] + i, col);
      magnitudes += fabsf(get(layer->g, groups->starts[g] + i, col));
    }
    const double limit = sqrt((double)groups->sizes[g]) * 0x1p-22 * magnitudes;
    const double got = get(out, g, col);
    if (!(fabs(got - sum) <= limit)) add_difference(&differences, g, col, got, sum);
  }
  report_differences(&differences, out->rows * out->cols);
}

static Quantized* model_rows(const GroupedLayer* layer, Scaler* scaler, const Matrix* rows,
                             bool transposed) {
  return model_groups(&scaler->model, values_of(rows), layer->groups,
                      kRowBlocks[layer->spec.recipe], transposed);
}

static void expect_passes(const GroupedLayer* layer) {
  const fp8rt_block block = kWeightBlocks[layer->spec.recipe];
  const Quantized* w = model_stack(&layer->w_scaler->model, layer->w, block, false);
  const Quantized* w_transposed = model_stack(&layer->w_scaler->model, layer->w, block, true);
  const Quantized* x_transposed = model_rows(layer, layer->x_scaler, layer->x, true);
  expect_padded(layer->saved_input, layer->groups, x_transposed);
  expect_stack(layer->saved_weight, w_transposed);
  expect_row_products(layer->groups, model_rows(layer, layer->x_scaler, layer->x, false), w,
                      layer->y, layer->bias, (Grid){0});
  expect_row_products(layer->groups, model_rows(layer, layer->g_scaler, layer->g, false),
                      w_transposed, layer->grad_x, NULL, addend_of(layer, layer->grad_x));
  expect_weight_gradient(layer, model_rows(layer, layer->g_scaler, layer->g, true), x_transposed);
  expect_bias_gradient(layer);
}

static void check_passes(const GroupedLayer* layer) {
  const fp8rt_run* planned = new_plan();
  run_passes(layer, planned);
  note("plan: %s", explain(planned));
  fp8rt_run run = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&run, planned);
  run_passes(layer, &run);
  pull(workspace);
  expect_passes(layer);
}

TEST(grouped_layer, every_recipe_on_every_routing) {
  for (int i = 0; i < COUNT(kOffsets) * sized(3, 1); ++i) {
    const LayerSpec spec = {0, i % COUNT(kOffsets) ? 72 : 200, 136, (i + 2) % 3,
                            .accumulate = i / COUNT(kOffsets) == 1 || i == 6};
    check_passes(new_grouped_layer(spec, kOffsets[i % COUNT(kOffsets)]));
    end_case();
  }
}

TEST(grouped_layer, any_shape_and_layout) {
  for (int i = 0; i < sized(12, 3); ++i) {
    const LayerSpec spec = {0,
                            random_size(150),
                            random_size(150),
                            i % 3,
                            .in_type = PICK(kFloatTypes),
                            .out_type = PICK(kFloatTypes),
                            .accumulate = one_in(3),
                            .random_layouts = true};
    check_passes(new_grouped_layer(spec, random_offsets(random_size(300), random_size(6))));
    end_case();
  }
}

TEST(grouped_layer, one_graph_serves_any_routing_under_delayed_scalers) {
  const fp8rt_formats formats = native_formats();
  GroupedLayer* layer =
      new_grouped_layer((LayerSpec){0, 24, 40, FP8RT_RECIPE_TENSOR, delayed_desc(formats.e4m3, 2),
                                    delayed_desc(formats.e4m3, 2), delayed_desc(formats.e5m2, 2)},
                        (Offsets)ENDS(24, 8, 16, 24));
  const fp8rt_run* planned = new_plan();
  run_passes(layer, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  run_passes(layer, side);
  OK(fp8rt_graph_end, graph);
  const Offsets later[] = {ENDS(24, 0, 23, 24), ENDS(24, 3, 3, 9), ENDS(24, 24, 24, 24)};
  for (int i = 0; i < COUNT(later); ++i) {
    set_offsets(layer->groups, later[i]);
    fill_layer(layer, (float)(1 + i));
    OK(fp8rt_graph_launch, graph, side->stream);
    OK(fp8rt_synchronize, context, side->stream);
    expect_passes(layer);
    Scaler* scalers[] = {layer->x_scaler, layer->w_scaler, layer->g_scaler};
    for (int j = 0; j < COUNT(scalers); ++j) {
      expect_state(scalers[j]);
      update(scalers[j]);
    }
  }
}

TEST(grouped_layer, gradients_pass_through_a_frozen_stack) {
  for (int i = 0; i < 4; ++i) {
    const GroupedLayer* layer = new_grouped_layer((LayerSpec){0, 136, 40, i % 3}, kOffsets[7]);
    const Groups* groups = layer->groups;
    const fp8rt_block block = i < 2 ? FP8RT_BLOCK_ROW : kWeightBlocks[i % 3];
    QuantizedStack* frozen =
        new_quantized_stack("frozen", native_formats().e4m3, groups->count, 136, 40, block,
                            (Layout){kAligned, .offset = i == 1});
    const Grid g = values_of(layer->g);
    Quantized* transposed = allocate(groups->count, sizeof *transposed);
    for (int64_t e = 0; e < groups->count; ++e) {
      fill_operand(&frozen->matrices[e], kNormal);
      transposed[e] = *transposed_quantized(&frozen->matrices[e]);
      if (block != FP8RT_BLOCK_ROW) continue;
      const Grid rows = rows_of_grid(g, groups->starts[e], groups->sizes[e]);
      FOR_EACH_ELEMENT(&rows, row, col)
      rows.at[row * g.cols + col] *= get(transposed[e].scales, 0, col);
      transposed[e].scales = matrix_of("one", FP8RT_FLOAT32, 1, 1, (const float[]){1});
      transposed[e].block = FP8RT_BLOCK_TENSOR;
    }
    OK(fp8rt_linear_forward, layer->x->tensor, frozen->tensor, NULL, layer->y->tensor, NULL, NULL,
       &layer->options, NULL);
    OK(fp8rt_linear_backward, layer->g->tensor, NULL, transposed_view(frozen->tensor),
       layer->grad_x->tensor, NULL, NULL, &layer->options, NULL);
    expect_row_products(groups, model_rows(layer, layer->x_scaler, layer->x, false),
                        frozen->matrices, layer->y, NULL, (Grid){0});
    expect_row_products(groups,
                        model_groups(&layer->g_scaler->model, g, groups, kRowBlocks[i % 3], false),
                        transposed, layer->grad_x, NULL, (Grid){0});
    end_case();
  }
}

TEST(grouped_layer, describes_what_it_saves_and_refuses_the_rest) {
  const GroupedLayer* layer =
      new_grouped_layer((LayerSpec){0, 6, 7, FP8RT_RECIPE_ROW}, kOffsets[2]);
  const fp8rt_linear_options* options = &layer->options;
  const fp8rt_tensor* x = layer->x->tensor;
  const fp8rt_tensor* w = layer->w->tensor;
  fp8rt_tensor* y = layer->y->tensor;
  fp8rt_tensor_desc input = SIZED(fp8rt_tensor_desc);
  fp8rt_tensor_desc weight = SIZED(fp8rt_tensor_desc);
  OK(fp8rt_linear_describe_saved, x, w, &input, &weight, options);
  EXPECT(input.rows == 7 && input.cols == 128 * (2 + 3) && input.scales_groups == 3);
  EXPECT(weight.rows == 7 && weight.cols == 6 && weight.matrices == 3);
  OK(fp8rt_linear_forward, x, w, NULL, y, create_tensor(input), create_tensor(weight), options,
     new_plan());

  input.cols = 300;
  INVALID("saved_input is 7x300|7x640", fp8rt_linear_forward, x, w, NULL, y, create_tensor(input),
          NULL, options, NULL);
  INVALID("weight is 3x6x7|not a stack", fp8rt_linear_forward, x, w, NULL, y, NULL, NULL, NULL,
          NULL);
  INVALID("bias is 1x6|3x6", fp8rt_linear_forward, x, w, rows_view(layer->bias->tensor, 0, 1), y,
          NULL, NULL, options, NULL);
  INVALID("grad_weight is 300x7|3x6x7", fp8rt_linear_backward, layer->g->tensor,
          layer->saved_input->tensor, NULL, NULL, layer->grad_x->tensor, NULL, options, NULL);
  fp8rt_linear_options fewer = *options;
  fewer.ends = new_groups((Offsets)ENDS(300, 1, 2))->ends->tensor;
  INVALID("weight is 3x6x7|2 groups", fp8rt_linear_forward, x, w, NULL, y, NULL, NULL, &fewer,
          NULL);
  expect_unchanged(layer->y);
}
