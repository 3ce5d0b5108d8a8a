// The scalers' state machine, against the oracle's model of it.
#include <math.h>

#include "support/scaler.h"

static Matrix* random_step_input(void) {
  Matrix* x = new_matrix("x", FP8RT_FLOAT32, 3, 20, (Layout){kAligned});
  fill_normal(x, one_in(8) ? 0 : ldexpf(1, (int)random_between(-30, 30)));
  return x;
}

static void quantize_or_observe(Scaler* scaler) {
  Quantizing call = {random_step_input()};
  if (!one_in(4)) call.out = new_output(scaler, call.x->rows, call.x->cols, FP8RT_BLOCK_TENSOR);
  if (one_in(4)) call.amax = random_amaxes(1, 1, 100);
  check_quantize(scaler, call);
}

static void update_with_supplied_amax(Scaler* scaler) {
  const Matrix* amax = random_amaxes(1, 1, 100);
  note("update with it");
  OK(fp8rt_scaler_update, scaler->handle, amax->tensor, NULL);
  model_update(&scaler->model, get(amax, 0, 0));
}

static void reset(Scaler* scaler) {
  note("reset");
  OK(fp8rt_scaler_reset, scaler->handle, NULL);
  model_reset(&scaler->model);
}

static void initialize(Scaler* scaler) {
  note("initialize");
  OK(fp8rt_scaler_initialize, scaler->handle, NULL);
  model_reset(&scaler->model);
  scaler->model.frozen = false;
}

static void go_on_from_a_save(Scaler* scaler) {
  const Saved saved = save(scaler);
  if (one_in(2)) {
    note("save and load");
    OK(fp8rt_scaler_load, context, saved.bytes, saved.size, &scaler->handle);
    own_scaler(scaler->handle);
  } else {
    note("save, initialize and restore");
    OK(fp8rt_scaler_initialize, scaler->handle, NULL);
    OK(fp8rt_scaler_restore, scaler->handle, saved.bytes, saved.size, NULL);
  }
}

static void toggle_frozen(Scaler* scaler) { freeze(scaler, !scaler->model.frozen && one_in(2)); }

static void take_random_step(Scaler* scaler) {
  static const struct {
    int weight;
    void (*take)(Scaler*);
  } kSteps[] = {{12, quantize_or_observe}, {8, update}, {4, update_with_supplied_amax},
                {4, toggle_frozen},        {1, reset},  {1, initialize},
                {2, go_on_from_a_save}};
  int64_t total = 0;
  for (int i = 0; i < COUNT(kSteps); ++i) total += kSteps[i].weight;
  int64_t draw = random_between(1, total);
  int chosen = 0;
  for (; draw > kSteps[chosen].weight; ++chosen) draw -= kSteps[chosen].weight;
  kSteps[chosen].take(scaler);
}

TEST(scalers, random_histories_follow_the_model) {
  static const fp8rt_scaling kScalings[] = {FP8RT_SCALING_DELAYED, FP8RT_SCALING_STATIC,
                                            FP8RT_SCALING_DELAYED, FP8RT_SCALING_DYNAMIC,
                                            FP8RT_SCALING_DELAYED};
  for (int i = 0; i < sized(30, 5); ++i) {
    Scaler* scaler = new_scaler(random_scaler_desc(kScalings[i % 5], kFp8Formats[i % 4]));
    expect_state(scaler);
    for (int step = 0; step < sized(50, 25); ++step) {
      take_random_step(scaler);
      expect_state(scaler);
    }
    end_case();
  }
}

// Writes the history directly, since a million updates would take too long.
TEST(scalers, long_histories_shift_and_forget_their_oldest_entry) {
  const int lengths[] = {31, 256, 257, 1024, 4099, (int)sized(1 << 20, 9000)};
  for (int i = 0; i < COUNT(lengths); ++i) {
    Scaler* scaler = new_scaler(delayed_desc(FP8RT_E5M2, lengths[i]));
    Model* model = &scaler->model;
    for (int j = 0; j < lengths[i]; ++j) model->history[j] = 1 + random_uniform();
    model->history[lengths[i] - 1] = 1000;
    model->history[lengths[i] - 2] = 100;
    const Grid state = new_grid(1, FP8RT_STATE_HISTORY + lengths[i]);
    model_state(model, state.at);
    fp8rt_tensor* view = NULL;
    OK(fp8rt_scaler_view_state, scaler->handle, &view);
    OK(fp8rt_tensor_upload, own_tensor(view), state.at, (uint64_t)state.cols * sizeof(float), NULL);
    for (int step = 0; step < 3; ++step) {
      check_quantize(scaler, (Quantizing){matrix_of("x", FP8RT_FLOAT32, 1, 1, (float[]){0.5F})});
      update(scaler);
      expect_state(scaler);
    }
    end_case();
  }
}

TEST(scalers, an_infinity_stays_visible_and_out_of_the_history) {
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 4));
  const Quantized* out = quantize(
      scaler, matrix_of("x", FP8RT_FLOAT32, 1, 3, (float[]){1, INFINITY, 2}), FP8RT_BLOCK_TENSOR);
  update(scaler);
  expect_codes(out->codes, (uint8_t[]){0x76, 0x7F, 0x7E});
  EXPECT(read_state(scaler)[FP8RT_STATE_HISTORY] == 2);
}

TEST(scalers, tiny_gradients_survive_the_first_step) {
  const Matrix* x = matrix_of("x", FP8RT_FLOAT32, 1, 3, (float[]){1e-8F, -2e-8F, 3e-9F});
  const Quantized* out = quantize(new_scaler(delayed_desc(FP8RT_E5M2, 0)), x, FP8RT_BLOCK_TENSOR);
  FOR_EACH_ELEMENT(out->codes, row, col) EXPECT(get(out->codes, row, col) != 0);
}

TEST(scalers, describe_fills_in_the_default_history) {
  fp8rt_scaler_desc given = delayed_desc(FP8RT_E5M2FNUZ, 0);
  given.margin = 3;
  given.algorithm = FP8RT_ALGORITHM_MOST_RECENT;
  fp8rt_scaler_desc desc = SIZED(fp8rt_scaler_desc);
  OK(fp8rt_scaler_describe, new_scaler(given)->handle, &desc);
  EXPECT(desc.scaling == FP8RT_SCALING_DELAYED && desc.format == FP8RT_E5M2FNUZ);
  EXPECT(desc.history == 1024 && desc.margin == 3 && desc.algorithm == given.algorithm);
}

static Scaler* wrap_scaler(fp8rt_scaler_desc desc, uint64_t address) {
  Scaler* scaler = new_scaler(desc);
  OK(fp8rt_scaler_wrap, context, &desc, address, &scaler->handle);
  own_scaler(scaler->handle);
  return scaler;
}

static Matrix* new_state(int history) {
  return new_matrix("state", FP8RT_FLOAT32, 1, FP8RT_STATE_HISTORY + history,
                    (Layout){kDense, .offset = 1});
}

TEST(scalers, the_callers_state_is_all_there_is) {
  enum { kHistory = 5 };
  Matrix* state = new_state(kHistory);
  FOR_EACH_ELEMENT(state, row, col) set(state, row, col, 0);
  push(state);
  Scaler* scaler = wrap_scaler(delayed_desc(FP8RT_E4M3FN, kHistory), state->address);
  for (int step = 0; step < 8; ++step) {
    quantize(scaler, random_step_input(), FP8RT_BLOCK_TENSOR);
    if (step % 3 != 0) update(scaler);

    // A pure function gets its state at another address on every call.
    Matrix* moved = new_state(kHistory);
    OK(fp8rt_copy, state->tensor, moved->tensor, NULL);
    OK(fp8rt_scaler_set_address, scaler->handle, moved->address);
    pull(state);
    fill_poison(state);
    state = moved;
    expect_state(scaler);
  }
}

TEST(scalers, initialize_overwrites_whatever_the_memory_held) {
  const fp8rt_scaler_desc descs[] = {dynamic_desc(FP8RT_E4M3FN), delayed_desc(FP8RT_E4M3FN, 700),
                                     static_desc(FP8RT_E4M3FN, 0.3F)};
  for (int i = 0; i < COUNT(descs); ++i) {
    Matrix* state = new_state(descs[i].history);
    Scaler* scaler = wrap_scaler(descs[i], state->address);
    initialize(scaler);
    expect_state(scaler);
    pull(state);
    quantize(scaler, random_step_input(), FP8RT_BLOCK_TENSOR);
    end_case();
  }
}

TEST(scalers, a_static_scaler_over_zeroed_state_has_its_descriptions_scale) {
  const Matrix* state = matrix_of("state", FP8RT_FLOAT32, 1, FP8RT_STATE_HISTORY, (float[4]){0});
  Scaler* scaler = wrap_scaler(static_desc(FP8RT_E4M3FN, 0.25F), state->address);
  const Quantized* q =
      quantize(scaler, matrix_of("x", FP8RT_FLOAT32, 1, 2, (float[]){3, 4}), FP8RT_BLOCK_TENSOR);

  Quantized* square = new_output(scaler, 1, 1, FP8RT_BLOCK_TENSOR);
  OK(fp8rt_matmul, q->tensor, transposed_view(q->tensor), square->tensor,
     &SIZED(fp8rt_matmul_options, .out_scaler = scaler->handle), NULL);
  const Matrix* exact = matrix_of("exact", FP8RT_FLOAT32, 1, 1, (float[]){25});
  expect_quantized(scaler, (Quantizing){exact, square});

  const Saved saved = save(scaler);
  OK(fp8rt_scaler_restore, scaler->handle, saved.bytes, saved.size, NULL);
  expect_state(scaler);
}

TEST(scalers, a_dynamic_scaler_needs_no_state) {
  Scaler* scaler = wrap_scaler(dynamic_desc(FP8RT_E4M3FN), 0);
  quantize(scaler, random_step_input(), FP8RT_BLOCK_TENSOR);
  quantize(scaler, random_step_input(), FP8RT_BLOCK_ROW);
}
