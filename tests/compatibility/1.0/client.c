/* A program of release 1.0, which calls every function. It is never edited: if it fails, the
 * library has broken its promise. Its numbers are small whole ones, so every result is exact. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fp8rt.h" /* The copy beside this file. */

static fp8rt_error error = {sizeof error};
static fp8rt_context* context;

static void expect(int holds, const char* text, int line) {
  if (holds) return;
  printf("client.c:%d: %s does not hold. The last error: %s\n", line, text, error.message);
  exit(EXIT_FAILURE);
}

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(function, ...) EXPECT(function(__VA_ARGS__, &error) == FP8RT_OK)
#define SIZED(type, ...) ((type){.struct_size = sizeof(type), __VA_ARGS__})

enum { kMostTensors = 64, kMostValues = 16 };

static fp8rt_tensor* tensors[kMostTensors];
static int tensor_count;

static fp8rt_tensor** next_tensor(void) { return &tensors[tensor_count++]; }

static fp8rt_tensor* create(fp8rt_tensor_desc desc) {
  fp8rt_tensor** tensor = next_tensor();
  OK(fp8rt_tensor_create, context, &desc, tensor);
  return *tensor;
}

static fp8rt_tensor* empty(fp8rt_dtype dtype, int64_t rows, int64_t cols) {
  return create(SIZED(fp8rt_tensor_desc, dtype, rows, cols));
}

static fp8rt_tensor* floats(int64_t rows, int64_t cols, const float* values) {
  fp8rt_tensor* tensor = empty(FP8RT_FLOAT32, rows, cols);
  OK(fp8rt_tensor_upload, tensor, values, rows * cols * sizeof(float), NULL);
  return tensor;
}

static int holds(const fp8rt_tensor* tensor, const float* expected) {
  float values[kMostValues];
  fp8rt_tensor_desc desc = SIZED(fp8rt_tensor_desc);
  OK(fp8rt_tensor_describe, tensor, &desc);
  OK(fp8rt_tensor_download, tensor, values, desc.rows * desc.cols * sizeof(float), NULL);
  for (int64_t i = 0; i < desc.rows * desc.cols; ++i) {
    if (values[i] != expected[i]) return 0;
  }
  return 1;
}

#define HOLDS(tensor, ...) EXPECT(holds(tensor, (const float[]){__VA_ARGS__}))

static const float kX[] = {1, 2, 7, 0, -1, 2};

static void count_release(void* user) { ++*(int*)user; }

static void open_context(int* releases) {
  EXPECT(fp8rt_version() >= 10000 && fp8rt_version() < 20000);
  EXPECT(strcmp(fp8rt_status_name(FP8RT_INVALID), "invalid") == 0);
  EXPECT(fp8rt_context_create(&SIZED(fp8rt_context_options, .cpu_threads = -1), &context, &error) ==
             FP8RT_INVALID &&
         error.status == FP8RT_INVALID && error.message[0] != '\0');
  fp8rt_context_options options =
      SIZED(fp8rt_context_options, .device = "cpu", .cpu_threads = 2, .log_release = count_release);
  options.log_user = releases;
  OK(fp8rt_context_create, &options, &context);

  fp8rt_context_info info = SIZED(fp8rt_context_info);
  fp8rt_formats formats = SIZED(fp8rt_formats);
  uint64_t size = 0;
  OK(fp8rt_context_describe, context, &info);
  EXPECT(strcmp(info.device, "cpu") == 0 && info.processors == 2);
  OK(fp8rt_context_native_formats, context, &formats);
  EXPECT(formats.e4m3 == FP8RT_E4M3FN && formats.e5m2 == FP8RT_E5M2);
  OK(fp8rt_system_describe, &options, NULL, 0, &size);
  EXPECT(size > 1);
}

static void borrow_and_view(void) {
  static float first[2] = {1, 2};
  static float second[2] = {3, 4};
  fp8rt_tensor_desc desc = SIZED(fp8rt_tensor_desc, FP8RT_FLOAT32, 1, 2);
  uint64_t bytes = 0;
  uint64_t scales_bytes = 1;
  OK(fp8rt_tensor_lay_out, &desc, &bytes, &scales_bytes);
  EXPECT(bytes >= sizeof first && scales_bytes == 0 && desc.col_stride == 1);
  desc.address = (uintptr_t)first;
  fp8rt_tensor** borrowed = next_tensor();
  OK(fp8rt_tensor_wrap, context, &desc, borrowed);
  HOLDS(*borrowed, 1, 2);
  OK(fp8rt_tensor_set_address, *borrowed, (uintptr_t)second, 0);
  HOLDS(*borrowed, 3, 4);
  fp8rt_tensor** row = next_tensor();
  OK(fp8rt_tensor_view_rows, floats(3, 2, kX), 2, 1, row);
  HOLDS(*row, -1, 2);
}

static void quantize_and_multiply(void) {
  fp8rt_scaler* scaler = NULL;
  OK(fp8rt_scaler_create, context, &SIZED(fp8rt_scaler_desc, .format = FP8RT_E4M3FN), &scaler);
  const fp8rt_tensor* x = floats(2, 3, kX);
  fp8rt_tensor* a = empty(FP8RT_E4M3FN, 2, 3);
  fp8rt_tensor* b = empty(FP8RT_E4M3FN, 3, 2);
  fp8rt_tensor** scales = next_tensor();
  OK(fp8rt_quantize, scaler, x, a, b, &SIZED(fp8rt_quantize_options), NULL);
  OK(fp8rt_tensor_view_scales, a, scales);
  HOLDS(*scales, 1.0F / 64);
  fp8rt_scaler_destroy(scaler);

  fp8rt_tensor* y = empty(FP8RT_FLOAT32, 2, 2);
  fp8rt_matmul_options options =
      SIZED(fp8rt_matmul_options, .bias = floats(1, 2, (const float[]){100, 200}));
  OK(fp8rt_matmul, a, b, y, &options, NULL);
  HOLDS(y, 154, 212, 112, 205);
  OK(fp8rt_matmul, a, b, y, &SIZED(fp8rt_matmul_options, .accumulate = 1), NULL);
  HOLDS(y, 208, 224, 124, 210);

  fp8rt_tensor** back = next_tensor();
  fp8rt_tensor* real = empty(FP8RT_FLOAT32, 2, 3);
  fp8rt_tensor* fnuz = empty(FP8RT_E4M3FNUZ, 2, 3);
  fp8rt_tensor* amax = empty(FP8RT_FLOAT32, 2, 1);
  OK(fp8rt_tensor_view_transposed, b, back);
  OK(fp8rt_copy, *back, fnuz, NULL);
  OK(fp8rt_dequantize, fnuz, real, NULL);
  EXPECT(holds(real, kX));
  OK(fp8rt_amax, x, FP8RT_BLOCK_ROW, amax, NULL);
  HOLDS(amax, 7, 2);
}

static void train_a_layer(void) {
  const fp8rt_linear_options options = SIZED(fp8rt_linear_options, FP8RT_RECIPE_TENSOR);
  const fp8rt_tensor* x = floats(2, 3, kX);
  const fp8rt_tensor* weight = floats(2, 3, (const float[]){7, 0, 1, 2, -4, 0});
  fp8rt_tensor_desc of_input = SIZED(fp8rt_tensor_desc);
  fp8rt_tensor_desc of_weight = SIZED(fp8rt_tensor_desc);
  OK(fp8rt_linear_describe_saved, x, weight, &of_input, &of_weight, &options);
  fp8rt_tensor* saved_input = create(of_input);
  fp8rt_tensor* saved_weight = create(of_weight);
  fp8rt_tensor* y = empty(FP8RT_FLOAT32, 2, 2);
  OK(fp8rt_linear_forward, x, weight, NULL, y, saved_input, saved_weight, &options, NULL);
  HOLDS(y, 14, -6, 2, 4);

  fp8rt_tensor* grad_x = empty(FP8RT_FLOAT32, 2, 3);
  fp8rt_tensor* grad_weight = empty(FP8RT_FLOAT32, 2, 3);
  fp8rt_tensor* grad_bias = empty(FP8RT_FLOAT32, 1, 2);
  OK(fp8rt_linear_backward, floats(2, 2, (const float[]){7, 1, 0, 2}), saved_input, saved_weight,
     grad_x, grad_weight, grad_bias, &options, NULL);
  HOLDS(grad_x, 51, -4, 7, 4, -8, 0);
  HOLDS(grad_weight, 7, 14, 49, 1, 0, 11);
  HOLDS(grad_bias, 7, 3);
}

static void scale_with_delay(void) {
  static float state[FP8RT_STATE_HISTORY + 2] = {9, 9, 9, 9, 9, 9};
  fp8rt_scaler_desc desc =
      SIZED(fp8rt_scaler_desc, FP8RT_SCALING_DELAYED, FP8RT_E4M3FN, .history = 2);
  fp8rt_scaler* scalers[2] = {NULL, NULL};
  fp8rt_tensor** view = next_tensor();
  OK(fp8rt_scaler_wrap, context, &desc, 0, &scalers[0]);
  OK(fp8rt_scaler_set_address, scalers[0], (uintptr_t)state);
  OK(fp8rt_scaler_initialize, scalers[0], NULL);
  OK(fp8rt_quantize, scalers[0], floats(2, 3, kX), NULL, NULL, NULL, NULL);

  char saved[128];
  uint64_t size = 0;
  OK(fp8rt_scaler_save, scalers[0], saved, sizeof saved, &size, NULL);
  OK(fp8rt_scaler_load, context, saved, size, &scalers[1]);
  OK(fp8rt_scaler_describe, scalers[1], &desc);
  EXPECT(desc.scaling == FP8RT_SCALING_DELAYED && desc.history == 2);
  OK(fp8rt_scaler_view_state, scalers[1], view);
  OK(fp8rt_scaler_update, scalers[1], NULL, NULL);
  HOLDS(*view, 1.0F / 64, 64, 0, 0, 7, 0);

  fp8rt_group* group = NULL;
  fp8rt_tensor* amaxes = empty(FP8RT_FLOAT32, 1, 2);
  OK(fp8rt_group_create, context, scalers, 2, &group);
  OK(fp8rt_group_gather, group, amaxes, NULL);
  HOLDS(amaxes, 7, 0);
  OK(fp8rt_group_update, group, floats(1, 2, (const float[]){7, 14}), NULL);
  HOLDS(*view, 1.0F / 32, 32, 0, 0, 14, 7);
  fp8rt_group_destroy(group);

  OK(fp8rt_scaler_freeze, scalers[1], 1, NULL);
  OK(fp8rt_scaler_reset, scalers[1], NULL);
  HOLDS(*view, 0, 0, 0, 1, 0, 0);
  OK(fp8rt_scaler_restore, scalers[1], saved, size, NULL);
  HOLDS(*view, 0, 0, 7, 0, 0, 0);
  fp8rt_scaler_destroy(scalers[0]);
  fp8rt_scaler_destroy(scalers[1]);
}

static void replay_a_graph(void) {
  fp8rt_stream* stream = NULL;
  fp8rt_graph* graph = NULL;
  fp8rt_event* event = NULL;
  OK(fp8rt_stream_create, context, &stream);
  const fp8rt_run run = SIZED(fp8rt_run, .stream = fp8rt_stream_value(stream));
  const fp8rt_tensor* x = floats(2, 3, kX);
  fp8rt_tensor* amax = floats(1, 1, kX);
  OK(fp8rt_graph_begin, context, run.stream, &graph);
  OK(fp8rt_amax, x, FP8RT_BLOCK_TENSOR, amax, &run);
  OK(fp8rt_graph_end, graph);
  HOLDS(amax, 1);

  double seconds = -1;
  OK(fp8rt_graph_launch, graph, run.stream);
  OK(fp8rt_event_create, context, &event);
  OK(fp8rt_event_record, event, run.stream);
  OK(fp8rt_event_wait, event, 0);
  OK(fp8rt_event_synchronize, event);
  OK(fp8rt_event_elapsed, event, event, &seconds);
  OK(fp8rt_synchronize, context, run.stream);
  HOLDS(amax, 7);
  EXPECT(seconds == 0);
  fp8rt_event_destroy(event);
  fp8rt_graph_destroy(graph);
  fp8rt_stream_destroy(stream);
}

static void make_a_plan(void) {
  fp8rt_run run = SIZED(fp8rt_run);
  fp8rt_tune_result result = SIZED(fp8rt_tune_result, .timed = -1);
  uint64_t size = 0;
  OK(fp8rt_plan_create, context, &run.plan);
  OK(fp8rt_matmul, empty(FP8RT_E5M2, 2, 3), empty(FP8RT_E4M3FN, 3, 4), empty(FP8RT_BFLOAT16, 2, 4),
     NULL, &run);
  OK(fp8rt_plan_workspace, run.plan, &size);
  OK(fp8rt_plan_explain, run.plan, NULL, 0, &size);
  EXPECT(size > 1);
  OK(fp8rt_plan_prepare, run.plan);
  OK(fp8rt_plan_configs, run.plan, FP8RT_SPACE_EXHAUSTIVE, NULL, 0, &size);
  OK(fp8rt_plan_tune, run.plan, &SIZED(fp8rt_tune_options), &result);
  EXPECT(result.timed >= 0);
  fp8rt_plan_destroy(run.plan);
  OK(fp8rt_kernels_list, context, FP8RT_SPACE_DEFAULT, NULL, 0, &size);
  OK(fp8rt_kernels_compile, context, "");
}

static void count_entry(void* user, const fp8rt_cache_entry* entry) {
  EXPECT(entry->struct_size >= sizeof *entry && entry->bytes > 0 && strlen(entry->target) > 0);
  ++((int*)user)[entry->is_tuning != 0];
}

static void visit_the_cache(void) {
  int counts[2] = {0, 0};
  OK(fp8rt_cache_visit, "cache", count_entry, counts);
  EXPECT(counts[0] > 0 && counts[1] > 0);
  OK(fp8rt_cache_clear, "no such folder", FP8RT_CACHE_TUNING);
}

int main(void) {
  int releases = 0;
  open_context(&releases);
  borrow_and_view();
  quantize_and_multiply();
  train_a_layer();
  scale_with_delay();
  replay_a_graph();
  make_a_plan();
  visit_the_cache();
  fp8rt_context_destroy(context);
  while (tensor_count > 0) fp8rt_tensor_destroy(tensors[--tensor_count]);
  EXPECT(releases == 1);
  return EXIT_SUCCESS;
}
