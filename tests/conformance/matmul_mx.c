// Products and layers in MXFP8.
#include <math.h>

#include "support/layer.h"

static Problem in_mx(Problem problem) {
  const bool is_weight_only = problem.a_format && !is_fp8(problem.a_format);
  if (!problem.b_format) problem.b_format = native_formats().e4m3;
  if (!problem.a_format) problem.a_format = problem.b_format;
  return with_scales(
      problem, (Pairing){is_weight_only ? FP8RT_BLOCK_TENSOR : FP8RT_BLOCK_1X32, FP8RT_BLOCK_32X1});
}

static void check_shapes(fp8rt_dtype a_format) {
  const int64_t rows[] = {1, 3, 8, 40, sized(300, 70)};
  for (int i = 0; i < sized(30, 10); ++i) {
    Problem problem = {rows[i % 5],
                       random_size(300),
                       random_size(sized(4500, 500)),
                       .a_format = a_format,
                       .data = i % 2 ? kIntegers : kNormal,
                       .fast_accum = one_in(3)};
    problem.weight_layout.by_columns = one_in(3);
    if (i >= 5) {
      problem.a_layout = random_input_layout();
      problem.scales_layout = random_input_layout();
      problem.mirrored_scales = one_in(2);
      problem.out_layout = random_output_layout();
    }
    check_product(in_mx(problem));
  }
  check_product(in_mx((Problem){5, 7, 0, .a_format = a_format, .bias_type = FP8RT_FLOAT32}));
}

TEST(matmul_mx, any_shape_and_layout) { check_shapes(0); }
TEST(matmul_mx, bfloat16_against_a_weight) { check_shapes(FP8RT_BFLOAT16); }

TEST(matmul_mx, float16_against_a_weight) {
  check_product(in_mx((Problem){19, 136, 328, .a_format = FP8RT_FLOAT16}));
}

TEST(matmul_mx, every_pair_of_formats) {
  const fp8rt_dtype families[][2] = {{FP8RT_E4M3FN, FP8RT_E5M2}, {FP8RT_E4M3FNUZ, FP8RT_E5M2FNUZ}};
  for (int i = 1; i < 8; i += (int)sized(1, 5)) {
    const fp8rt_dtype* family = families[i / 4];
    check_product(
        in_mx((Problem){70, 72, 200, .a_format = family[i % 2], .b_format = family[i / 2 % 2]}));
  }
}

TEST(matmul_mx, the_epilogue) {
  check_product(
      in_mx((Problem){70, 136, 200, .out_type = FP8RT_BFLOAT16, .bias_type = FP8RT_BFLOAT16,
                      .has_residual = true, .alpha = 0.5F, .beta = -2}));
  check_product(in_mx((Problem){70, 136, 200, .accumulate = true}));
}

// A checkpoint's scales lie along K. Here 90 of them have a pitch of 96, and the rest is 0xFF.
TEST(matmul_mx, nan_in_the_padding_of_the_scales_is_not_read) {
  for (int i = 0; i < 4; ++i) {
    Product* product = new_product(
        in_mx((Problem){i % 2 ? 70 : 2, 40, 2880, .data = kIntegers,
                        .a_format = i / 2 ? FP8RT_BFLOAT16 : 0, .mirrored_scales = true}));
    const Matrix* scales = product->b->scales;
    EXPECT(scales->rows == 90 && scales->col_stride == 96 && get_bits(scales, 90, 0) == 0xFF);
    run_and_expect(product);
    end_case();
  }
}

TEST(matmul_mx, a_nan_scale_reaches_only_its_own_row) {
  Product* product = new_product(in_mx((Problem){20, 24, 200}));
  set(product->a->scales, 3, 6, NAN);
  push(product->a->scales);
  run_and_expect(product);
  EXPECT(isnan(get(product->out, 3, 0)));
}

TEST(matmul_mx, tiny_scales_meet_huge_ones) {
  Product* product = new_product(in_mx((Problem){20, 24, 200, .data = kIntegers}));
  Matrix* a = product->a->scales;
  Matrix* b = product->b->scales;
  FOR_EACH_ELEMENT(a, row, k) set_bits(a, row, k, (uint32_t)(k % 2 ? 254 - row % 2 : row % 2));
  FOR_EACH_ELEMENT(b, k, col) set_bits(b, k, col, (uint32_t)(k % 2 ? col % 2 : 254 - col % 2));
  push(a);
  push(b);
  run_and_expect(product);
}

TEST(matmul_mx, any_product_can_write_it) {
  for (int i = 0; i < 2; ++i) {
    const Problem problem = {70, 136, 200};
    const Product* product = new_product(i ? in_mx(problem) : problem);
    run_and_expect(product);
    Scaler* scaler = new_scaler(dynamic_desc(native_formats().e4m3));
    Quantized* out = new_output(scaler, 70, 136, FP8RT_BLOCK_1X32);
    OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor,
       &SIZED(fp8rt_matmul_options, .out_scaler = scaler->handle), NULL);
    expect_quantized(scaler, (Quantizing){product->out, out});
  }
}

TEST(matmul_mx, a_layer) {
  for (int i = 0; i < sized(8, 2); ++i) {
    check_step(
        new_layer((LayerSpec){i ? random_size(300) : 160, random_size(300), random_size(300),
                              FP8RT_RECIPE_MX, .accumulate = i % 2, .random_layouts = i > 0}));
    end_case();
  }
}

TEST(matmul_mx, a_prepared_layer_is_captured_in_a_graph) {
  Layer* layer = new_layer((LayerSpec){136, 72, 96, FP8RT_RECIPE_MX});
  const fp8rt_run* planned = new_plan();
  run_forward(layer, planned);
  run_backward(layer, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  fp8rt_run* side = new_stream();
  add_workspace(side, planned);
  fp8rt_graph* graph = begin_graph(side);
  run_forward(layer, side);
  run_backward(layer, side);
  OK(fp8rt_graph_end, graph);
  fill_inputs(layer, random_bits(), 3);
  OK(fp8rt_graph_launch, graph, side->stream);
  OK(fp8rt_synchronize, context, side->stream);
  expect_forward(layer);
  expect_backward(layer);
}

TEST(matmul_mx, a_frozen_weight_is_quantized_again_along_the_gradients_sum) {
  const Layer* layer = new_layer((LayerSpec){37, 200, 136, FP8RT_RECIPE_MX});
  const Quantized* weight = quantize(layer->w.twin, layer->w.values, FP8RT_BLOCK_1X32);
  OK(fp8rt_linear_forward, layer->x.values->tensor, weight->tensor, NULL, layer->y->tensor, NULL,
     NULL, &layer->options, NULL);
  expect_layer_product(quantize(layer->x.twin, layer->x.values, FP8RT_BLOCK_1X32), weight, layer->y,
                       (Product){{0}});

  OK(fp8rt_linear_backward, layer->g.values->tensor, NULL, transposed_view(weight->tensor),
     layer->grad_x->tensor, NULL, NULL, &layer->options, NULL);
  Matrix* turned = new_matrix("turned", FP8RT_FLOAT32, 136, 200, (Layout){kAligned});
  FOR_EACH_ELEMENT(turned, k, n)
  set(turned, k, n, get(weight->codes, n, k) * scale_at(weight, n, k));
  push(turned);
  expect_layer_product(quantize(layer->g.twin, layer->g.values, FP8RT_BLOCK_1X32),
                       quantize(layer->w.twin, turned, FP8RT_BLOCK_1X32), layer->grad_x,
                       (Product){{0}});
}

static fp8rt_tensor* tensor(fp8rt_dtype dtype, int64_t side, fp8rt_block block, int64_t matrices) {
  return create_tensor(
      SIZED(fp8rt_tensor_desc, dtype, side, side, .block = block, .matrices = matrices));
}

TEST(matmul_mx, it_meets_no_other_scales) {
  fp8rt_tensor* mx = tensor(FP8RT_E4M3FN, 64, FP8RT_BLOCK_1X32, 1);
  const fp8rt_tensor* other = tensor(FP8RT_E4M3FN, 64, FP8RT_BLOCK_ROW, 1);
  const fp8rt_tensor* x = tensor(FP8RT_FLOAT32, 64, 0, 1);
  fp8rt_tensor* y = tensor(FP8RT_FLOAT32, 64, 0, 1);
  const fp8rt_linear_options options = SIZED(fp8rt_linear_options, FP8RT_RECIPE_MX);
  UNSUPPORTED("1x32|column", fp8rt_matmul, mx, transposed_view(other), y, NULL, NULL);
  UNSUPPORTED("b has 1x32|32x1", fp8rt_matmul, mx, mx, y, NULL, NULL);
  UNSUPPORTED("recipe has tensor|mx recipe", fp8rt_linear_forward, x, mx, NULL, y, NULL, NULL, NULL,
              NULL);
  UNSUPPORTED("recipe has 1x32|column", fp8rt_linear_backward, x, NULL, transposed_view(other), y,
              NULL, NULL, &options, NULL);
  UNSUPPORTED("saved_input has 1x32", fp8rt_linear_backward, x, mx, NULL, NULL, y, NULL, NULL,
              NULL);
}

TEST(matmul_mx, groups_and_experts_refuse_it) {
  fp8rt_tensor* mx = tensor(FP8RT_E4M3FN, 64, FP8RT_BLOCK_1X32, 1);
  const fp8rt_tensor* mx_stack = tensor(FP8RT_E4M3FN, 64, FP8RT_BLOCK_1X32, 2);
  const fp8rt_tensor* stack = tensor(FP8RT_BFLOAT16, 64, 0, 2);
  const fp8rt_tensor* x = tensor(FP8RT_BFLOAT16, 64, 0, 1);
  fp8rt_tensor* y = tensor(FP8RT_BFLOAT16, 64, 0, 1);
  const fp8rt_tensor* ids = tensor(FP8RT_INT32, 64, 0, 1);
  const fp8rt_tensor* ends = create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_INT32, 1, 2));
  const fp8rt_tensor* b = transposed_view(mx_stack);
  const char* words = "take no MXFP8";
  UNSUPPORTED(words, fp8rt_quantize, new_scaler(dynamic_desc(FP8RT_E4M3FN))->handle, x, mx, NULL,
              &SIZED(fp8rt_quantize_options, .ends = ends), NULL);
  UNSUPPORTED(words, fp8rt_matmul, x, b, y, &SIZED(fp8rt_matmul_options, .ends = ends), NULL);
  UNSUPPORTED(words, fp8rt_matmul, mx, b, tensor(FP8RT_FLOAT32, 64, 0, 2), NULL, NULL);
  for (int i = 0; i < 2; ++i) {
    const fp8rt_recipe recipe = i ? FP8RT_RECIPE_MX : FP8RT_RECIPE_ROW;
    const fp8rt_tensor* weight = i ? stack : mx_stack;
    const fp8rt_linear_options options = SIZED(fp8rt_linear_options, recipe, .ends = ends);
    UNSUPPORTED(words, fp8rt_linear_forward, x, weight, NULL, y, NULL, NULL, &options, NULL);
    UNSUPPORTED(words, fp8rt_linear_backward, x, NULL, b, y, NULL, NULL, &options, NULL);
    UNSUPPORTED(words, fp8rt_experts_forward, x, ids, x, stack, weight, y, NULL,
                &SIZED(fp8rt_experts_options, recipe), NULL);
  }
}
