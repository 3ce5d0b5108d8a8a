#include "output.h"

#include <math.h>

enum { kBoth = kQuantized | kTransposed };

const OutputSpec kOutputSpecs[12] = {
    {kQuantized, FP8RT_BLOCK_ROW},
    {kValues | kQuantized, FP8RT_BLOCK_1X128},
    {kQuantized, FP8RT_BLOCK_TENSOR, FP8RT_SCALING_DELAYED},
    {kBoth, FP8RT_BLOCK_ROW},
    {kQuantized, FP8RT_BLOCK_TENSOR, FP8RT_SCALING_STATIC},
    {kValues | kBoth, FP8RT_BLOCK_1X128},
    {kBoth, FP8RT_BLOCK_TENSOR, FP8RT_SCALING_DELAYED},
    {kValues | kQuantized, FP8RT_BLOCK_TENSOR},
    {kTransposed, FP8RT_BLOCK_ROW},
    {kBoth, FP8RT_BLOCK_128X128},
    {kBoth, FP8RT_BLOCK_TENSOR, FP8RT_SCALING_STATIC},
    {kBoth, FP8RT_BLOCK_COLUMN},
};

OutputSpec random_output_spec(void) {
  OutputSpec spec = {(int)random_between(1, kValues | kBoth), PICK(kBlocks),
                     .random_layouts = one_in(2)};
  if (one_in(3)) {
    spec.block = FP8RT_BLOCK_TENSOR;
    spec.scaling = one_in(2) ? FP8RT_SCALING_DELAYED : FP8RT_SCALING_STATIC;
  }
  // At the small size, each further kernel would cost the emulator a compile.
  if (sized(true, false) && one_in(2)) spec.format = PICK(kFp8Formats);
  return spec;
}

static Layout layout_of(OutputSpec spec) {
  return spec.random_layouts ? random_output_layout() : (Layout){kAligned};
}

Output* new_result_output(const char* name, const Matrix* like, OutputSpec spec, bool is_gradient) {
  Output* output = allocate(1, sizeof *output);
  output->reference = new_matrix(name, like->dtype, like->rows, like->cols, (Layout){kAligned});
  output->only_reference = SIZED(fp8rt_output, .values = output->reference->tensor);
  output->all = SIZED(fp8rt_output);
  if (spec.parts & kValues) {
    output->values = new_matrix("values", like->dtype, like->rows, like->cols, layout_of(spec));
    output->all.values = output->values->tensor;
  }
  if (!(spec.parts & kBoth)) return output;
  const fp8rt_formats native = native_formats();
  const bool needs_range = is_gradient && spec.block == FP8RT_BLOCK_TENSOR;
  const fp8rt_dtype usual = needs_range ? native.e5m2 : native.e4m3;
  const fp8rt_dtype format = spec.format ? spec.format : usual;
  output->scaler = new_scaler(is_mx(spec.block) ? dynamic_desc(format)
                                                : random_scaler_desc(spec.scaling, format));
  output->all.scaler = output->scaler->handle;
  if (is_gradient && spec.scaling == FP8RT_SCALING_STATIC) {
    output->scaler->model.desc.overflow = FP8RT_OVERFLOW_NAN;
  }
  if (spec.parts & kQuantized) {
    output->quantized = new_quantized("quantized", format, like->rows, like->cols, spec.block,
                                      layout_of(spec), random_output_layout());
    output->all.quantized = output->quantized->tensor;
  }
  if (spec.parts & kTransposed) {
    output->transposed = new_quantized("transposed", format, like->cols, like->rows, spec.block,
                                       layout_of(spec), random_output_layout());
    output->all.transposed = output->transposed->tensor;
  }
  return output;
}

const fp8rt_output* form_of(const Output* output, bool reference) {
  if (!output) return NULL;
  return reference ? &output->only_reference : &output->all;
}

static void poison_quantized(Quantized* quantized) {
  if (!quantized) return;
  fill_poison(quantized->codes);
  fill_poison(quantized->scales);
}

// Leaves the output poisoned again, and its scaler updated.
static void expect_follows(Output* output) {
  if (!output) return;
  if (output->values) {
    pull(output->values);
    expect_values(output->values, values_of(output->reference));
    fill_poison(output->values);
  }
  if (!output->scaler) return;
  expect_quantized(output->scaler,
                   (Quantizing){output->reference, output->quantized, output->transposed});
  expect_state(output->scaler);
  update(output->scaler);
  poison_quantized(output->quantized);
  poison_quantized(output->transposed);
}

static void replay_and_expect(OutputCheck check, fp8rt_graph* graph, const fp8rt_run* run) {
  OK(fp8rt_synchronize, context, 0);
  OK(fp8rt_graph_launch, graph, run->stream);
  OK(fp8rt_synchronize, context, run->stream);
  for (int i = 0; i < COUNT(check.outputs); ++i) expect_follows(check.outputs[i]);
}

// Returns whether there are any.
static bool freeze_delayed(OutputCheck check) {
  bool found = false;
  for (int i = 0; i < COUNT(check.outputs); ++i) {
    Scaler* scaler = check.outputs[i] ? check.outputs[i]->scaler : NULL;
    if (!scaler || scaler->model.desc.scaling != FP8RT_SCALING_DELAYED) continue;
    freeze(scaler, true);
    found = true;
  }
  return found;
}

void check_outputs(OutputCheck check) {
  check.call(check.test, true, NULL);
  for (int i = 0; i < COUNT(check.outputs); ++i) {
    if (check.outputs[i]) pull(check.outputs[i]->reference);
  }
  check.expect(check.test);

  const fp8rt_run* planned = new_plan();
  check.call(check.test, false, planned);
  note("plan: %s", explain(planned));
  fp8rt_run in_workspace = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&in_workspace, planned);
  check.call(check.test, false, &in_workspace);
  pull(workspace);
  for (int i = 0; i < COUNT(check.outputs); ++i) expect_follows(check.outputs[i]);

  note("in a graph");
  const fp8rt_run* run = new_stream();
  fp8rt_graph* graph = begin_graph(run);
  check.call(check.test, false, run);
  OK(fp8rt_graph_end, graph);
  replay_and_expect(check, graph, run);
  if (freeze_delayed(check)) replay_and_expect(check, graph, run);
}

void compare_real(Differences* differences, const Matrix* matrix, int64_t row, int64_t col,
                  double expected, double error) {
  const double got = get(matrix, row, col);
  const bool is_finite = isfinite(decode(matrix->dtype, encode(matrix->dtype, (float)expected)));
  if (is_finite
          ? fabs(got - expected) <= error + spacing_at(matrix->dtype, fabs(expected) + error) / 2
          : !isfinite(got)) {
    return;
  }
  add_difference(differences, row, col, got, expected);
}

Matrix* new_input(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols, bool random) {
  Matrix* matrix =
      new_matrix(name, dtype, rows, cols, random ? random_input_layout() : (Layout){kAligned});
  fill_normal(matrix, 1.5F);
  return matrix;
}

void sprinkle_nan_and_infinity(Matrix* matrix) {
  static const float kOdd[] = {NAN, INFINITY, -INFINITY};
  for (int i = 0; i < COUNT(kOdd); ++i) {
    set(matrix, random_between(0, matrix->rows - 1), random_between(0, matrix->cols - 1), kOdd[i]);
  }
  push(matrix);
}

fp8rt_tensor* tensor_of(const Matrix* matrix) { return matrix ? matrix->tensor : NULL; }
