// Activations, plain and gated, forward and backward.
#include <math.h>

#include "support/output.h"

typedef enum { kPlain, kGated, kPacked } Gating;

typedef struct {
  int64_t rows, cols;
  OutputSpec y, gradients;  // Backward writes y too if it `recomputes`.
  fp8rt_activation activation;
  Gating gating;
  fp8rt_dtype dtype;  // Default: bfloat16.
  float clamp;
  bool recomputes, random_layouts;
} ActivationSpec;

typedef struct {
  ActivationSpec spec;
  fp8rt_activation_options options;
  Matrix *x, *up, *grad_y;
  Output *y, *grad_x, *grad_up, *y_again;
} Activation;

static Activation* new_activation(ActivationSpec spec) {
  if (!spec.dtype) spec.dtype = FP8RT_BFLOAT16;
  note("activation %d, gating %d, clamp %g", spec.activation, spec.gating, spec.clamp);
  Activation* a = allocate(1, sizeof *a);
  a->spec = spec;
  a->options = SIZED(fp8rt_activation_options, spec.activation, spec.clamp, spec.gating == kPacked);
  a->x = new_input("x", spec.dtype, spec.rows, spec.cols * (1 + a->options.packed),
                   spec.random_layouts);
  a->grad_y = new_input("grad_y", spec.dtype, spec.rows, spec.cols, spec.random_layouts);
  a->y = new_result_output("y", a->grad_y, spec.y, false);
  a->grad_x = new_result_output("grad_x", a->x, spec.gradients, true);
  if (spec.recomputes) a->y_again = new_result_output("y", a->grad_y, spec.y, false);
  if (spec.gating == kGated) {
    a->up = new_input("up", spec.dtype, spec.rows, spec.cols, spec.random_layouts);
    a->grad_up = new_result_output("grad_up", a->up, spec.gradients, true);
  }
  return a;
}

// ---- The oracle

typedef struct {
  Point point;
  double up;
  double error;  // Of the point's value, as docs/numerics.md says.
  bool x_is_clamped, up_is_clamped;
} Element;

static Element element_at(const Activation* a, int64_t row, int64_t col) {
  const ActivationSpec* spec = &a->spec;
  const double limit = decode(spec->dtype, encode(spec->dtype, spec->clamp));
  double x = get(a->x, row, col);
  Element element = {.up = 1, .x_is_clamped = spec->clamp != 0 && x > spec->clamp};
  if (spec->gating != kPlain) {
    element.up = a->up ? get(a->up, row, col) : get(a->x, row, spec->cols + col);
    element.up_is_clamped = spec->clamp != 0 && fabs(element.up) > spec->clamp;
  }
  if (element.x_is_clamped) x = limit;
  if (element.up_is_clamped) element.up = copysign(limit, element.up);
  element.point = oracle_activation(spec->activation, x);
  // The last term is for float32's underflow.
  element.error = 1e-5 * fabs(element.point.value) + (isfinite(x) ? 1e-12 * fabs(x) : 0) + 0x1p-149;
  return element;
}

static void expect_activated(void* test) {
  const Activation* a = test;
  Differences differences = {"y"};
  FOR_EACH_ELEMENT(a->grad_y, row, col) {
    const Element e = element_at(a, row, col);
    compare_real(&differences, a->y->reference, row, col, e.point.value * e.up,
                 e.error * fabs(e.up));
  }
  report_differences(&differences, a->spec.rows * a->spec.cols);
}

static void expect_differentiated(void* test) {
  const Activation* a = test;
  Differences of_x = {"grad_x"};
  Differences of_up = {"grad_up"};
  FOR_EACH_ELEMENT(a->grad_y, row, col) {
    const Element e = element_at(a, row, col);
    const double grad = get(a->grad_y, row, col);
    compare_real(&of_x, a->grad_x->reference, row, col,
                 e.x_is_clamped ? 0 : grad * e.up * e.point.slope,
                 e.x_is_clamped ? 0 : 1e-5 * fabs(grad * e.up) * fmax(1, fabs(e.point.slope)));
    if (a->spec.gating == kPlain) continue;
    compare_real(&of_up, (a->grad_up ? a->grad_up : a->grad_x)->reference, row,
                 a->grad_up ? col : a->spec.cols + col, e.up_is_clamped ? 0 : grad * e.point.value,
                 e.up_is_clamped ? 0 : e.error * fabs(grad));
  }
  report_differences(&of_x, a->spec.rows * a->spec.cols);
  report_differences(&of_up, a->spec.rows * a->spec.cols);
  if (a->y_again) expect_values(a->y_again->reference, values_of(a->y->reference));
}

// ---- Calls

static void activate(void* test, bool reference, const fp8rt_run* run) {
  const Activation* a = test;
  OK(fp8rt_activation_forward, a->x->tensor, tensor_of(a->up), form_of(a->y, reference),
     &a->options, run);
}

static void differentiate(void* test, bool reference, const fp8rt_run* run) {
  const Activation* a = test;
  OK(fp8rt_activation_backward, a->grad_y->tensor, a->x->tensor, tensor_of(a->up),
     form_of(a->grad_x, reference), form_of(a->grad_up, reference), form_of(a->y_again, reference),
     &a->options, run);
}

static void check_activation(Activation* a) {
  check_outputs((OutputCheck){a, activate, expect_activated, {a->y}});
  check_outputs(
      (OutputCheck){a, differentiate, expect_differentiated, {a->grad_x, a->grad_up, a->y_again}});
  expect_unchanged(a->x);
}

static ActivationSpec random_activation_spec(int64_t rows, int64_t cols, OutputSpec output) {
  return (ActivationSpec){rows,
                          cols,
                          output,
                          output,
                          (fp8rt_activation)random_between(0, FP8RT_ACTIVATION_RELU_SQUARED),
                          (Gating)random_between(kPlain, kPacked),
                          .clamp = one_in(3) ? 1.3F : 0,
                          .recomputes = !one_in(3)};
}

TEST(activation, over_the_whole_range_of_float32) {
  for (int kind = 0; kind <= FP8RT_ACTIVATION_RELU_SQUARED; ++kind) {
    Activation* a = new_activation(
        (ActivationSpec){sized(256, 32), 256, {kValues}, {kValues}, kind, .dtype = FP8RT_FLOAT32});
    FOR_EACH_ELEMENT(a->x, row, col) {
      set_bits(a->x, row, col, (uint32_t)((row * 256 + col) * (256 / a->spec.rows)) << 16);
      set(a->grad_y, row, col, -1);
    }
    push(a->x);
    push(a->grad_y);
    check_activation(a);
    end_case();
  }
}

TEST(activation, no_path_drops_the_clamp) {
  for (int i = 0; i < COUNT(kOutputSpecs); ++i) {
    Activation* a = new_activation((ActivationSpec){3, i % 5 == 4 ? 13 : 136, kOutputSpecs[i],
                                                    kOutputSpecs[i], FP8RT_ACTIVATION_SILU, kGated,
                                                    .clamp = 10, .recomputes = true});
    set(a->x, 1, 5, 50);
    set(a->up, 1, 5, -50);
    push(a->x);
    push(a->up);
    check_activation(a);
    EXPECT(get(a->y->reference, 1, 5) == -100);  // silu(10) * -10 is -99.995.
    EXPECT(get(a->grad_x->reference, 1, 5) == 0 && get(a->grad_up->reference, 1, 5) == 0);
    end_case();
  }
}

TEST(activation, aligned_rows_of_real_widths) {
  static const int64_t kWidths[] = {8960, 64, 1536, 256, 8, 3584, 18944, 768, 128, 14336, 28672};
  for (int i = 0; i < sized(44, 13); ++i) {
    const int64_t cols = kWidths[i % COUNT(kWidths)];
    const int64_t rows = 2 + random_between(0, sized(60000, 6000) / cols);
    check_activation(
        new_activation(random_activation_spec(rows, cols, kOutputSpecs[i % COUNT(kOutputSpecs)])));
    end_case();
  }
}

TEST(activation, several_tiles_each_way_under_every_scale) {
  for (int i = 0; i < 2 * COUNT(kOutputSpecs); ++i) {
    const bool packed = i % 2;
    ActivationSpec spec = random_activation_spec(sized(300, 131), packed ? 256 : sized(392, 136),
                                                 kOutputSpecs[i / 2]);
    spec.gating = packed ? kPacked : kGated;
    spec.recomputes = i % 3 != 2;
    check_activation(new_activation(spec));
    end_case();
  }
}

TEST(activation, blocks_that_measure_several_rows_or_tiles_in_turn) {
  check_activation(
      new_activation((ActivationSpec){sized(1100, 520), 1032, kOutputSpecs[2], kOutputSpecs[2]}));
  end_case();
  check_activation(
      new_activation((ActivationSpec){128 * 512 + 9, 8, kOutputSpecs[6], kOutputSpecs[6]}));
}

TEST(activation, any_size_layout_and_scaler) {
  for (int i = 0; i < sized(80, 10); ++i) {
    ActivationSpec spec =
        random_activation_spec(random_size(sized(200, 40)), random_size(400), random_output_spec());
    spec.gradients = random_output_spec();
    if (sized(true, i == 0)) spec.dtype = PICK(kFloatTypes);
    spec.random_layouts = i % 3 != 0;
    if (!spec.random_layouts) spec.cols = (spec.cols + 7) / 8 * 8;
    check_activation(new_activation(spec));
    end_case();
  }
}

TEST(activation, nan_and_infinity_reach_no_scale) {
  for (int i = 0; i < 10; ++i) {
    ActivationSpec spec = random_activation_spec(9, i < 8 ? 200 : 201, kOutputSpecs[i]);
    spec.activation = i % 5;
    Activation* a = new_activation(spec);
    sprinkle_nan_and_infinity(a->x);
    sprinkle_nan_and_infinity(a->up ? a->up : a->grad_y);
    check_activation(a);
    end_case();
  }
}

TEST(activation, no_rows_or_no_columns) {
  for (int i = 0; i < 14; ++i) {
    check_activation(
        new_activation(random_activation_spec(i % 2 ? 3 : 0, i % 2 ? 0 : 16, kOutputSpecs[i / 2])));
    end_case();
  }
}

TEST(activation, both_gradients_may_share_a_delayed_scaler) {
  Activation* a =
      new_activation((ActivationSpec){20, 72, {kValues}, kOutputSpecs[6], .gating = kGated});
  Scaler* shared = a->grad_x->scaler;
  a->grad_up->all.scaler = shared->handle;
  differentiate(a, true, NULL);
  for (int step = 0; step < 2; ++step) {
    differentiate(a, false, NULL);
    for (int i = 0; i < 2; ++i) {
      const Output* output = i ? a->grad_up : a->grad_x;
      pull(output->reference);
      expect_quantized(shared,
                       (Quantizing){output->reference, output->quantized, output->transposed});
    }
    expect_state(shared);
    update(shared);
  }
}

TEST(activation, a_replayed_delayed_scale_that_nobody_keeps_up_is_not_used) {
  Activation* a = new_activation(
      (ActivationSpec){2, 8, {kValues}, kOutputSpecs[2], FP8RT_ACTIVATION_RELU, kPacked});
  Matrix* scale = a->grad_x->quantized->scales;
  differentiate(a, false, NULL);
  OK(fp8rt_scaler_update, a->grad_x->scaler->handle, NULL, NULL);
  pull(scale);
  const float seeded = get(scale, 0, 0);
  FOR_EACH_ELEMENT(a->grad_y, row, col) set(a->grad_y, row, col, 4 * get(a->grad_y, row, col));
  push(a->grad_y);

  const fp8rt_run* run = new_stream();
  fp8rt_graph* graph = begin_graph(run);
  differentiate(a, false, run);
  OK(fp8rt_graph_end, graph);
  for (int replay = 1; replay <= 1025; ++replay) {
    OK(fp8rt_graph_launch, graph, run->stream);
    if (replay < 1024) continue;
    OK(fp8rt_synchronize, context, run->stream);
    pull(scale);
    EXPECT(get(scale, 0, 0) == (replay == 1024 ? seeded : 4 * seeded));
  }
}

TEST(activation, bad_activations_name_their_cause_and_change_nothing) {
  const Activation* a =
      new_activation((ActivationSpec){4, 7, {kValues}, {kValues}, .gating = kGated});
  const fp8rt_tensor* x = a->x->tensor;
  const fp8rt_tensor* up = a->up->tensor;
  const fp8rt_tensor* g = a->grad_y->tensor;
  const fp8rt_output* y = &a->y->all;
  const fp8rt_output* grad_x = &a->grad_x->all;
#define FORWARD(words, x, up, ...)                   \
  INVALID(words, fp8rt_activation_forward, x, up, y, \
          &SIZED(fp8rt_activation_options, __VA_ARGS__), NULL)
  FORWARD("activation|5", x, up, .activation = 5);
  FORWARD("clamp is -1", x, up, .clamp = -1);
  FORWARD("clamp", x, up, .clamp = NAN);
  FORWARD("up is 7x4|4x7", x, transposed_view(up), .packed = 0);
  FORWARD("up is set|packed", x, up, .packed = 1);
  FORWARD("x is 4x7|packed", x, NULL, .packed = 1);
  FORWARD("y->values is 4x7|7x2|half", transposed_view(x), NULL, .packed = 1);
  INVALID("grad_up is NULL", fp8rt_activation_backward, g, x, up, grad_x, NULL, NULL, NULL, NULL);
  INVALID("up is NULL", fp8rt_activation_backward, g, x, NULL, grad_x, y, NULL, NULL, NULL);
  INVALID("grad_x is NULL", fp8rt_activation_backward, g, x, NULL, NULL, NULL, y, NULL, NULL);
  INVALID("grad_up->values overlaps grad_x->values", fp8rt_activation_backward, g, x, up, y, y,
          NULL, NULL, NULL);
  expect_unchanged(a->y->values);
  expect_unchanged(a->grad_x->values);
}
