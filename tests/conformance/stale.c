// A delayed scale that nobody keeps up is not used.
#include <math.h>
#include <string.h>

#include "support/scaler.h"

enum { kLimit = 1024 };

// A scaler seeded with an amax of 448, which is a scale of 1, and an input 8 times as large.
typedef struct {
  Scaler* scaler;
  Matrix* x;
  Quantized* out;
} Grown;

static Grown new_grown(void) {
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  quantize(scaler, matrix_of("first", FP8RT_FLOAT32, 1, 2, (float[]){448, 1}), FP8RT_BLOCK_TENSOR);
  update(scaler);
  return (Grown){scaler, matrix_of("x", FP8RT_FLOAT32, 1, 2, (float[]){8 * 448, 8}),
                 new_output(scaler, 1, 2, FP8RT_BLOCK_TENSOR)};
}

static void serve(Grown grown, int times, const fp8rt_run* run) {
  for (int i = 0; i < times; ++i) run_quantize(grown.scaler, (Quantizing){grown.x, grown.out}, run);
}

static float written_scale(Grown grown) {
  pull_quantized(grown.out);
  return scale_at(grown.out, 0, 0);
}

static float next_scale(Grown grown) {
  serve(grown, 1, NULL);
  return written_scale(grown);
}

// An update that leaves the scale at 1.
static const fp8rt_tensor* old_amax(void) {
  return matrix_of("amax", FP8RT_FLOAT32, 1, 1, (float[]){448})->tensor;
}

static void launch(fp8rt_graph* graph, int times, const fp8rt_run* side) {
  for (int i = 0; i < times; ++i) OK(fp8rt_graph_launch, graph, side->stream);
  OK(fp8rt_synchronize, context, side->stream);
}

TEST(stale, past_the_limit_each_tensor_brings_its_own_amax) {
  const Grown grown = new_grown();
  serve(grown, 3, new_plan());
  INVALID("out", fp8rt_quantize, grown.scaler->handle, grown.x->tensor, grown.x->tensor, NULL, NULL,
          NULL);
  serve(grown, kLimit - 1, NULL);
  EXPECT(next_scale(grown) == 1);
  EXPECT(next_scale(grown) == 8 && get(grown.out->codes, 0, 1) == 1);

  set(grown.x, 0, 0, 32 * 448);
  push(grown.x);
  EXPECT(next_scale(grown) == 32);
  grown.scaler->model.pending = 32 * 448;
  expect_state(grown.scaler);
}

TEST(stale, each_change_of_the_state_starts_the_count_again) {
  const Grown grown = new_grown();
  fp8rt_scaler* scaler = grown.scaler->handle;
  const Saved seeded = save(grown.scaler);
  for (int way = 0; way < 4; ++way) {
    note("way %d", way);
    serve(grown, kLimit, NULL);
    OK(fp8rt_scaler_update, scaler, NULL, new_plan());
    EXPECT(next_scale(grown) == 8);
    if (way == 0) OK(fp8rt_scaler_update, scaler, old_amax(), NULL);
    if (way == 1) OK(fp8rt_group_update, new_group(&grown.scaler, 1), old_amax(), NULL);
    if (way == 2) OK(fp8rt_scaler_restore, scaler, seeded.bytes, seeded.size, NULL);
    if (way == 3) freeze(grown.scaler, false);
    EXPECT(next_scale(grown) == 1);
  }
}

TEST(stale, a_frozen_scale_lasts) {
  const Grown grown = new_grown();
  freeze(grown.scaler, true);
  serve(grown, kLimit, NULL);
  EXPECT(next_scale(grown) == 1);
  expect_state(grown.scaler);
}

TEST(stale, handles_over_one_state_share_the_count) {
  const Grown grown = new_grown();
  fp8rt_tensor* state = NULL;
  OK(fp8rt_scaler_view_state, grown.scaler->handle, &state);
  const uint64_t address = describe(own_tensor(state)).address;
  Scaler other = *grown.scaler;
  OK(fp8rt_scaler_wrap, context, &other.model.desc, address, &other.handle);
  own_scaler(other.handle);

  serve((Grown){&other, grown.x, grown.out}, kLimit, NULL);
  EXPECT(next_scale(grown) == 8);
  OK(fp8rt_scaler_update, other.handle, old_amax(), NULL);
  EXPECT(next_scale(grown) == 1);
  serve(grown, kLimit, NULL);
  OK(fp8rt_scaler_set_address, other.handle, address);
  EXPECT(next_scale(grown) == 1);
}

TEST(stale, a_matmuls_output_and_a_layers_operands_count_and_obey) {
  const Grown grown = new_grown();
  fp8rt_scaler* scaler = grown.scaler->handle;
  Scaler* exact = new_scaler(static_desc(FP8RT_E4M3FN, 8));
  const Matrix* identity = matrix_of("identity", FP8RT_FLOAT32, 2, 2, (float[]){1, 0, 0, 1});
  const fp8rt_tensor* a = quantize(exact, grown.x, FP8RT_BLOCK_TENSOR)->tensor;
  const fp8rt_tensor* b = quantize(exact, identity, FP8RT_BLOCK_TENSOR)->tensor;
  Matrix* y = new_matrix("y", FP8RT_FLOAT32, 1, 2, (Layout){kAligned});
  serve(grown, kLimit - 3, NULL);
  for (int call = 0; call < 2; ++call) {
    OK(fp8rt_matmul, a, b, grown.out->tensor, &SIZED(fp8rt_matmul_options, .out_scaler = scaler),
       NULL);
    EXPECT(written_scale(grown) == (call == 0 ? 1 : 8));
    OK(fp8rt_linear_forward, grown.x->tensor, b, NULL, y->tensor, NULL, NULL,
       &SIZED(fp8rt_linear_options, .input_scaler = scaler), NULL);
    pull(y);
    EXPECT(get(y, 0, 0) == (call == 0 ? 448 : 8 * 448));
    OK(fp8rt_linear_backward, grown.x->tensor, NULL, b, y->tensor, NULL, NULL,
       &SIZED(fp8rt_linear_options, .gradient_scaler = scaler), NULL);
    pull(y);
    EXPECT(get(y, 0, 0) == (call == 0 ? 448 : 8 * 448));
  }
}

static fp8rt_graph* graph_of(Grown grown, int calls, const fp8rt_run* side) {
  fp8rt_graph* graph = begin_graph(side);
  serve(grown, calls, side);
  OK(fp8rt_graph_end, graph);
  return graph;
}

static void update_with(Grown grown, float amax) {
  OK(fp8rt_scaler_update, grown.scaler->handle,
     matrix_of("amax", FP8RT_FLOAT32, 1, 1, &amax)->tensor, NULL);
  OK(fp8rt_synchronize, context, 0);
}

TEST(stale, each_recorded_call_counts_its_own_replays) {
  const Grown grown = new_grown();
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = graph_of(grown, 4, side);
  for (int round = 0; round < 2; ++round) {
    note("round %d", round);
    launch(graph, kLimit, side);
    EXPECT(written_scale(grown) == 1);
    launch(graph, 1, side);
    EXPECT(written_scale(grown) == 8);
    launch(graph, 1, side);
    EXPECT(written_scale(grown) == 8);
    // The older entry of the history keeps the scale at 1.
    if (round == 0) update_with(grown, 224);
  }
}

// An input of several tiles, and outputs that take each kind of launch.
TEST(stale, all_blocks_and_launches_of_a_replay_turn_together) {
  enum { kRows = 136, kCols = 136 };
  const bool is_cpu = strcmp(context_info().device, "cpu") == 0;
  const char* configs[] = {NULL, "strategy=split blocks=2", "strategy=reread blocks=2 threads=128"};
  const fp8rt_run* side = new_stream();
  // The small size takes each config and each kind of output once.
  for (int way = 0; way < (is_cpu ? 3 : 9); way += is_cpu ? 1 : (int)sized(1, 4)) {
    note("way %d", way);
    Scaler* scaler = new_grown().scaler;
    Matrix* x = new_matrix("x", FP8RT_FLOAT32, kRows, kCols, (Layout){kAligned});
    for (int i = 0; i < kRows * kCols; ++i) set(x, i / kCols, i % kCols, (float)(i % 449 * 8));
    push(x);
    Quantizing call = {x, new_output(scaler, kRows, kCols, FP8RT_BLOCK_TENSOR),
                       .config = configs[way / 3]};
    if (way % 3 != 0) {
      // By columns, it has the first output's orientation, and takes a launch of its own.
      call.out_transposed =
          new_quantized("out_transposed", FP8RT_E4M3FN, kCols, kRows, FP8RT_BLOCK_TENSOR,
                        (Layout){kAligned, .by_columns = way % 3 == 2}, (Layout){kDense});
    }
    fp8rt_graph* graph = begin_graph(side);
    run_quantize(scaler, call, side);
    OK(fp8rt_graph_end, graph);
    launch(graph, kLimit, side);
    expect_quantized(scaler, call);
    launch(graph, 1, side);
    expect_quantized(new_scaler(dynamic_desc(FP8RT_E4M3FN)), call);
  }
}

TEST(stale, both_operands_of_a_recorded_layer_count) {
  const Grown grown = new_grown();
  const fp8rt_linear_options options =
      SIZED(fp8rt_linear_options, .input_scaler = grown.scaler->handle,
            .weight_scaler = new_grown().scaler->handle);
  Matrix* y = new_matrix("y", FP8RT_FLOAT32, 1, 1, (Layout){kAligned});
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  OK(fp8rt_linear_forward, grown.x->tensor, grown.x->tensor, NULL, y->tensor, NULL, NULL, &options,
     side);
  OK(fp8rt_graph_end, graph);
  for (int stale = 0; stale < 2; ++stale) {
    launch(graph, stale ? 1 : kLimit, side);
    pull(y);
    EXPECT(fabsf(get(y, 0, 0) / (stale ? 64 * 448 * 448 : 448 * 448) - 1) < 1e-3F);
  }
}

TEST(stale, a_recorded_matmuls_output_counts) {
  const Grown grown = new_grown();
  Scaler* exact = new_scaler(static_desc(FP8RT_E4M3FN, 8));
  const Matrix* identity = matrix_of("identity", FP8RT_FLOAT32, 2, 2, (float[]){1, 0, 0, 1});
  const fp8rt_tensor* a = quantize(exact, grown.x, FP8RT_BLOCK_TENSOR)->tensor;
  const fp8rt_tensor* b = quantize(exact, identity, FP8RT_BLOCK_TENSOR)->tensor;
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  OK(fp8rt_matmul, a, b, grown.out->tensor,
     &SIZED(fp8rt_matmul_options, .out_scaler = grown.scaler->handle), side);
  OK(fp8rt_graph_end, graph);
  launch(graph, kLimit, side);
  EXPECT(written_scale(grown) == 1 && get(grown.out->codes, 0, 1) == 8);
  launch(graph, 1, side);
  EXPECT(written_scale(grown) == 8 && get(grown.out->codes, 0, 1) == 1);
  update_with(grown, 224);
  launch(graph, 1, side);
  EXPECT(written_scale(grown) == 1);
}

TEST(stale, a_new_graph_starts_from_nothing) {
  const fp8rt_run* side = new_stream();
  for (int round = 0; round < 2; ++round) {
    const Grown grown = new_grown();
    fp8rt_graph* graph = NULL;
    OK(fp8rt_graph_begin, context, side->stream, &graph);
    serve(grown, 1, side);
    OK(fp8rt_graph_end, graph);
    launch(graph, 1, side);
    EXPECT(written_scale(grown) == 1);
    launch(graph, kLimit, side);
    EXPECT(written_scale(grown) == 8);
    fp8rt_graph_destroy(graph);
  }
}

TEST(stale, a_call_that_is_recorded_stale_stays_so_until_an_update) {
  const Grown grown = new_grown();
  const fp8rt_run* side = new_stream();
  serve(grown, kLimit, NULL);
  OK(fp8rt_synchronize, context, 0);
  fp8rt_graph* graph = graph_of(grown, 1, side);
  launch(graph, 2, side);
  EXPECT(written_scale(grown) == 8);
  update_with(grown, 224);
  launch(graph, 1, side);
  EXPECT(written_scale(grown) == 1);
}

TEST(stale, a_frozen_scale_lasts_in_a_graph) {
  const Grown grown = new_grown();
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = graph_of(grown, 1, side);
  launch(graph, 1, side);
  freeze(grown.scaler, true);
  OK(fp8rt_synchronize, context, 0);
  launch(graph, kLimit + 1, side);
  EXPECT(written_scale(grown) == 1);
}

TEST(stale, updates_that_repeat_an_amax_keep_a_graph_up) {
  const Grown grown = new_grown();
  const fp8rt_tensor* amax = old_amax();
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  serve(grown, 1, side);
  OK(fp8rt_scaler_update, grown.scaler->handle, amax, side);
  OK(fp8rt_graph_end, graph);
  launch(graph, kLimit, side);
  for (int i = 0; i < 2; ++i) {
    launch(graph, 1, side);
    EXPECT(written_scale(grown) == 1);
  }
}

// As a frozen weight's does. The older entry of the history shows which scale is in use.
TEST(stale, an_amax_that_is_the_newest_of_the_history_bears_the_scale_out) {
  const Grown grown = new_grown();
  update_with(grown, 16 * 448);
  update_with(grown, 8 * 448);
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = graph_of(grown, 1, side);
  launch(graph, kLimit + 1, side);
  EXPECT(written_scale(grown) == 8);
  launch(graph, 1, side);
  EXPECT(written_scale(grown) == 16);
}

TEST(stale, an_update_in_a_graph_counts_each_time_that_it_is_launched) {
  const Grown grown = new_grown();
  const fp8rt_tensor* amax = old_amax();
  const fp8rt_run* side = new_stream();
  fp8rt_graph* graph = begin_graph(side);
  OK(fp8rt_scaler_update, grown.scaler->handle, amax, side);
  OK(fp8rt_graph_end, graph);
  serve(grown, kLimit, NULL);
  EXPECT(next_scale(grown) == 8);
  launch(graph, 1, side);
  EXPECT(next_scale(grown) == 1);
}

TEST(stale, a_graph_may_take_turns_on_streams) {
  const Grown grown = new_grown();
  const fp8rt_run* sides[] = {new_stream(), new_stream()};
  fp8rt_graph* graph = graph_of(grown, 1, sides[0]);
  for (int i = 0; i < kLimit; ++i) OK(fp8rt_graph_launch, graph, sides[0]->stream);
  launch(graph, 1, sides[1]);
  OK(fp8rt_synchronize, context, sides[0]->stream);
  EXPECT(written_scale(grown) == 8);
}

TEST(stale, a_graph_in_a_graph_counts_on_the_cpu) {
  context = new_context(SIZED(fp8rt_context_options, .device = "cpu"));
  const Grown grown = new_grown();
  const fp8rt_run* side = new_stream();
  fp8rt_graph* inner = graph_of(grown, 2, side);
  fp8rt_graph* outer = begin_graph(side);
  for (int i = 0; i < 2; ++i) OK(fp8rt_graph_launch, inner, side->stream);
  OK(fp8rt_graph_end, outer);
  launch(outer, kLimit / 2, side);
  EXPECT(written_scale(grown) == 1);
  launch(outer, 1, side);
  EXPECT(written_scale(grown) == 8);
}
