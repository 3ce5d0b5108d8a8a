#include "scaler.h"

#include <math.h>

enum { kDefaultHistory = 1024 };

fp8rt_scaler_desc dynamic_desc(fp8rt_dtype format) {
  return SIZED(fp8rt_scaler_desc, .format = format);
}

fp8rt_scaler_desc delayed_desc(fp8rt_dtype format, int history) {
  return SIZED(fp8rt_scaler_desc, .scaling = FP8RT_SCALING_DELAYED, .format = format,
               .history = history);
}

fp8rt_scaler_desc static_desc(fp8rt_dtype format, float scale) {
  return SIZED(fp8rt_scaler_desc, .scaling = FP8RT_SCALING_STATIC, .format = format,
               .scale = scale);
}

fp8rt_scaler_desc random_scaler_desc(fp8rt_scaling scaling, fp8rt_dtype format) {
  static const int kHistories[] = {1, 2, 3, 5, 33, 0, 1025};
  fp8rt_scaler_desc desc = SIZED(fp8rt_scaler_desc, .scaling = scaling, .format = format);
  if (scaling == FP8RT_SCALING_STATIC) {
    desc.scale = (0.5F + 8 * random_uniform()) / largest_value(format);
    desc.overflow = one_in(2) ? FP8RT_OVERFLOW_NAN : FP8RT_OVERFLOW_SATURATE;
    return desc;
  }
  desc.margin = one_in(2) ? 0 : (int32_t)random_between(1, 16);
  desc.power_of_two = one_in(3);
  if (scaling == FP8RT_SCALING_DELAYED) {
    desc.history = PICK(kHistories);
    desc.algorithm = one_in(3) ? FP8RT_ALGORITHM_MOST_RECENT : FP8RT_ALGORITHM_MAX;
  }
  return desc;
}

Scaler* new_scaler(fp8rt_scaler_desc desc) {
  static const char* const kNames[] = {"dynamic", "delayed", "static"};
  note("scaler: %s %s, margin %d, power_of_two %d, history %d, algorithm %d, overflow %d, scale %a",
       kNames[desc.scaling], dtype_name(desc.format), desc.margin, desc.power_of_two, desc.history,
       desc.algorithm, desc.overflow, desc.scale);
  Scaler* scaler = allocate(1, sizeof *scaler);
  OK(fp8rt_scaler_create, context, &desc, &scaler->handle);
  own_scaler(scaler->handle);
  if (desc.scaling == FP8RT_SCALING_DELAYED && desc.history == 0) desc.history = kDefaultHistory;
  scaler->model = (Model){desc, allocate(desc.history, sizeof(float))};
  return scaler;
}

fp8rt_group* new_group(Scaler* const* scalers, int count) {
  fp8rt_scaler** handles = (fp8rt_scaler**)allocate(count, sizeof(fp8rt_scaler*));
  for (int i = 0; i < count; ++i) handles[i] = scalers[i]->handle;
  fp8rt_group* group = NULL;
  OK(fp8rt_group_create, context, handles, count, &group);
  return own_group(group);
}

static int state_length(const Scaler* scaler) {
  return FP8RT_STATE_HISTORY + scaler->model.desc.history;
}

float* read_state(const Scaler* scaler) {
  fp8rt_tensor* view = NULL;
  OK(fp8rt_scaler_view_state, scaler->handle, &view);
  float* state = allocate(state_length(scaler), sizeof(float));
  OK(fp8rt_tensor_download, own_tensor(view), state, state_length(scaler) * sizeof(float), NULL);
  destroy_now(view);
  return state;
}

void expect_state(const Scaler* scaler) {
  const float* state = read_state(scaler);
  float* expected = allocate(state_length(scaler), sizeof(float));
  model_state(&scaler->model, expected);
  Differences differences = {"the state (scale, multiplier, pending, frozen, history)"};
  for (int i = 0; i < state_length(scaler); ++i) {
    if (encode(FP8RT_FLOAT32, state[i]) != encode(FP8RT_FLOAT32, expected[i])) {
      add_difference(&differences, 0, i, state[i], expected[i]);
    }
  }
  report_differences(&differences, state_length(scaler));
}

void update(Scaler* scaler) {
  note("update");
  OK(fp8rt_scaler_update, scaler->handle, NULL, NULL);
  model_update(&scaler->model, scaler->model.pending);
}

void freeze(Scaler* scaler, bool frozen) {
  note("freeze %d", frozen);
  OK(fp8rt_scaler_freeze, scaler->handle, frozen, NULL);
  scaler->model.frozen = frozen;
}

Saved save(const Scaler* scaler) {
  Saved saved = {NULL};
  OK(fp8rt_scaler_save, scaler->handle, NULL, 0, &saved.size, NULL);
  saved.bytes = allocate((int64_t)saved.size, 1);
  OK(fp8rt_scaler_save, scaler->handle, saved.bytes, saved.size, &saved.size, NULL);
  return saved;
}

void run_quantize(const Scaler* scaler, Quantizing call, const fp8rt_run* run) {
  const fp8rt_quantize_options options =
      SIZED(fp8rt_quantize_options, .amax = call.amax ? call.amax->tensor : NULL,
            .amax_transposed = call.amax_transposed ? call.amax_transposed->tensor : NULL,
            .config = call.config);
  OK(fp8rt_quantize, scaler->handle, call.x->tensor, call.out ? call.out->tensor : NULL,
     call.out_transposed ? call.out_transposed->tensor : NULL, &options, run);
}

static Grid own_amaxes(Grid x, fp8rt_block block) {
  const Grid amaxes = new_block_grid(x.rows, x.cols, block);
  oracle_amax(x, block, amaxes);
  return amaxes;
}

// `supplied` is empty where the tensor's own amaxes count.
static void expect_output(Model* model, Grid x, Grid supplied, Quantized* out) {
  uint8_t* codes = allocate(x.rows * x.cols, 1);
  const Grid scales = new_block_grid(x.rows, x.cols, out->block);
  model_quantize(model, x, out->block, supplied.at ? supplied : own_amaxes(x, out->block), codes,
                 scales);
  pull_quantized(out);
  expect_values(out->scales, scales);
  expect_codes(out->codes, codes);
}

void expect_quantized(Scaler* scaler, Quantizing call) {
  const Grid none = {0};
  const Grid x = values_of(call.x);
  Grid supplied = call.amax ? values_of(call.amax) : none;
  if (call.out) expect_output(&scaler->model, x, supplied, call.out);
  if (call.out_transposed) {
    const fp8rt_block block = call.out_transposed->block;
    if (block != transposed_block(block)) {
      supplied = call.amax_transposed ? values_of(call.amax_transposed) : none;
    } else if (supplied.at) {
      supplied = transposed_grid(supplied);
    }
    expect_output(&scaler->model, transposed_grid(x), supplied, call.out_transposed);
  }
  if (!call.out && !call.out_transposed) {
    model_observe(&scaler->model,
                  supplied.at ? supplied.at[0] : own_amaxes(x, FP8RT_BLOCK_TENSOR).at[0]);
  }
}

void check_quantize(Scaler* scaler, Quantizing call) {
  const fp8rt_run* planned = new_plan();
  run_quantize(scaler, call, planned);
  note("quantize: %s", explain(planned));
  run_quantize(scaler, call, NULL);
  expect_quantized(scaler, call);
  expect_unchanged(call.x);
}

Quantized* new_output(const Scaler* scaler, int64_t rows, int64_t cols, fp8rt_block block) {
  return new_quantized("out", scaler->model.desc.format, rows, cols, block, (Layout){kAligned},
                       (Layout){kDense});
}

Quantized* quantize(Scaler* scaler, const Matrix* x, fp8rt_block block) {
  Quantized* out = new_output(scaler, x->rows, x->cols, block);
  check_quantize(scaler, (Quantizing){x, out});
  return out;
}

Matrix* random_amaxes(int64_t rows, int64_t cols, float magnitude) {
  static const float kOdd[] = {0, -0.0F, -3, NAN, INFINITY, -INFINITY, 1e-42F, 3e38F};
  Matrix* amaxes = new_matrix("amaxes", FP8RT_FLOAT32, rows, cols, random_input_layout());
  FOR_EACH_ELEMENT(amaxes, row, col) {
    set(amaxes, row, col, one_in(5) ? PICK(kOdd) : magnitude * (0.5F + 6 * random_uniform()));
  }
  push(amaxes);
  if (rows * cols == 1) note("the supplied amax is %.9g", get(amaxes, 0, 0));
  return amaxes;
}
