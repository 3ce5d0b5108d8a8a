// Layers whose input or gradient is already FP8.
#include "support/layer.h"

TEST(layer_fp8_input, is_used_as_it_is_and_grad_x_can_be_added_to) {
  for (fp8rt_recipe recipe = FP8RT_RECIPE_TENSOR; recipe <= FP8RT_RECIPE_BLOCK; ++recipe) {
    LayerSpec spec = {37, 136, 150, recipe};
    if (recipe == FP8RT_RECIPE_TENSOR) {
      spec.input_scaler = delayed_desc(native_formats().e4m3, 4);
      spec.gradient_scaler = delayed_desc(native_formats().e5m2, 4);
    }
    Layer* layer = new_layer(spec);
    const LayerOperand* operands[] = {&layer->x, &layer->w, &layer->g};
    for (int i = 0; i < COUNT(operands); ++i) {
      const LayerOperand* operand = operands[i];
      check_quantize(operand->twin,
                     (Quantizing){operand->values, operand->plain, operand->transposed});
    }
    fp8rt_linear_options options = layer->options;
    options.grad_y_transposed = layer->g.transposed->tensor;
    options.accumulate_grad_x = 1;
    OK(fp8rt_linear_forward, layer->x.plain->tensor, layer->w.values->tensor, layer->bias->tensor,
       layer->y->tensor, NULL, layer->w.saved->tensor, &options, NULL);
    expect_layer_product(layer->x.plain, layer->w.plain, layer->y, (Product){.bias = layer->bias});

    fill_normal(layer->grad_x, 0.01F);
    const Grid before = values_of(layer->grad_x);
    OK(fp8rt_linear_backward, layer->g.plain->tensor, layer->x.transposed->tensor,
       layer->w.saved->tensor, layer->grad_x->tensor, layer->grad_weight->tensor, NULL, &options,
       NULL);
    expect_layer_product(layer->g.plain, layer->w.transposed, layer->grad_x,
                         (Product){.before = before});
    expect_layer_product(layer->g.transposed, layer->x.transposed, layer->grad_weight,
                         (Product){{0}});
    if (layer->x.scaler) expect_state(layer->x.scaler);
    if (layer->g.scaler) expect_state(layer->g.scaler);
    end_case();
  }
}

TEST(layer_fp8_input, refuses_what_needs_real_values) {
  const Layer* layer = new_layer((LayerSpec){5, 6, 7, FP8RT_RECIPE_ROW});
  const fp8rt_tensor* g = layer->g.plain->tensor;
  const fp8rt_tensor* saved_x = layer->x.saved->tensor;
  fp8rt_tensor* dx = layer->grad_x->tensor;
  fp8rt_tensor* dw = layer->grad_weight->tensor;
  fp8rt_linear_options options = layer->options;
#define BACKWARD(status, words, ...) \
  REFUSED(status, words, fp8rt_linear_backward, __VA_ARGS__, &options, NULL)
  BACKWARD(FP8RT_INVALID, "grad_bias|real", g, NULL, NULL, NULL, NULL, layer->grad_bias->tensor);
  BACKWARD(FP8RT_INVALID, "grad_y_transposed|real", g, saved_x, NULL, NULL, dw, NULL);
  BACKWARD(FP8RT_INVALID, "column blocks|real", g, NULL, transposed_view(layer->w.plain->tensor),
           dx, NULL, NULL);
  BACKWARD(FP8RT_UNSUPPORTED, "grad_y has column blocks",
           transposed_view(layer->g.transposed->tensor), NULL, layer->w.saved->tensor, dx, NULL,
           NULL);
  options.grad_y_transposed = g;
  BACKWARD(FP8RT_INVALID, "grad_y_transposed is 5x6|6x5", g, saved_x, NULL, NULL, dw, NULL);
  options.grad_y_transposed = transposed_view(g);
  BACKWARD(FP8RT_UNSUPPORTED, "grad_y_transposed has column blocks", g, saved_x, NULL, NULL, dw,
           NULL);
  // A caller from before the option has a shorter struct.
  options.struct_size = offsetof(fp8rt_linear_options, grad_y_transposed);
  BACKWARD(FP8RT_INVALID, "without the option", g, saved_x, NULL, NULL, dw, NULL);
  expect_unchanged(layer->grad_x);
  expect_unchanged(layer->grad_weight);
}
