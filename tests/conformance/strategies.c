// Every way to find a tensor's amaxes gives the oracle's bytes, alone, side by side and replayed.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "support/scaler.h"

enum { kMostLines = 8, kLineBytes = 64 };

typedef struct {
  int count;
  char at[kMostLines][kLineBytes];
} Lines;

static bool has_clusters(void) {
  const fp8rt_context_info info = context_info();
  return strncmp(info.architecture, "sm_", 3) == 0 && strncmp(info.architecture, "sm_8", 4) != 0;
}

static void add_line(Lines* lines, const char* strategy, int blocks, int threads) {
  (void)snprintf(lines->at[lines->count++], kLineBytes, "strategy=%s blocks=%d threads=%d",
                 strategy, blocks, threads);
}

// So few threads that even a small matrix outgrows their registers and their shared memory.
static Lines small_grids(void) {
  Lines lines = {0};
  add_line(&lines, "cluster", 1, 64);
  if (has_clusters()) add_line(&lines, "cluster", 3, 128);
  add_line(&lines, "split", 5, 512);
  add_line(&lines, "resident", 2, 512);
  add_line(&lines, "resident", 4, 64);
  add_line(&lines, "reread", 3, 128);
  return lines;
}

// One element, anywhere, decides the scale. A block that does not hear of it writes other codes.
static void fill_with_spike(Matrix* x, float magnitude) {
  fill_normal(x, magnitude);
  set(x, random_between(0, x->rows - 1), random_between(0, x->cols - 1), INFINITY);
  set(x, random_between(0, x->rows - 1), random_between(0, x->cols - 1), -37 * magnitude);
  push(x);
}

static Quantizing call_with(const Scaler* scaler, const Matrix* x, int outputs, fp8rt_block block) {
  Quantizing call = {x};
  if (outputs & 1) call.out = new_output(scaler, x->rows, x->cols, block);
  if (outputs & 2) call.out_transposed = new_output(scaler, x->cols, x->rows, block);
  return call;
}

static Quantizing new_call(const Scaler* scaler, const Matrix* x, int outputs) {
  return call_with(scaler, x, outputs, FP8RT_BLOCK_TENSOR);
}

static void poison(Quantizing call) {
  Quantized* outs[] = {call.out, call.out_transposed};
  for (int i = 0; i < COUNT(outs); ++i) {
    if (!outs[i]) continue;
    fill_poison(outs[i]->codes);
    fill_poison(outs[i]->scales);
  }
}

// A delayed scaler goes through it unseeded, and then seeded.
static void check_line(Scaler* scaler, Matrix* x, Quantizing call, const char* line) {
  clear_notes();
  note("x is %d by %d, pinned: %s", (int)x->rows, (int)x->cols, line ? line : "nothing");
  call.config = line;
  OK(fp8rt_scaler_reset, scaler->handle, NULL);
  model_reset(&scaler->model);
  for (int step = 0; step < (scaler->model.desc.scaling == FP8RT_SCALING_DELAYED ? 2 : 1); ++step) {
    fill_with_spike(x, step == 0 ? 3 : 0.5F);
    poison(call);
    check_quantize(scaler, call);
    expect_state(scaler);
    update(scaler);
  }
}

// Until the case ends.
static void use_an_exclusive_device(void) {
  context = new_context(SIZED(fp8rt_context_options, .exclusive_device = 1));
}

static void check_small_grids(fp8rt_scaling scaling, bool exclusive) {
  skip_without_gpu();
  const Lines lines = small_grids();
  for (int i = 0; i < sized(18, 6); ++i) {
    if (exclusive) use_an_exclusive_device();
    const bool any_layout = i % 3 == 2;
    const int64_t rows = i % 2 ? random_between(300, 500) : 8 * random_between(40, 60);
    const int64_t cols = i % 2 ? random_between(300, 700) : 8 * random_between(40, 80);
    Matrix* x = new_matrix("x", kFloatTypes[(i + i / 3) % 3], rows, cols,
                           any_layout ? random_input_layout() : (Layout){kDense, .exact = true});
    Scaler* scaler = new_scaler(random_scaler_desc(scaling, kFp8Formats[i % 4]));
    Quantizing call = new_call(scaler, x, 1 + i / 2 % 3);
    if (any_layout && call.out) {
      call.out = new_quantized("out", kFp8Formats[i % 4], rows, cols, FP8RT_BLOCK_TENSOR,
                               random_output_layout(), (Layout){kDense});
    }
    for (int j = 0; j < lines.count; ++j) check_line(scaler, x, call, lines.at[j]);
    end_case();
  }
}

TEST(strategies, dynamic_with_many_tiles) { check_small_grids(FP8RT_SCALING_DYNAMIC, false); }
TEST(strategies, delayed_with_many_tiles) { check_small_grids(FP8RT_SCALING_DELAYED, false); }

static void check_row_scales(bool exclusive) {
  skip_without_gpu();
  const char* lines[] = {NULL, "strategy=split blocks=1", "strategy=resident blocks=2",
                         "strategy=resident blocks=4 threads=64",
                         "strategy=reread blocks=3 threads=128"};
  for (int i = 0; i < sized(24, 6); ++i) {
    if (exclusive) use_an_exclusive_device();
    const int64_t rows = i % 2 ? random_between(2, 500) : 8 * random_between(40, 60);
    const int64_t cols = i % 2 ? random_between(300, 700) : 8 * random_between(1, 80);
    Matrix* x =
        new_matrix("x", kFloatTypes[(i + i / 4) % 3], rows, cols, (Layout){kDense, .exact = true});
    Scaler* scaler =
        new_scaler(random_scaler_desc(FP8RT_SCALING_DYNAMIC, kFp8Formats[(i + i / 4) % 4]));
    const Quantizing call = call_with(scaler, x, i % 3 == 2 ? 2 : 3, FP8RT_BLOCK_ROW);
    for (int j = 0; j < COUNT(lines); ++j) check_line(scaler, x, call, lines[j]);
    end_case();
  }
}

TEST(strategies, row_scales_with_the_transpose) { check_row_scales(false); }

TEST(strategies, cooperative_grids_on_an_exclusive_device) {
  check_small_grids(FP8RT_SCALING_DYNAMIC, true);
}

TEST(strategies, cooperative_grids_with_row_scales) { check_row_scales(true); }

static void check_listed_lines(fp8rt_scaler_desc desc, int64_t rows, int64_t cols, int outputs) {
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, rows, cols, (Layout){kDense, .exact = true});
  Scaler* scaler = new_scaler(desc);
  const Quantizing call = new_call(scaler, x, outputs);
  const fp8rt_run* planned = new_plan();
  run_quantize(scaler, call, planned);
  char text[8192];
  uint64_t size = 0;
  OK(fp8rt_plan_configs, planned->plan, FP8RT_SPACE_DEFAULT, text, sizeof text, &size);
  EXPECT((size > 1) == on_gpu());

  char* rest = NULL;
  for (char* line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
    if (line == text) EXPECT(strstr(explain(planned), line) != NULL);
    check_line(scaler, x, call, line);
  }
  end_case();
}

TEST(strategies, every_listed_line_for_a_few_rows) {
  check_listed_lines(dynamic_desc(FP8RT_E4M3FN), 3, 4096, 1);
  check_listed_lines(dynamic_desc(FP8RT_E5M2), 24, 4104, 3);
  check_listed_lines(delayed_desc(FP8RT_E4M3FN, 2), 17, 4091, 3);
}

TEST(strategies, every_listed_line_for_a_dynamic_scale) {
  check_listed_lines(dynamic_desc(FP8RT_E4M3FN), sized(2051, 259), sized(2299, 771), 3);
}

TEST(strategies, every_listed_line_for_a_delayed_scale) {
  check_listed_lines(delayed_desc(FP8RT_E4M3FN, 2), sized(2056, 264), sized(2304, 768), 1);
}

static void check_side_by_side(fp8rt_scaler_desc desc, const char* line, int64_t rows,
                               fp8rt_block block) {
  clear_notes();
  note("pinned: %s", line ? line : "nothing");
  Scaler* scaler = new_scaler(desc);
  const fp8rt_run* streams[] = {new_stream(), new_stream()};
  // Each stream takes turns through several, so that launches in the thick of it are checked too.
  Quantizing calls[3 * COUNT(streams)];
  for (int i = 0; i < COUNT(calls); ++i) {
    Matrix* x = new_matrix("x", FP8RT_BFLOAT16, rows, 1024, (Layout){kAligned});
    fill_with_spike(x, ldexpf(1, 2 * i));
    calls[i] = call_with(scaler, x, 3, block);
    calls[i].config = line;
  }
  for (int turn = 0; turn < sized(200, COUNT(calls)); ++turn) {
    run_quantize(scaler, calls[turn % COUNT(calls)], streams[turn % 2]);
  }
  for (int i = 0; i < COUNT(streams); ++i) OK(fp8rt_synchronize, context, streams[i]->stream);
  for (int i = 0; i < COUNT(calls); ++i) expect_quantized(scaler, calls[i]);
  expect_state(scaler);
  end_case();
}

TEST(strategies, small_grids_on_two_streams) {
  skip_without_gpu();
  const Lines lines = small_grids();
  const fp8rt_scaler_desc descs[] = {dynamic_desc(FP8RT_E4M3FN), delayed_desc(FP8RT_E4M3FN, 2)};
  for (int i = 0; i < COUNT(descs) * lines.count; ++i) {
    check_side_by_side(descs[i % 2], lines.at[i / 2], sized(256, 72), FP8RT_BLOCK_TENSOR);
  }
}

// Each grid then gets only a part of the GPU.
static void check_full_grids(fp8rt_scaler_desc desc, fp8rt_block block) {
  skip_without_gpu();
  check_side_by_side(desc, NULL, sized(4352, 136), block);
}

TEST(strategies, dynamic_on_two_streams) {
  check_full_grids(dynamic_desc(FP8RT_E4M3FN), FP8RT_BLOCK_TENSOR);
}
TEST(strategies, delayed_on_two_streams) {
  check_full_grids(delayed_desc(FP8RT_E4M3FN, 2), FP8RT_BLOCK_TENSOR);
}
TEST(strategies, rowwise_on_two_streams) {
  check_full_grids(dynamic_desc(FP8RT_E4M3FN), FP8RT_BLOCK_ROW);
}

// Two graphs at once, each of which holds the call twice.
static void check_replays(fp8rt_scaler_desc desc, const char* line) {
  clear_notes();
  note("pinned: %s", line ? line : "nothing");
  struct {
    Scaler* scaler;
    Matrix* x;
    Quantizing call;
    const fp8rt_run* stream;
    fp8rt_graph* graph;
  } sides[2];
  for (int i = 0; i < COUNT(sides); ++i) {
    sides[i].scaler = new_scaler(desc);
    sides[i].x = new_matrix("x", FP8RT_FLOAT16, sized(520, 136), 640, (Layout){kAligned});
    sides[i].call = new_call(sides[i].scaler, sides[i].x, 1 + 2 * i);
    sides[i].call.config = line;
    sides[i].stream = new_stream();
    sides[i].graph = begin_graph(sides[i].stream);
    for (int call = 0; call < 2; ++call) {
      run_quantize(sides[i].scaler, sides[i].call, sides[i].stream);
    }
    OK(fp8rt_graph_end, sides[i].graph);
  }
  for (int step = 0; step < 3; ++step) {
    for (int i = 0; i < COUNT(sides); ++i) fill_with_spike(sides[i].x, ldexpf(1, 3 * i - step));
    for (int i = 0; i < COUNT(sides); ++i) {
      OK(fp8rt_graph_launch, sides[i].graph, sides[i].stream->stream);
    }
    for (int i = 0; i < COUNT(sides); ++i) {
      OK(fp8rt_synchronize, context, sides[i].stream->stream);
      expect_quantized(sides[i].scaler, sides[i].call);
      expect_state(sides[i].scaler);
      if (step > 0) update(sides[i].scaler);
    }
  }
  end_case();
}

TEST(strategies, under_replay) {
  skip_without_gpu();
  const Lines lines = small_grids();
  for (int i = 0; i <= lines.count; ++i) {
    const char* line = i < lines.count ? lines.at[i] : NULL;
    check_replays(dynamic_desc(FP8RT_E4M3FN), line);
    check_replays(delayed_desc(FP8RT_E4M3FN, 2), line);
  }
}

// Far more tiles than an H100 holds on chip, or has blocks for.
TEST(strategies, a_matrix_that_is_read_again) {
  skip_without_gpu();
  Matrix* x =
      new_matrix("x", FP8RT_BFLOAT16, sized(5200, 520), sized(4104, 264), (Layout){kAligned});
  fill_with_spike(x, 1);
  Scaler* dynamic = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  check_quantize(dynamic, call_with(dynamic, x, 3, FP8RT_BLOCK_ROW));
  check_quantize(dynamic, new_call(dynamic, x, 1));
  Scaler* unseeded = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  for (int outputs = 1; outputs <= 3; outputs += 2) {
    check_quantize(unseeded, new_call(unseeded, x, outputs));
  }
}

TEST(strategies, a_line_that_cannot_run_is_refused) {
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, 40, 50, (Layout){kAligned});
  fill_normal(x, 1);
  const Scaler* dynamic = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  const Scaler* fixed = new_scaler(static_desc(FP8RT_E4M3FN, 1));
  const Quantized* out = new_output(dynamic, x->rows, x->cols, FP8RT_BLOCK_TENSOR);
  const struct {
    const Scaler* scaler;
    const char* line;
    const char* words;
  } cases[] = {
      {dynamic, "strategy=quick blocks=2", "config|strategy=quick|resident"},
      {dynamic, "strategy=split", "config|blocks"},
      {dynamic, "strategy=reread blocks=2 threads=96", "config|threads=96|128"},
      {dynamic, "tile=128x128x128", "config|tile|strategy"},
      {dynamic, "strategy=resident blocks=60000", "config|at most"},
      {dynamic, "strategy=cluster blocks=9", "config|at most"},
      {fixed, "strategy=split blocks=2", "config|amax"},
  };
  for (int i = 0; i < COUNT(cases); ++i) {
    const fp8rt_quantize_options options = SIZED(fp8rt_quantize_options, .config = cases[i].line);
    const char* words = on_gpu() ? cases[i].words : "config|CPU";
    INVALID(words, fp8rt_quantize, cases[i].scaler->handle, x->tensor, out->tensor, NULL, &options,
            NULL);
  }
  expect_unchanged(out->codes);
}
