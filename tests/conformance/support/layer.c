#include "layer.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static Layout input_layout(const LayerSpec* spec) {
  return spec->random_layouts ? random_input_layout() : (Layout){kAligned};
}

static Layout output_layout(const LayerSpec* spec) {
  return spec->random_layouts ? random_output_layout() : (Layout){kAligned};
}

// Of the given scalers' family, or else of the device's.
static fp8rt_dtype default_format(const LayerSpec* spec, bool is_wide) {
  const fp8rt_scaler_desc given[] = {spec->input_scaler, spec->weight_scaler,
                                     spec->gradient_scaler};
  fp8rt_dtype known = native_formats().e4m3;
  for (int i = 0; i < COUNT(given); ++i) {
    if (given[i].struct_size != 0) known = given[i].format;
  }
  if (known == FP8RT_E4M3FNUZ || known == FP8RT_E5M2FNUZ) {
    return is_wide ? FP8RT_E5M2FNUZ : FP8RT_E4M3FNUZ;
  }
  return is_wide ? FP8RT_E5M2 : FP8RT_E4M3FN;
}

static LayerOperand new_operand(const LayerSpec* spec, const char* name, int64_t height,
                                int64_t width, fp8rt_scaler_desc desc, fp8rt_block block) {
  const bool is_given = desc.struct_size != 0;
  const bool is_wide = name[0] == 'g' && spec->recipe == FP8RT_RECIPE_TENSOR;
  if (!is_given) desc = dynamic_desc(default_format(spec, is_wide));
  fp8rt_scaler_desc twin = desc;
  if (name[0] == 'g' && desc.scaling == FP8RT_SCALING_STATIC) twin.overflow = FP8RT_OVERFLOW_NAN;
  LayerOperand operand = {new_matrix(name, spec->in_type, height, width, input_layout(spec)),
                          is_given ? new_scaler(desc) : NULL, new_scaler(twin), block};
  operand.plain = new_output(operand.twin, height, width, block);
  operand.transposed = new_output(operand.twin, width, height, block);
  if (name[0] != 'g') {
    operand.saved = new_quantized("saved", desc.format, width, height, block, output_layout(spec),
                                  output_layout(spec));
  }
  return operand;
}

static fp8rt_scaler* handle_of(const Scaler* scaler) { return scaler ? scaler->handle : NULL; }

Layer* new_layer(LayerSpec spec) {
  static const fp8rt_block kByRecipe[] = {FP8RT_BLOCK_TENSOR, FP8RT_BLOCK_ROW, FP8RT_BLOCK_1X128,
                                          FP8RT_BLOCK_1X32};
  if (!spec.in_type) spec.in_type = FP8RT_BFLOAT16;
  if (!spec.out_type) spec.out_type = FP8RT_FLOAT32;
  note("layer: M %" PRId64 ", N %" PRId64 ", K %" PRId64 ", recipe %d, accumulate %d", spec.m,
       spec.n, spec.k, spec.recipe, spec.accumulate);
  const fp8rt_block block = kByRecipe[spec.recipe];
  Layer* layer = allocate(1, sizeof *layer);
  layer->spec = spec;
  layer->x = new_operand(&spec, "x", spec.m, spec.k, spec.input_scaler, block);
  layer->w = new_operand(&spec, "w", spec.n, spec.k, spec.weight_scaler,
                         block == FP8RT_BLOCK_1X128 ? FP8RT_BLOCK_128X128 : block);
  layer->g = new_operand(&spec, "g", spec.m, spec.n, spec.gradient_scaler, block);
  layer->bias = new_matrix("bias", spec.in_type, 1, spec.n, input_layout(&spec));
  layer->y = new_matrix("y", spec.out_type, spec.m, spec.n, output_layout(&spec));
  layer->grad_x = new_matrix("grad_x", spec.out_type, spec.m, spec.k, output_layout(&spec));
  layer->grad_weight =
      new_matrix("grad_weight", spec.out_type, spec.n, spec.k, output_layout(&spec));
  layer->grad_bias = new_matrix("grad_bias", spec.out_type, 1, spec.n, output_layout(&spec));
  layer->options =
      SIZED(fp8rt_linear_options, spec.recipe, spec.fast_accum, spec.accumulate,
            handle_of(layer->x.scaler), handle_of(layer->w.scaler), handle_of(layer->g.scaler));
  fill_inputs(layer, random_bits(), 1);
  if (spec.accumulate) {
    fill_normal(layer->grad_weight, 0.1F);
    fill_normal(layer->grad_bias, 0.1F);
  }
  return layer;
}

void fill_inputs(Layer* layer, uint64_t seed, float magnitude) {
  seed_random(seed);
  fill_normal(layer->x.values, magnitude);
  fill_normal(layer->w.values, 0.05F * magnitude);
  fill_normal(layer->g.values, 0.01F * magnitude);
  fill_normal(layer->bias, magnitude);
}

void run_forward(const Layer* layer, const fp8rt_run* run) {
  OK(fp8rt_linear_forward, layer->x.values->tensor, layer->w.values->tensor, layer->bias->tensor,
     layer->y->tensor, layer->x.saved->tensor, layer->w.saved->tensor, &layer->options, run);
}

void run_backward(const Layer* layer, const fp8rt_run* run) {
  OK(fp8rt_linear_backward, layer->g.values->tensor, layer->x.saved->tensor, layer->w.saved->tensor,
     layer->grad_x->tensor, layer->grad_weight->tensor, layer->grad_bias->tensor, &layer->options,
     run);
}

static void follow(const LayerOperand* operand) {
  check_quantize(operand->twin, (Quantizing){operand->values, operand->plain, operand->transposed});
  if (operand->scaler) expect_quantized(operand->scaler, (Quantizing){operand->values});
  if (!operand->saved) return;
  pull_quantized(operand->saved);
  expect_same(operand->saved->codes, operand->transposed->codes);
  expect_same(operand->saved->scales, operand->transposed->scales);
}

void expect_layer_product(Quantized* a, const Quantized* b, Matrix* out, Product addends) {
  Matrix codes = transposed_matrix(b->codes);
  Matrix scales = transposed_matrix(b->scales);
  Quantized b_transposed = {&codes, &scales, transposed_block(b->block)};
  Product product = addends;
  product.problem.m = out->rows;
  product.problem.n = out->cols;
  product.problem.k = a->codes->cols;
  product.a = a;
  product.b = &b_transposed;
  product.out = out;
  expect_product(&product);
}

void expect_forward(Layer* layer) {
  follow(&layer->x);
  follow(&layer->w);
  expect_layer_product(layer->x.plain, layer->w.plain, layer->y,
                       (Product){{.fast_accum = layer->spec.fast_accum}, .bias = layer->bias});
}

static double roundoff_of(fp8rt_dtype dtype) {
  if (dtype == FP8RT_FLOAT32) return 0x1p-24;
  return dtype == FP8RT_FLOAT16 ? 0x1p-11 : 0x1p-8;
}

// Each of a float32 sum's additions may be off by a rounding of the sum of the magnitudes, and
// those errors add up like a random walk.
static void expect_bias_gradient(const Layer* layer) {
  const Matrix* g = layer->g.values;
  Matrix* out = layer->grad_bias;
  const Grid before = values_of(out);
  pull(out);
  Differences differences = {out->name};
  for (int64_t col = 0; col < g->cols; ++col) {
    double sum = layer->spec.accumulate ? before.at[col] : 0;
    double magnitudes = fabs(sum);
    for (int64_t row = 0; row < g->rows; ++row) {
      sum += get(g, row, col);
      magnitudes += fabsf(get(g, row, col));
    }
    const double limit = roundoff_of(out->dtype) * fabs(sum) +
                         (out->dtype == FP8RT_FLOAT16 ? 0x1p-25 : 0) +
                         sqrt((double)g->rows) * FLT_EPSILON * magnitudes;
    const double got = get(out, 0, col);
    if (!(fabs(got - sum) <= limit)) add_difference(&differences, 0, col, got, sum);
  }
  report_differences(&differences, g->cols);
}

void expect_backward(Layer* layer) {
  follow(&layer->g);
  expect_layer_product(layer->g.plain, layer->w.transposed, layer->grad_x, (Product){{0}});
  const Grid before = layer->spec.accumulate ? values_of(layer->grad_weight) : (Grid){0};
  expect_layer_product(layer->g.transposed, layer->x.transposed, layer->grad_weight,
                       (Product){.before = before});
  expect_bias_gradient(layer);
}

void for_each_scaler(const Layer* layer, void (*action)(Scaler*)) {
  const LayerOperand* operands[] = {&layer->x, &layer->w, &layer->g};
  for (int i = 0; i < COUNT(operands); ++i) {
    if (operands[i]->scaler) action(operands[i]->scaler);
    action(operands[i]->twin);
  }
}

static void update_and_compare(Scaler* scaler) {
  expect_state(scaler);
  update(scaler);
  expect_state(scaler);
}

void check_step(Layer* layer) {
  const fp8rt_run* planned = new_plan();
  run_forward(layer, planned);
  run_backward(layer, planned);
  note("plan: %s", explain(planned));
  run_forward(layer, NULL);
  expect_forward(layer);
  run_backward(layer, NULL);
  expect_backward(layer);
  for_each_scaler(layer, update_and_compare);
}
