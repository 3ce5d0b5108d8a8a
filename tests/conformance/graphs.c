// Calls that are recorded once and replayed.
#include <string.h>

#include "support/product.h"
#include "support/scaler.h"

static void replay(fp8rt_graph* graph, const fp8rt_run* side) {
  OK(fp8rt_graph_launch, graph, side->stream);
  OK(fp8rt_synchronize, context, side->stream);
}

static fp8rt_graph* capture_product(const Product* product, const fp8rt_run* side) {
  const fp8rt_run* planned = new_plan();
  run_product(product, planned);
  note("plan: %s", explain(planned));
  OK(fp8rt_plan_prepare, planned->plan);
  fp8rt_graph* graph = begin_graph(side);
  run_product(product, side);
  OK(fp8rt_graph_end, graph);
  return graph;
}

// Copies an operand into memory that the library owns, with K contiguous.
static fp8rt_tensor* imported(const Quantized* operand, fp8rt_layout layout) {
  fp8rt_tensor* tensor = create_tensor(
      SIZED(fp8rt_tensor_desc, .dtype = operand->codes->dtype, .rows = operand->codes->rows,
            .cols = operand->codes->cols, .layout = layout, .block = operand->block));
  OK(fp8rt_copy, operand->tensor, tensor, NULL);
  OK(fp8rt_synchronize, context, 0);
  return tensor;
}

static int planned_lines(const Product* product) {
  const fp8rt_run* planned = new_plan();
  run_product(product, planned);
  int lines = 0;
  for (const char* letter = explain(planned); *letter; ++letter) lines += *letter == '\n';
  return lines;
}

TEST(graphs, a_ragged_k_is_captured_and_an_imported_weight_is_not_repacked) {
  const Product* product =
      new_product((Problem){512, 264, 1368, .a_layout = {kDense}, .weight_layout = {kDense}});
  const int lines_with_borrowed_weight = planned_lines(product);
  product->b->tensor = imported(product->b, FP8RT_LAYOUT_COLUMN_MAJOR);
  if (on_gpu()) EXPECT(planned_lines(product) < lines_with_borrowed_weight);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = capture_product(product, side);
  OK(fp8rt_synchronize, context, side->stream);
  expect_unchanged(product->out);
  replay(graph, side);
  expect_product(product);
}

TEST(graphs, a_replay_survives_a_call_that_needs_more_scratch) {
  const Layout repacked = {kDense, .by_columns = true};
  Product* small = new_product((Problem){150, 140, 170, .weight_layout = repacked});
  const Product* large =
      new_product((Problem){150, sized(2100, 600), 1100, .weight_layout = repacked});
  run_and_expect(small);
  const Grid eager = values_of(small->out);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = capture_product(small, side);
  for (int repeat = 0; repeat < 2; ++repeat) {
    reset_output(small);
    run_product(large, side);
    replay(graph, side);
    pull(small->out);
    expect_values(small->out, eager);
  }
  expect_product(large);
}

static void run_step(const Scaler* scaler, fp8rt_group* group, const Matrix* x,
                     const Product* product, const fp8rt_run* run) {
  run_quantize(scaler, (Quantizing){x, product->a}, run);
  run_product(product, run);
  OK(fp8rt_group_update, group, NULL, run);
}

TEST(graphs, a_fresh_delayed_scaler_seeds_itself_under_replay) {
  Product* product = new_product((Problem){200, 264, 300});
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, 200, 300, (Layout){kAligned});
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  fp8rt_group* group = new_group(&scaler, 1);
  const fp8rt_run* planned = new_plan();
  run_step(scaler, group, x, product, planned);
  OK(fp8rt_plan_prepare, planned->plan);

  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  run_step(scaler, group, x, product, side);
  OK(fp8rt_graph_end, graph);

  const float magnitudes[] = {1e-3F, 5, 1, 0.1F, 2, 30, 1e-4F, 1};
  for (int step = 0; step < COUNT(magnitudes); ++step) {
    note("step %d", step);
    // The graph was recorded before these, and has to obey them all the same.
    if (step == 4 || step == 5) freeze(scaler, step == 4);
    if (step == 6) {
      OK(fp8rt_scaler_reset, scaler->handle, NULL);
      model_reset(&scaler->model);
    }
    fill_normal(x, magnitudes[step]);
    replay(graph, side);
    expect_quantized(scaler, (Quantizing){x, product->a});
    model_update(&scaler->model, scaler->model.pending);
    expect_state(scaler);
    expect_product(product);

    const Grid replayed = values_of(product->out);
    reset_output(product);
    run_product(product, NULL);
    pull(product->out);
    expect_values(product->out, replayed);
  }
}

TEST(graphs, a_dynamic_scale_starts_afresh_on_every_replay) {
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, 300, 1000, (Layout){kAligned});
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  const Quantizing call = {x, new_output(scaler, x->rows, x->cols, FP8RT_BLOCK_TENSOR)};
  check_quantize(scaler, call);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  run_quantize(scaler, call, side);
  OK(fp8rt_graph_end, graph);
  for (int step = 1; step <= 3; ++step) {
    fill_normal(x, 1.0F / (float)(step * step));
    replay(graph, side);
    expect_quantized(scaler, call);
  }
}

TEST(graphs, a_graph_keeps_what_it_uses_alive) {
  const Product* product = new_product((Problem){200, 264, 300});
  product->a->tensor = imported(product->a, FP8RT_LAYOUT_ROW_MAJOR);
  product->b->tensor = imported(product->b, FP8RT_LAYOUT_COLUMN_MAJOR);
  Matrix* x = new_matrix("x", FP8RT_FLOAT32, 20, 30, (Layout){kAligned});
  fill_normal(x, 1);
  Scaler* scaler = new_scaler(static_desc(FP8RT_E4M3FN, 0.1F));
  const Quantizing call = {x, quantize(scaler, x, FP8RT_BLOCK_TENSOR)};
  run_product(product, NULL);
  fill_poison(call.out->codes);
  fill_poison(product->out);

  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  run_quantize(scaler, call, side);
  run_product(product, side);
  OK(fp8rt_graph_end, graph);
  destroy_now(scaler->handle);
  destroy_now(product->a->tensor);
  destroy_now(product->b->tensor);

  // These would move into the memory, had it been freed.
  new_scaler(static_desc(FP8RT_E4M3FN, 1000));
  const Product* other = new_product(product->problem);
  imported(other->a, FP8RT_LAYOUT_ROW_MAJOR);
  imported(other->b, FP8RT_LAYOUT_COLUMN_MAJOR);

  OK(fp8rt_graph_launch, graph, side->stream);
  destroy_now(graph);
  OK(fp8rt_synchronize, context, side->stream);
  expect_quantized(scaler, call);
  expect_product(product);
}

TEST(graphs, an_abandoned_recording_frees_its_stream) {
  Product* product = new_product((Problem){200, 264, 300});
  run_and_expect(product);
  reset_output(product);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  run_product(product, side);
  destroy_now(graph);
  OK(fp8rt_synchronize, context, side->stream);
  expect_unchanged(product->out);
  run_product(product, side);
  OK(fp8rt_synchronize, context, side->stream);
  expect_product(product);
}

TEST(graphs, misuse_is_refused_and_the_recording_goes_on) {
  Product* product = new_product((Problem){200, 264, 300});
  run_and_expect(product);
  reset_output(product);
  const Matrix* one = matrix_of("one", FP8RT_FLOAT32, 1, 1, (float[]){1});
  const fp8rt_run* side = new_stream();
  fp8rt_graph* refused = NULL;
  INVALID("stream", fp8rt_graph_begin, context, 0, &refused);

  fp8rt_graph* graph = begin_graph(side);
  INVALID("stream", fp8rt_graph_begin, context, side->stream, &refused);
  INVALID("recording", fp8rt_graph_launch, graph, 0);
  float host = 0;
  INVALID("graph", fp8rt_tensor_download, one->tensor, &host, sizeof host, side);
  INVALID("graph", fp8rt_tensor_upload, one->tensor, &host, sizeof host, side);
  run_product(product, side);
  OK(fp8rt_graph_end, graph);
  INVALID("graph", fp8rt_graph_end, graph);
  EXPECT(refused == NULL);
  replay(graph, side);
  expect_product(product);
}

TEST(graphs, the_cpu_refuses_another_contexts_stream_whose_graph_would_miss_the_call) {
  context = new_context(SIZED(fp8rt_context_options, .device = "cpu"));
  const fp8rt_run* side = new_stream();
  begin_graph(side);
  context = new_context(SIZED(fp8rt_context_options, .device = "cpu"));
  INVALID("stream|another context", fp8rt_copy, new_buffer(4), new_buffer(4), side);
}
