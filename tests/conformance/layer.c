// A linear layer's training step.
#include <math.h>

#include "support/layer.h"

static LayerSpec delayed_layer(int64_t m, int64_t n, int64_t k) {
  return (LayerSpec){m,
                     n,
                     k,
                     .input_scaler = delayed_desc(FP8RT_E4M3FN, 4),
                     .weight_scaler = delayed_desc(FP8RT_E4M3FN, 4),
                     .gradient_scaler = delayed_desc(FP8RT_E5M2, 4)};
}

static void check_once(LayerSpec spec) {
  check_step(new_layer(spec));
  end_case();
}

static fp8rt_scaler_desc scaler_for(fp8rt_scaling scaling, fp8rt_dtype format, float scale) {
  fp8rt_scaler_desc desc = random_scaler_desc(scaling, format);
  if (scaling == FP8RT_SCALING_STATIC) desc = static_desc(format, scale);
  // A larger margin would leave little but zeros to compare.
  desc.margin %= 4;
  return desc;
}

TEST(layer, every_mix_of_scalers_over_three_steps) {
  for (int mix = 0; mix < 27; ++mix) {
    note("scalings %d, %d and %d", mix % 3, mix / 3 % 3, mix / 9);
    Layer* layer = new_layer((LayerSpec){
        37, sized(200, 40), sized(136, 24),
        .input_scaler = scaler_for(mix % 3, FP8RT_E4M3FN, 0.05F),
        .weight_scaler = scaler_for(mix / 3 % 3, FP8RT_E4M3FN, 2e-3F),
        .gradient_scaler = scaler_for(mix / 9, FP8RT_E5M2, 1e-5F), .accumulate = mix % 2});
    for (int step = 1; step <= sized(3, 2); ++step) {
      fill_inputs(layer, random_bits(), (float)step);
      check_step(layer);
    }
    end_case();
  }
}

TEST(layer, every_recipe_at_random_sizes_and_layouts) {
  for (int i = 0; i < sized(36, 6); ++i) {
    check_once((LayerSpec){
        random_size(400), random_size(400), random_size(400), .recipe = i % 3,
        .in_type = PICK(kFloatTypes), .out_type = one_in(2) ? FP8RT_FLOAT32 : FP8RT_BFLOAT16,
        .fast_accum = one_in(3), .accumulate = one_in(2), .random_layouts = true});
  }
}

TEST(layer, many_tokens_and_a_vocabulary_of_50257_become_reductions) {
  check_once(delayed_layer(sized(16, 3), sized(50257, 5003), sized(24, 5)));
  for (int recipe = 0; recipe < 3; ++recipe) {
    check_once((LayerSpec){sized(9001, 701), 300, 24, recipe, .accumulate = recipe == 1,
                           .out_type = kFloatTypes[recipe], .random_layouts = recipe == 2});
  }
}

// A GPU takes both in one launch, in which they must not hear of each other's amax or seeding.
// The first step finds a delayed scaler unseeded.
TEST(layer, the_bias_gradient_comes_from_the_read_that_quantizes) {
  for (int i = 0; i < 8; ++i) {
    const int64_t m = i < 4 ? 264 : 131;
    const int64_t n = i < 4 ? 200 : 67;
    LayerSpec spec = i % 4 == 3 ? delayed_layer(m, n, 8) : (LayerSpec){m, n, 8, .recipe = i % 4};
    Layer* layer = new_layer(spec);
    for (int step = 1; step <= (i % 4 == 3 ? 2 : 1); ++step) {
      fill_inputs(layer, random_bits(), (float)step);
      check_step(layer);
    }
    end_case();
  }
}

TEST(layer, input_and_weight_keep_their_own_scales) {
  const int64_t shapes[][3] = {
      {24, 40, 64}, {sized(4200, 24), 40, 1024}, {33, sized(5001, 50), 1001}};
  for (int i = 0; i < COUNT(shapes); ++i) {
    check_once((LayerSpec){shapes[i][0], shapes[i][1], shapes[i][2]});
    Layer* layer = new_layer(delayed_layer(shapes[i][0], shapes[i][1], shapes[i][2]));
    check_step(layer);
    const LayerOperand* unseeded = i % 2 ? &layer->x : &layer->w;
    Scaler* const scalers[] = {unseeded->scaler, unseeded->twin};
    for (int j = 0; j < COUNT(scalers); ++j) {
      OK(fp8rt_scaler_reset, scalers[j]->handle, NULL);
      model_reset(&scalers[j]->model);
    }
    for (int step = 2; step <= 3; ++step) {
      fill_inputs(layer, random_bits(), (float)step);
      check_step(layer);
    }
    end_case();
  }
}

// Two multiprocessors take many turns, and keep both matrices in shared memory.
TEST(layer, two_streams_quantize_their_layers_at_once) {
  skip_without_gpu();
  context = new_context(SIZED(fp8rt_context_options, .max_multiprocessors = 2));
  const fp8rt_run* streams[] = {new_stream(), new_stream()};
  Layer* layers[] = {new_layer((LayerSpec){200, 136, 512}),
                     new_layer(delayed_layer(136, 200, 512))};
  for (int turn = 0; turn < sized(100, 2); ++turn) run_forward(layers[turn % 2], streams[turn % 2]);
  for (int i = 0; i < COUNT(layers); ++i) {
    OK(fp8rt_synchronize, context, streams[i]->stream);
    expect_forward(layers[i]);
  }
}

TEST(layer, any_size_may_be_zero) {
  for (int i = 0; i < 9; ++i) {
    const int empty = i / 3;
    check_once((LayerSpec){empty == 0 ? 0 : 5, empty == 1 ? 0 : 130, empty == 2 ? 0 : 20,
                           .recipe = i % 3, .accumulate = i % 2});
  }
}

TEST(layer, default_scalers_follow_an_fnuz_one) {
  Layer* layer = new_layer((LayerSpec){37, 50, 60, .input_scaler = dynamic_desc(FP8RT_E4M3FNUZ),
                                       .weight_scaler = dynamic_desc(FP8RT_E4M3FNUZ),
                                       .gradient_scaler = dynamic_desc(FP8RT_E5M2FNUZ)});
  layer->options.weight_scaler = layer->options.gradient_scaler = NULL;
  const fp8rt_run* planned = new_plan();
  run_forward(layer, planned);
  run_backward(layer, planned);
  // Garbage shows a use of the bytes after a row. initcheck takes a partial cp.async to read them.
  fp8rt_run run = SIZED(fp8rt_run);
  add_workspace(&run, planned);
  run_forward(layer, &run);
  expect_forward(layer);
  run_backward(layer, &run);
  expect_backward(layer);
}

TEST(layer, saved_tensors_are_described_for_creating) {
  for (int recipe = 0; recipe < 3; ++recipe) {
    const Layer* layer =
        new_layer((LayerSpec){5, 6, 7, recipe, .weight_scaler = dynamic_desc(FP8RT_E5M2)});
    fp8rt_tensor_desc input = SIZED(fp8rt_tensor_desc);
    fp8rt_tensor_desc weight = input;
    OK(fp8rt_linear_describe_saved, layer->x.values->tensor, layer->w.values->tensor, &input,
       &weight, &layer->options);
    EXPECT(input.rows == 7 && input.cols == 5 && weight.rows == 7 && weight.cols == 6);
    EXPECT(input.dtype == FP8RT_E4M3FN && input.block == layer->x.block);
    EXPECT(weight.dtype == FP8RT_E5M2 && weight.block == layer->w.block);
    OK(fp8rt_linear_forward, layer->x.values->tensor, layer->w.values->tensor, NULL,
       layer->y->tensor, create_tensor(input), create_tensor(weight), &layer->options, NULL);
  }
}

TEST(layer, recomputing_activations_changes_nothing) {
  Layer* kept = new_layer(delayed_layer(37, 200, 136));
  Layer* recomputed = new_layer(delayed_layer(37, 200, 136));
  for (int step = 1; step <= 2; ++step) {
    const uint64_t seed = random_bits();
    fill_inputs(kept, seed, (float)step);
    fill_inputs(recomputed, seed, (float)step);
    run_forward(recomputed, NULL);
    check_step(kept);
    check_step(recomputed);
    expect_same(recomputed->y, kept->y);
    expect_same(recomputed->grad_x, kept->grad_x);
    expect_same(recomputed->grad_weight, kept->grad_weight);
    expect_same(recomputed->x.saved->scales, kept->x.saved->scales);
  }
}

static void freeze_scaler(Scaler* scaler) { freeze(scaler, true); }

TEST(layer, gradients_flow_through_frozen_scalers) {
  Layer* layer = new_layer(delayed_layer(37, 200, 136));
  check_step(layer);
  for_each_scaler(layer, freeze_scaler);
  const float* before = read_state(layer->g.scaler);
  fill_inputs(layer, random_bits(), 0.5F);
  check_step(layer);
  const float* after = read_state(layer->g.scaler);
  for (int i = 0; i < FP8RT_STATE_HISTORY + 4; ++i) EXPECT(after[i] == before[i]);
  EXPECT(get(layer->grad_x, 0, 0) != 0);
}

TEST(layer, each_gradient_can_be_had_alone) {
  for (int recipe = 0; recipe < 3; ++recipe) {
    Layer* layer = new_layer((LayerSpec){37, 200, 136, recipe});
    const fp8rt_linear_options* options = &layer->options;
    const fp8rt_tensor* g = layer->g.values->tensor;
    run_forward(layer, NULL);
    expect_forward(layer);
    OK(fp8rt_linear_backward, g, NULL, layer->w.saved->tensor, layer->grad_x->tensor, NULL, NULL,
       options, NULL);
    expect_unchanged(layer->grad_weight);
    OK(fp8rt_linear_backward, g, layer->x.saved->tensor, NULL, NULL, layer->grad_weight->tensor,
       NULL, options, NULL);
    OK(fp8rt_linear_backward, g, NULL, NULL, NULL, NULL, layer->grad_bias->tensor, options, NULL);
    expect_backward(layer);
    end_case();
  }
}

static void update_model(Scaler* scaler) { update(scaler); }

TEST(layer, a_whole_step_replays_from_one_graph) {
  Layer* layer = new_layer(delayed_layer(sized(300, 37), 200, 136));
  Scaler* const scalers[] = {layer->x.scaler, layer->w.scaler, layer->g.scaler};
  fp8rt_group* group = new_group(scalers, COUNT(scalers));
  const fp8rt_run* stream = new_stream();
  fp8rt_graph* graph = begin_graph(stream);
  run_forward(layer, stream);
  run_backward(layer, stream);
  OK(fp8rt_group_update, group, NULL, stream);
  OK(fp8rt_graph_end, graph);
  for (int step = 1; step <= 3; ++step) {
    fill_inputs(layer, random_bits(), (float)step);
    OK(fp8rt_graph_launch, graph, stream->stream);
    OK(fp8rt_synchronize, context, stream->stream);
    expect_forward(layer);
    expect_backward(layer);
    // The graph has updated the layer's own scalers, and a second update changes nothing.
    for_each_scaler(layer, update_model);
    for (int i = 0; i < COUNT(scalers); ++i) expect_state(scalers[i]);
  }
}

TEST(layer, a_workspace_of_the_planned_size_will_do) {
  for (int recipe = 0; recipe < 3; ++recipe) {
    Layer* layer = new_layer((LayerSpec){301, 200, 136, recipe, .random_layouts = true});
    const fp8rt_run* planned = new_plan();
    run_forward(layer, planned);
    run_backward(layer, planned);
    fp8rt_run run = SIZED(fp8rt_run);
    OK(fp8rt_plan_workspace, planned->plan, &run.workspace_bytes);
    run.workspace = describe(new_buffer((int64_t)run.workspace_bytes + 1)).address + 1;
    run_forward(layer, &run);
    run_backward(layer, &run);
    expect_forward(layer);
    expect_backward(layer);
    end_case();
  }
}

TEST(layer, preparing_covers_every_smaller_batch) {
  skip_without_gpu();
  context = new_context(SIZED(fp8rt_context_options));
  const fp8rt_run* planned = new_plan();
  const Layer* largest = new_layer((LayerSpec){sized(1100, 140), 256, 384});
  run_forward(largest, planned);
  run_backward(largest, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  const fp8rt_context_info before = context_info();
  for (int64_t m = 1; m < largest->spec.m; m += m / 2 + 1) {
    const Layer* layer = new_layer((LayerSpec){m, 256, 384});
    run_forward(layer, NULL);
    run_backward(layer, NULL);
    const fp8rt_context_info after = context_info();
    note("M %d", (int)m);
    EXPECT(after.kernels_compiled == before.kernels_compiled);
    EXPECT(after.kernels_from_cache == before.kernels_from_cache);
  }
}

TEST(layer, a_static_gradient_scaler_shows_its_overflow) {
  Layer* layer =
      new_layer((LayerSpec){4, 8, 16, .gradient_scaler = static_desc(FP8RT_E5M2, 1e-5F)});
  set(layer->g.values, 1, 2, 1e4F);
  push(layer->g.values);
  run_forward(layer, NULL);
  run_backward(layer, NULL);
  pull(layer->grad_x);
  pull(layer->grad_weight);
  FOR_EACH_ELEMENT(layer->grad_x, row, col)
  EXPECT(!isnan(get(layer->grad_x, row, col)) == (row != 1));
  FOR_EACH_ELEMENT(layer->grad_weight, row, col) {
    EXPECT(!isnan(get(layer->grad_weight, row, col)) == (row != 2));
  }
}
