// A layer's refusals name their cause and change nothing.
#include "support/layer.h"

static Layer* small_layer(void) {
  return new_layer((LayerSpec){5, 6, 7, .input_scaler = delayed_desc(FP8RT_E4M3FN, 4),
                               .gradient_scaler = delayed_desc(FP8RT_E5M2, 4)});
}

static fp8rt_tensor* fp8(fp8rt_dtype format, int64_t rows, int64_t cols, fp8rt_block block) {
  return create_tensor(
      SIZED(fp8rt_tensor_desc, .dtype = format, .rows = rows, .cols = cols, .block = block));
}

static void expect_untouched(const Layer* layer) {
  const Matrix* outputs[] = {layer->y,         layer->grad_x,         layer->grad_weight,
                             layer->grad_bias, layer->x.saved->codes, layer->w.saved->codes};
  for (int i = 0; i < COUNT(outputs); ++i) expect_unchanged(outputs[i]);
  expect_state(layer->x.scaler);
  expect_state(layer->g.scaler);
}

TEST(bad_layers, forward) {
  const Layer* layer = small_layer();
  const fp8rt_linear_options* options = &layer->options;
  fp8rt_tensor* x = layer->x.values->tensor;
  fp8rt_tensor* w = layer->w.values->tensor;
  fp8rt_tensor* y = layer->y->tensor;
  fp8rt_tensor* saved_x = layer->x.saved->tensor;
  fp8rt_tensor* saved_w = layer->w.saved->tensor;
#define FORWARD(status, words, ...) REFUSED(status, words, fp8rt_linear_forward, __VA_ARGS__, NULL)
  FORWARD(FP8RT_INVALID, "weight is NULL", x, NULL, NULL, y, NULL, NULL, options);
  FORWARD(FP8RT_INVALID, "5x7|7x6|[N, K]", x, transposed_view(w), NULL, y, NULL, NULL, options);
  FORWARD(FP8RT_INVALID, "saved_input|x is already e4m3fn", layer->x.plain->tensor, w, NULL, y,
          saved_x, NULL, options);
  FORWARD(FP8RT_INVALID, "bias is 5x7|1x6", x, w, x, y, NULL, NULL, options);
  FORWARD(FP8RT_INVALID, "y is 5x7|5x6", x, w, NULL, layer->grad_x->tensor, NULL, NULL, options);
  FORWARD(FP8RT_INVALID, "saved_weight is 7x5|7x6", x, w, NULL, y, saved_x, saved_x, options);
  FORWARD(FP8RT_INVALID, "saved_input is e5m2|e4m3fn", x, w, NULL, y,
          fp8(FP8RT_E5M2, 7, 5, FP8RT_BLOCK_TENSOR), saved_w, options);
  FORWARD(FP8RT_INVALID, "saved_weight|already", x, layer->w.plain->tensor, NULL, y, saved_x,
          saved_w, options);
  FORWARD(FP8RT_UNSUPPORTED, "weight has column blocks", x,
          fp8(FP8RT_E4M3FN, 6, 7, FP8RT_BLOCK_COLUMN), NULL, y, NULL, NULL, options);
  FORWARD(FP8RT_UNSUPPORTED, "weight is e4m3fnuz|input_scaler is e4m3fn", x,
          fp8(FP8RT_E4M3FNUZ, 6, 7, FP8RT_BLOCK_TENSOR), NULL, y, NULL, NULL, options);

  fp8rt_linear_options other = *options;
  other.recipe = FP8RT_RECIPE_ROW;
  FORWARD(FP8RT_UNSUPPORTED, "input_scaler is delayed|tensor recipe", x, w, NULL, y, NULL, NULL,
          &other);
  other.recipe = 4;
  FORWARD(FP8RT_INVALID, "recipe|4", x, w, NULL, y, NULL, NULL, &other);
  const fp8rt_run cramped =
      SIZED(fp8rt_run, .workspace = describe(new_buffer(8)).address, .workspace_bytes = 8);
  INVALID("workspace has 8", fp8rt_linear_forward, x, w, NULL, y, saved_x, saved_w, options,
          &cramped);
  expect_untouched(layer);
}

TEST(bad_layers, backward) {
  const Layer* layer = small_layer();
  fp8rt_tensor* g = layer->g.values->tensor;
  fp8rt_tensor* saved_x = layer->x.saved->tensor;
  fp8rt_tensor* saved_w = layer->w.saved->tensor;
  fp8rt_tensor* dx = layer->grad_x->tensor;
  fp8rt_tensor* dw = layer->grad_weight->tensor;
  fp8rt_tensor* db = layer->grad_bias->tensor;
#define BACKWARD(status, words, ...) \
  REFUSED(status, words, fp8rt_linear_backward, __VA_ARGS__, &layer->options, NULL)
  BACKWARD(FP8RT_INVALID, "grad_x|saved_weight|NULL", g, saved_x, NULL, dx, dw, db);
  BACKWARD(FP8RT_INVALID, "grad_weight|saved_input|NULL", g, NULL, saved_w, dx, dw, db);
  // NOLINTNEXTLINE(readability-suspicious-call-argument): that is the mistake under test.
  BACKWARD(FP8RT_INVALID, "saved_weight is 7x5|7x6", g, saved_w, saved_x, dx, dw, db);
  BACKWARD(FP8RT_INVALID, "saved_weight is bfloat16", g, NULL,
           transposed_view(layer->w.values->tensor), dx, NULL, NULL);
  BACKWARD(FP8RT_INVALID, "grad_weight is 7x6|6x7", g, saved_x, saved_w, dx, transposed_view(dw),
           db);
  BACKWARD(FP8RT_INVALID, "grad_bias is 6x1|1x6", g, saved_x, saved_w, dx, dw, transposed_view(db));
  BACKWARD(FP8RT_INVALID, "both|K rows", g, fp8(FP8RT_E4M3FN, 6, 5, FP8RT_BLOCK_TENSOR), saved_w,
           dx, new_matrix("dw", FP8RT_FLOAT32, 6, 6, (Layout){kDense})->tensor, db);
  BACKWARD(FP8RT_UNSUPPORTED, "saved_weight has 128x1", g, NULL,
           fp8(FP8RT_E4M3FN, 7, 6, FP8RT_BLOCK_128X1), dx, NULL, NULL);
  BACKWARD(FP8RT_UNSUPPORTED, "saved_input has column", g,
           fp8(FP8RT_E4M3FN, 7, 5, FP8RT_BLOCK_COLUMN), NULL, NULL, dw, NULL);
  fp8rt_tensor* first_row = NULL;
  OK(fp8rt_tensor_view_rows, g, 0, 1, &first_row);
  BACKWARD(FP8RT_INVALID, "grad_bias overlaps grad_y", g, saved_x, saved_w, dx, dw,
           own_tensor(first_row));
  expect_untouched(layer);
}
