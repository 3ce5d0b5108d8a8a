// Layers whose weight is quantized once, or exists only in FP8.
#include <math.h>

#include "support/layer.h"

static void forward_with(const Layer* layer, const Quantized* weight) {
  OK(fp8rt_linear_forward, layer->x.values->tensor, weight->tensor, layer->bias->tensor,
     layer->y->tensor, layer->x.saved->tensor, NULL, &layer->options, NULL);
}

TEST(layer_fp8_weight, one_quantized_weight_serves_many_microbatches) {
  for (int recipe = 0; recipe < 3; ++recipe) {
    Layer* layer = new_layer((LayerSpec){37, 200, 136, recipe, .accumulate = true});
    Quantized* weight = new_output(layer->w.twin, 200, 136, layer->w.block);
    run_quantize(layer->w.twin, (Quantizing){layer->w.values, weight, layer->w.saved}, NULL);
    for (int microbatch = 1; microbatch <= 3; ++microbatch) {
      fill_normal(layer->x.values, (float)microbatch);
      fill_normal(layer->g.values, 0.01F);
      forward_with(layer, weight);
      run_backward(layer, NULL);
      expect_forward(layer);
      expect_backward(layer);
    }
    end_case();
  }
}

static Quantized* frozen_weight(const Layer* layer, fp8rt_block block) {
  return quantize(new_scaler(dynamic_desc(layer->w.twin->model.desc.format)), layer->w.values,
                  block);
}

// The weight's transpose as the host sees it, with `scales` in place of its own.
static Quantized* as_transposed(const Quantized* weight, const Matrix* scales, fp8rt_block block) {
  Matrix* views = allocate(2, sizeof *views);
  views[0] = transposed_matrix(weight->codes);
  views[1] = transposed_matrix(scales);
  Quantized* transposed = allocate(1, sizeof *transposed);
  *transposed = (Quantized){&views[0], &views[1], block};
  return transposed;
}

static void input_gradient_through(const Layer* layer, const Quantized* weight) {
  OK(fp8rt_linear_backward, layer->g.values->tensor, NULL, transposed_view(weight->tensor),
     layer->grad_x->tensor, NULL, NULL, &layer->options, NULL);
}

TEST(layer_fp8_weight, a_frozen_weight_passes_input_gradients_under_any_recipe) {
  for (int i = 0; i < 6; ++i) {
    const Layer* layer = new_layer((LayerSpec){37, 200, 136, .recipe = i % 3});
    const Quantized* weight =
        frozen_weight(layer, i < 3 ? FP8RT_BLOCK_TENSOR : FP8RT_BLOCK_128X128);
    forward_with(layer, weight);
    expect_layer_product(quantize(layer->x.twin, layer->x.values, layer->x.block), weight, layer->y,
                         (Product){.bias = layer->bias});
    input_gradient_through(layer, weight);
    expect_layer_product(quantize(layer->g.twin, layer->g.values, layer->g.block),
                         as_transposed(weight, weight->scales, weight->block), layer->grad_x,
                         (Product){{0}});
    end_case();
  }
}

static void expect_folded_gradient(const Layer* layer, const Quantized* weight) {
  const Matrix* g = layer->g.values;
  Matrix* folded = new_matrix("folded", FP8RT_FLOAT32, g->rows, g->cols, (Layout){kAligned});
  FOR_EACH_ELEMENT(g, row, col) {
    set(folded, row, col, get(g, row, col) * get(weight->scales, col, 0));
  }
  push(folded);
  Scaler* dynamic = new_scaler(dynamic_desc(layer->g.twin->model.desc.format));
  const Matrix* one = matrix_of("one", FP8RT_FLOAT32, 1, 1, (const float[]){1});
  expect_layer_product(quantize(dynamic, folded, layer->g.block),
                       as_transposed(weight, one, FP8RT_BLOCK_TENSOR), layer->grad_x,
                       (Product){{0}});
}

TEST(layer_fp8_weight, row_scales_are_folded_into_the_gradient) {
  for (int i = 0; i < sized(12, 3); ++i) {
    const Layer* layer = new_layer(
        (LayerSpec){random_size(300), random_size(1500), random_size(200), .recipe = i % 3,
                    .in_type = PICK(kFloatTypes), .random_layouts = i >= 2});
    const Quantized* weight = frozen_weight(layer, FP8RT_BLOCK_ROW);
    input_gradient_through(layer, weight);
    expect_folded_gradient(layer, weight);
    end_case();
  }
}

// Teams that share a warp, one to a block, and rows of several segments.
TEST(layer_fp8_weight, row_scales_are_folded_into_aligned_rows_of_any_width) {
  static const int64_t kWidths[] = {72, 1544, 8328};
  for (int i = 0; i < COUNT(kWidths); ++i) {
    const fp8rt_dtype type = (fp8rt_dtype)sized(kFloatTypes[i], FP8RT_BFLOAT16);
    const Layer* layer =
        new_layer((LayerSpec){sized(37, 5), kWidths[i], 16, FP8RT_RECIPE_ROW, .in_type = type});
    set(layer->g.values, 1, 9, INFINITY);
    push(layer->g.values);
    const Quantized* weight = frozen_weight(layer, FP8RT_BLOCK_ROW);
    input_gradient_through(layer, weight);
    expect_folded_gradient(layer, weight);
    end_case();
  }
}

// Its scale of 1 is a million times the others, and would leave nothing of them in e4m3.
TEST(layer_fp8_weight, a_row_of_zeros_does_not_drown_the_folded_gradient) {
  const Layer* layer = new_layer((LayerSpec){37, 50, 600, FP8RT_RECIPE_ROW});
  Matrix* w = layer->w.values;
  fill_normal(w, 1e-4F);
  for (int64_t col = 0; col < w->cols; ++col) {
    set(w, 7, col, col % 2 ? -0.0F : 0);
    // This one only looks empty until its end.
    set(w, 20, col, col == w->cols - 1 ? 3e-4F : 0);
  }
  push(w);
  const Quantized* weight = frozen_weight(layer, FP8RT_BLOCK_ROW);
  input_gradient_through(layer, weight);
  EXPECT(get(weight->scales, 7, 0) == 1);
  set(weight->scales, 7, 0, 0);
  expect_folded_gradient(layer, weight);
}

TEST(layer_fp8_weight, a_folded_gradient_neither_uses_nor_feeds_a_delayed_scale) {
  Layer* layer =
      new_layer((LayerSpec){37, 200, 136, .gradient_scaler = delayed_desc(FP8RT_E5M2, 4)});
  check_step(layer);
  const Quantized* weight = frozen_weight(layer, FP8RT_BLOCK_ROW);
  input_gradient_through(layer, weight);
  expect_folded_gradient(layer, weight);
  expect_state(layer->g.scaler);
}
