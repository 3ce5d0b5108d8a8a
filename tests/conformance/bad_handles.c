// Descriptions from which no context, tensor, scaler or group may be made.
#include <math.h>

#include "support/scaler.h"

#define TENSOR(...) (&SIZED(fp8rt_tensor_desc, __VA_ARGS__))
#define SCALER(...) (&SIZED(fp8rt_scaler_desc, __VA_ARGS__))
#define OPTIONS(...) (&SIZED(fp8rt_context_options, __VA_ARGS__))

TEST(bad_handles, context_options) {
  fp8rt_context* made = NULL;
  INVALID("device|tpu", fp8rt_context_create, OPTIONS(.device = "tpu"), &made);
  INVALID("device|cuda:-1", fp8rt_context_create, OPTIONS(.device = "cuda:-1"), &made);
  INVALID("device|cuda:0x", fp8rt_context_create, OPTIONS(.device = "cuda:0x"), &made);
  INVALID("device|cuda:", fp8rt_context_create, OPTIONS(.device = "cuda:"), &made);
  REFUSED(FP8RT_UNAVAILABLE, "cuda", fp8rt_context_create, OPTIONS(.device = "cuda:999"), &made);
  INVALID("cpu_threads|-1", fp8rt_context_create, OPTIONS(.cpu_threads = -1), &made);
  INVALID("max_multiprocessors|-2", fp8rt_context_create, OPTIONS(.max_multiprocessors = -2),
          &made);
  INVALID("log_level|3", fp8rt_context_create, OPTIONS(.log_level = 3), &made);
  INVALID("offline_architecture|sm_1", fp8rt_context_create,
          OPTIONS(.offline_architecture = "sm_1"), &made);
  INVALID("device|offline_architecture", fp8rt_context_create,
          OPTIONS(.device = "cpu", .offline_architecture = "sm_90"), &made);
  EXPECT(made == NULL);
}

static void expect_no_tensor(const char* words, const fp8rt_tensor_desc* desc) {
  fp8rt_tensor* made = NULL;
  INVALID(words, fp8rt_tensor_wrap, context, desc, &made);
  INVALID("", fp8rt_tensor_create, context, desc, &made);
  EXPECT(made == NULL);
}

TEST(bad_handles, tensor_descriptions) {
  const fp8rt_dtype f32 = FP8RT_FLOAT32;
  const fp8rt_dtype fp8 = FP8RT_E4M3FN;
  expect_no_tensor("dtype|0", TENSOR(.rows = 1, .cols = 1));
  expect_no_tensor("dtype|20", TENSOR(.dtype = 20));
  expect_no_tensor("-1|negative", TENSOR(.dtype = f32, .rows = -1, .cols = 1));
  expect_no_tensor("layout|4", TENSOR(.dtype = f32, .layout = 4));
  expect_no_tensor("scales_layout|-1", TENSOR(.dtype = fp8, .scales_layout = -1));
  expect_no_tensor("block|8", TENSOR(.dtype = fp8, .block = 8));
  expect_no_tensor("block|float32", TENSOR(.dtype = f32, .block = FP8RT_BLOCK_ROW));
  expect_no_tensor("col_stride|4",
                   TENSOR(.dtype = f32, .layout = FP8RT_LAYOUT_ROW_MAJOR, .col_stride = 4));
  expect_no_tensor("address|0x1002|aligned", TENSOR(.dtype = f32, .address = 0x1002));
  expect_no_tensor("scales_address|0x1001", TENSOR(.dtype = fp8, .scales_address = 0x1001));

  fp8rt_tensor* made = NULL;
  UNSUPPORTED("alignment|512", fp8rt_tensor_create, context, TENSOR(.dtype = f32, .alignment = 512),
              &made);
  INVALID("alignment|24", fp8rt_tensor_wrap, context, TENSOR(.dtype = f32, .alignment = 24), &made);
  INVALID("stride", fp8rt_tensor_create, context, TENSOR(.dtype = f32, .row_stride = 8), &made);
}

TEST(bad_handles, a_stride_left_zero_repeats_nothing) {
  const fp8rt_dtype f32 = FP8RT_FLOAT32;
  const fp8rt_layout by_rows = FP8RT_LAYOUT_ROW_MAJOR;
  fp8rt_tensor* made = NULL;
  INVALID("row_stride is 0|2x3|ROW_MAJOR|BROADCAST", fp8rt_tensor_wrap, context,
          TENSOR(.dtype = f32, .rows = 2, .cols = 3), &made);
  expect_no_tensor("col_stride is 0", TENSOR(.dtype = f32, .rows = 2, .cols = 3, .row_stride = 3));
  expect_no_tensor("row_stride is 0", TENSOR(.dtype = f32, .rows = 2, .cols = 3, .col_stride = 1));
  INVALID("scales_row_stride is 0|scales_layout", fp8rt_tensor_wrap, context,
          TENSOR(FP8RT_E4M3FN, 2, 3, by_rows, .block = FP8RT_BLOCK_ROW), &made);
  expect_no_tensor(
      "scales_col_stride is 0",
      TENSOR(FP8RT_E4M3FN, 2, 300, by_rows, .block = FP8RT_BLOCK_1X128, .scales_row_stride = 3));
  expect_no_tensor("row_stride is 2|pitch|3", TENSOR(f32, 2, 3, by_rows, .row_stride = 2));
  expect_no_tensor("col_stride is -2|pitch",
                   TENSOR(f32, 2, 3, FP8RT_LAYOUT_COLUMN_MAJOR, .col_stride = -2));
  INVALID("BROADCAST|wrap", fp8rt_tensor_create, context, TENSOR(f32, 2, 3, FP8RT_LAYOUT_BROADCAST),
          &made);
  EXPECT(made == NULL);

  // No stride can be missed where it is never taken.
  wrap_tensor(*TENSOR(f32, 1, 3, .col_stride = 1));
  wrap_tensor(*TENSOR(f32, 0, 3));
  wrap_tensor(*TENSOR(FP8RT_E4M3FN, 2, 3, by_rows));
}

TEST(bad_handles, sizes_that_overflow) {
  const fp8rt_dtype f32 = FP8RT_FLOAT32;
  const int64_t four_billion = INT64_C(1) << 32;
  expect_no_tensor("2^48", TENSOR(.dtype = f32, .rows = four_billion, .cols = four_billion));
  expect_no_tensor("2^48", TENSOR(.dtype = f32, .rows = INT64_MAX, .cols = 2));
  expect_no_tensor("negative", TENSOR(.dtype = f32, .rows = INT64_MIN, .cols = INT64_MIN));
  expect_no_tensor("2^48", TENSOR(.dtype = f32, .rows = 1 << 24, .cols = 1 << 24,
                                  .layout = FP8RT_LAYOUT_ROW_MAJOR));
  expect_no_tensor("2^48", TENSOR(.dtype = f32, .rows = 5, .cols = 1, .row_stride = INT64_MIN));
  expect_no_tensor("2^48",
                   TENSOR(.dtype = f32, .rows = 5, .cols = 1, .row_stride = INT64_C(1) << 62));
  expect_no_tensor("address", TENSOR(.dtype = f32, .rows = 2, .cols = 1, .row_stride = -4096,
                                     .address = 0x1000));
  expect_no_tensor("address", TENSOR(.dtype = f32, .rows = 2, .cols = 1, .row_stride = 4096,
                                     .address = UINT64_MAX - 3));
}

TEST(bad_handles, more_memory_than_there_is) {
  // A host may promise more memory than it has, but not more than it can address.
  const int64_t too_many = on_gpu() ? 2 * (int64_t)context_info().memory_bytes : INT64_C(1) << 48;
  fp8rt_tensor* made = NULL;
  REFUSED(FP8RT_OUT_OF_MEMORY, "allocate|bytes", fp8rt_tensor_create, context,
          TENSOR(.dtype = FP8RT_UINT8, .rows = 1, .cols = too_many), &made);
  EXPECT(made == NULL);
  quantize(new_scaler(dynamic_desc(FP8RT_E4M3FN)),
           matrix_of("x", FP8RT_FLOAT32, 1, 2, (float[]){1, 2}), FP8RT_BLOCK_TENSOR);
}

TEST(bad_handles, views_and_addresses) {
  fp8rt_tensor* blocks = create_tensor(
      *TENSOR(.dtype = FP8RT_E4M3FN, .rows = 300, .cols = 4, .block = FP8RT_BLOCK_128X128));
  const Matrix* plain = new_matrix("plain", FP8RT_FLOAT32, 3, 4, (Layout){kDense});
  fp8rt_tensor* made = NULL;
  INVALID("first|64|128", fp8rt_tensor_view_rows, blocks, 64, 1, &made);
  INVALID("first|-1", fp8rt_tensor_view_rows, plain->tensor, -1, 1, &made);
  INVALID("count|3", fp8rt_tensor_view_rows, plain->tensor, 1, 3, &made);
  INVALID("count", fp8rt_tensor_view_rows, plain->tensor, 1, INT64_MAX, &made);
  INVALID("float32|scales", fp8rt_tensor_view_scales, plain->tensor, &made);
  EXPECT(made == NULL);

  INVALID("owns", fp8rt_tensor_set_address, blocks, plain->address, plain->address);
  INVALID("address|aligned", fp8rt_tensor_set_address, plain->tensor, plain->address + 2, 0);
  INVALID("scales_address", fp8rt_tensor_set_address, plain->tensor, plain->address + 4, 4096);
  EXPECT(describe(plain->tensor).address == plain->address);
}

static void expect_no_scaler(const char* words, const fp8rt_scaler_desc* desc) {
  fp8rt_scaler* made = NULL;
  INVALID(words, fp8rt_scaler_create, context, desc, &made);
  INVALID(words, fp8rt_scaler_wrap, context, desc, 0, &made);
  EXPECT(made == NULL);
}

TEST(bad_handles, scaler_descriptions) {
  const fp8rt_dtype fp8 = FP8RT_E4M3FN;
  const fp8rt_scaling delayed = FP8RT_SCALING_DELAYED;
  const fp8rt_scaling fixed = FP8RT_SCALING_STATIC;
  expect_no_scaler("format|0", SCALER());
  expect_no_scaler("format|float32", SCALER(.format = FP8RT_FLOAT32));
  expect_no_scaler("scaling|3", SCALER(.scaling = 3, .format = fp8));
  expect_no_scaler("margin|17", SCALER(.format = fp8, .margin = 17));
  expect_no_scaler("margin|-1", SCALER(.format = fp8, .margin = -1));
  expect_no_scaler("history|-1", SCALER(.scaling = delayed, .format = fp8, .history = -1));
  expect_no_scaler("history|1048577",
                   SCALER(.scaling = delayed, .format = fp8, .history = (1 << 20) + 1));
  expect_no_scaler("algorithm|2", SCALER(.scaling = delayed, .format = fp8, .algorithm = 2));
  expect_no_scaler("overflow|2",
                   SCALER(.scaling = fixed, .format = fp8, .overflow = 2, .scale = 1));

  expect_no_scaler("history|dynamic", SCALER(.format = fp8, .history = 4));
  expect_no_scaler("algorithm|dynamic", SCALER(.format = fp8, .algorithm = 1));
  expect_no_scaler("scale|delayed", SCALER(.scaling = delayed, .format = fp8, .scale = 1));
  expect_no_scaler("overflow|delayed",
                   SCALER(.scaling = delayed, .format = fp8, .overflow = FP8RT_OVERFLOW_NAN));
  expect_no_scaler("margin|static",
                   SCALER(.scaling = fixed, .format = fp8, .margin = 1, .scale = 1));
  expect_no_scaler("power_of_two|static",
                   SCALER(.scaling = fixed, .format = fp8, .power_of_two = 1, .scale = 1));

  const float scales[] = {0, -1, NAN, INFINITY, 0x1.fffffcp-127F, 0x1.000002p126F};
  for (int i = 0; i < COUNT(scales); ++i) {
    expect_no_scaler("scale|2^126", SCALER(.scaling = fixed, .format = fp8, .scale = scales[i]));
  }
}

TEST(bad_handles, groups_and_state_addresses) {
  const fp8rt_scaler_desc desc = delayed_desc(FP8RT_E4M3FN, 2);
  fp8rt_scaler* owning = new_scaler(desc)->handle;
  const Matrix* state = new_matrix("state", FP8RT_FLOAT32, 1, 16, (Layout){kDense});
  fp8rt_scaler* borrowing = NULL;
  INVALID("state_address|aligned", fp8rt_scaler_wrap, context, &desc, state->address + 1,
          &borrowing);
  OK(fp8rt_scaler_wrap, context, &desc, state->address, &borrowing);
  own_scaler(borrowing);
  INVALID("owns", fp8rt_scaler_set_address, owning, state->address);

  fp8rt_group* group = NULL;
  fp8rt_scaler* members[] = {borrowing, owning, borrowing, NULL};
  INVALID("twice", fp8rt_group_create, context, members, 3, &group);
  INVALID("scalers[2]|NULL", fp8rt_group_create, context, members + 1, 3, &group);
  INVALID("count|-1", fp8rt_group_create, context, members, -1, &group);
  INVALID("context", fp8rt_group_create, new_context(SIZED(fp8rt_context_options)), members, 2,
          &group);
  EXPECT(group == NULL);

  // The refused groups must have left no hold on their members.
  OK(fp8rt_scaler_set_address, borrowing, state->address + 4);
  OK(fp8rt_group_create, context, members, 2, &group);
  INVALID("group", fp8rt_scaler_set_address, borrowing, state->address);
  fp8rt_group_destroy(group);
  OK(fp8rt_scaler_set_address, borrowing, state->address);
}
