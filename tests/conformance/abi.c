// The rules that let programs and the library be built years apart.
#include <string.h>

#include "support/scaler.h"

enum { kUntouched = 0xA5 };

static bool is_untouched(const void* bytes, size_t first, size_t end) {
  for (size_t i = first; i < end; ++i) {
    if (((const uint8_t*)bytes)[i] != kUntouched) return false;
  }
  return true;
}

TEST(abi, the_version_and_status_names_match_the_header) {
  EXPECT(fp8rt_version() ==
         FP8RT_VERSION_MAJOR * 10000 + FP8RT_VERSION_MINOR * 100 + FP8RT_VERSION_PATCH);
  EXPECT(strcmp(fp8rt_status_name(FP8RT_INVALID), "invalid") == 0);
  for (fp8rt_status status = -1; status < FP8RT_INTERNAL; ++status) {
    EXPECT(strcmp(fp8rt_status_name(status), fp8rt_status_name(status + 1)) != 0);
  }
}

TEST(abi, a_struct_shorter_than_any_releases_is_refused) {
  fp8rt_scaler_desc desc = delayed_desc(FP8RT_E5M2, 0);
  fp8rt_scaler* scaler = NULL;
  desc.struct_size = sizeof(void*);
  INVALID("struct_size is 8", fp8rt_scaler_create, context, &desc, &scaler);
  desc.struct_size = offsetof(fp8rt_scaler_desc, reserved);
  INVALID("struct_size", fp8rt_scaler_create, context, &desc, &scaler);
}

TEST(abi, a_longer_struct_is_accepted_if_its_tail_is_zero) {
  struct {
    fp8rt_scaler_desc known;
    uint32_t unknown[4];
  } newer = {dynamic_desc(FP8RT_E4M3FN)};
  newer.known.struct_size = sizeof newer;
  fp8rt_scaler* scaler = NULL;
  OK(fp8rt_scaler_create, context, &newer.known, &scaler);
  own_scaler(scaler);
  newer.unknown[3] = 1;
  UNSUPPORTED("struct_size", fp8rt_scaler_create, context, &newer.known, &scaler);

  struct {
    fp8rt_run known;
    uint64_t unknown;
  } run = {{sizeof run}};
  OK(fp8rt_scaler_freeze, scaler, 0, &run.known);
  run.unknown = 1;
  UNSUPPORTED("run|struct_size", fp8rt_scaler_freeze, scaler, 0, &run.known);
}

TEST(abi, a_struct_that_has_grown_is_accepted_at_its_first_size) {
  fp8rt_context_options options = SIZED(fp8rt_context_options, .device = "cpu");
  options.struct_size = offsetof(fp8rt_context_options, batch_invariant);
  new_context(options);
  options.struct_size -= sizeof options.reserved;
  fp8rt_context* made = NULL;
  INVALID("struct_size", fp8rt_context_create, &options, &made);
}

TEST(abi, a_forgotten_size_or_a_reserved_field_is_refused) {
  fp8rt_scaler_desc desc = dynamic_desc(FP8RT_E4M3FN);
  fp8rt_scaler* scaler = NULL;
  desc.reserved = 1;
  INVALID("reserved", fp8rt_scaler_create, context, &desc, &scaler);
  desc.struct_size = 0;
  INVALID("struct_size|0", fp8rt_scaler_create, context, &desc, &scaler);
  desc.struct_size = UINT32_MAX - 3;
  INVALID("struct_size", fp8rt_scaler_create, context, &desc, &scaler);
  INVALID("struct_size", fp8rt_context_describe, context, &(fp8rt_context_info){0});
  INVALID("run|struct_size", fp8rt_scaler_reset, new_scaler(dynamic_desc(FP8RT_E4M3FN))->handle,
          &(fp8rt_run){0});
  EXPECT(scaler == NULL);
}

TEST(abi, an_output_struct_is_written_only_as_far_as_its_size) {
  struct {
    fp8rt_context_info known;
    uint64_t unknown, beyond;
  } newer;
  memset(&newer, kUntouched, sizeof newer);
  newer.known.struct_size = offsetof(fp8rt_context_info, device);
  INVALID("struct_size", fp8rt_context_describe, context, &newer.known);
  EXPECT(is_untouched(&newer, sizeof newer.known.struct_size, sizeof newer));

  const uint32_t size = newer.known.struct_size = sizeof newer - sizeof newer.beyond;
  OK(fp8rt_context_describe, context, &newer.known);
  EXPECT(newer.known.struct_size == size && newer.known.processors > 0 && newer.unknown == 0);
  EXPECT(is_untouched(&newer, size, sizeof newer));
}

TEST(abi, an_error_record_of_any_size_is_never_overrun) {
  const uint32_t header = offsetof(fp8rt_error, message);
  for (uint32_t size = 0; size < 100; ++size) {
    clear_notes();
    note("struct_size %u", size);
    fp8rt_error error;
    memset(&error, kUntouched, sizeof error);
    error.struct_size = size;
    EXPECT(fp8rt_context_describe(context, NULL, &error) == FP8RT_INVALID);
    EXPECT(is_untouched(&error, size < header ? sizeof size : size, sizeof error));
    if (size >= header) EXPECT(error.status == FP8RT_INVALID);
    if (size > header) EXPECT(memchr(error.message, 0, size - header) != NULL);
  }
}

TEST(abi, a_long_message_is_cut_to_fit) {
  enum { kLength = 10000 };
  const char* device = memset(allocate(kLength + 1, 1), 'x', kLength);
  struct {
    fp8rt_error error;
    uint8_t after[64];
  } record;
  memset(&record, kUntouched, sizeof record);
  record.error.struct_size = sizeof record.error;
  fp8rt_context* made = NULL;
  EXPECT(fp8rt_context_create(&SIZED(fp8rt_context_options, .device = device), &made,
                              &record.error) == FP8RT_INVALID);
  EXPECT(memchr(record.error.message, 0, sizeof record.error.message) != NULL);
  EXPECT(is_untouched(record.after, 0, sizeof record.after));
}

TEST(abi, the_error_record_is_optional_and_written_only_on_failure) {
  EXPECT(fp8rt_context_describe(context, NULL, NULL) == FP8RT_INVALID);
  fp8rt_error error;
  memset(&error, kUntouched, sizeof error);
  error.struct_size = sizeof error;
  EXPECT(fp8rt_synchronize(context, 0, &error) == FP8RT_OK);
  EXPECT(is_untouched(&error, sizeof error.struct_size, sizeof error));
}

TEST(abi, text_gives_its_size_and_stays_within_its_buffer) {
  const Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_scaler_update, scaler->handle, NULL, planned);
  uint64_t size = 0;
  OK(fp8rt_plan_explain, planned->plan, NULL, 0, &size);
  char* text = memset(allocate((int64_t)size + 1, 1), kUntouched, size + 1);
  uint64_t again = 0;
  INVALID("capacity", fp8rt_plan_explain, planned->plan, text, size - 1, &again);
  EXPECT(again == size && is_untouched(text, 0, size + 1));
  OK(fp8rt_plan_explain, planned->plan, text, size + 1, &again);
  EXPECT(size > 1 && strlen(text) == size - 1 && is_untouched(text, size, size + 1));
}

TEST(abi, destroying_null_does_nothing) {
  fp8rt_context_destroy(NULL);
  fp8rt_tensor_destroy(NULL);
  fp8rt_scaler_destroy(NULL);
  fp8rt_group_destroy(NULL);
  fp8rt_stream_destroy(NULL);
  fp8rt_event_destroy(NULL);
  fp8rt_graph_destroy(NULL);
  fp8rt_plan_destroy(NULL);
  OK(fp8rt_synchronize, context, 0);
}

#define NAMES_NULL(argument, ...) INVALID(argument " is NULL", __VA_ARGS__)

static void count_release(void* user) { ++*(int*)user; }

TEST(abi, the_log_is_released_once_after_the_last_child) {
  int releases = 0;
  fp8rt_context_options options =
      SIZED(fp8rt_context_options, .log_user = &releases, .log_release = count_release);
  fp8rt_context* made = NULL;
  fp8rt_stream* child = NULL;
  uint64_t size = 0;
  OK(fp8rt_system_describe, &options, NULL, 0, &size);
  OK(fp8rt_context_create, &options, &made);
  OK(fp8rt_stream_create, made, &child);
  fp8rt_context_destroy(made);
  EXPECT(releases == 0);
  fp8rt_stream_destroy(child);
  EXPECT(releases == 1);

  options.device = "tpu";
  INVALID("device|tpu", fp8rt_context_create, &options, &made);
  EXPECT(releases == 1);
}

TEST(abi, a_null_handle_or_result_is_named_when_making_things) {
  fp8rt_tensor_desc tensor_desc = SIZED(fp8rt_tensor_desc, .dtype = FP8RT_FLOAT32);
  const fp8rt_scaler_desc scaler_desc = dynamic_desc(FP8RT_E4M3FN);
  fp8rt_tensor* tensor = NULL;
  fp8rt_scaler* scaler = NULL;
  fp8rt_group* group = NULL;
  uint64_t size = 0;
  NAMES_NULL("context", fp8rt_context_create, NULL, NULL);
  NAMES_NULL("context", fp8rt_tensor_wrap, NULL, &tensor_desc, &tensor);
  NAMES_NULL("context", fp8rt_tensor_create, NULL, &tensor_desc, &tensor);
  NAMES_NULL("desc", fp8rt_tensor_wrap, context, NULL, &tensor);
  NAMES_NULL("desc", fp8rt_tensor_lay_out, NULL, &size, &size);
  NAMES_NULL("tensor", fp8rt_tensor_create, context, &tensor_desc, NULL);
  NAMES_NULL("tensor", fp8rt_tensor_describe, NULL, &tensor_desc);
  NAMES_NULL("tensor", fp8rt_tensor_view_transposed, NULL, &tensor);
  NAMES_NULL("tensor", fp8rt_tensor_view_rows, NULL, 0, 0, &tensor);
  NAMES_NULL("tensor", fp8rt_tensor_view_scales, NULL, &tensor);
  NAMES_NULL("view", fp8rt_tensor_view_transposed, new_buffer(1), NULL);
  NAMES_NULL("context", fp8rt_scaler_create, NULL, &scaler_desc, &scaler);
  NAMES_NULL("desc", fp8rt_scaler_wrap, context, NULL, 0, &scaler);
  NAMES_NULL("scaler", fp8rt_scaler_create, context, &scaler_desc, NULL);
  NAMES_NULL("saved", fp8rt_scaler_load, context, NULL, 100, &scaler);
  NAMES_NULL("scalers", fp8rt_group_create, context, NULL, 1, &group);
  NAMES_NULL("stream", fp8rt_stream_create, context, NULL);
  NAMES_NULL("event", fp8rt_event_create, context, NULL);
  NAMES_NULL("graph", fp8rt_graph_begin, context, new_stream()->stream, NULL);
  NAMES_NULL("plan", fp8rt_plan_create, context, NULL);
  EXPECT(tensor == NULL && scaler == NULL && group == NULL);
}

TEST(abi, a_null_handle_or_result_is_named_when_using_things) {
  fp8rt_tensor* tensor = new_buffer(1);
  fp8rt_scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN))->handle;
  uint64_t size = 0;
  NAMES_NULL("tensor", fp8rt_tensor_set_address, NULL, 0, 0);
  NAMES_NULL("tensor", fp8rt_tensor_upload, NULL, &size, 1, NULL);
  NAMES_NULL("host", fp8rt_tensor_download, tensor, NULL, 1, NULL);
  NAMES_NULL("scaler", fp8rt_quantize, NULL, tensor, NULL, NULL, NULL, NULL);
  NAMES_NULL("x", fp8rt_quantize, scaler, NULL, NULL, NULL, NULL, NULL);
  NAMES_NULL("out", fp8rt_dequantize, tensor, NULL, NULL);
  NAMES_NULL("x", fp8rt_amax, NULL, FP8RT_BLOCK_TENSOR, tensor, NULL);
  NAMES_NULL("out", fp8rt_copy, tensor, NULL, NULL);
  NAMES_NULL("a", fp8rt_matmul, NULL, tensor, tensor, NULL, NULL);
  NAMES_NULL("b", fp8rt_matmul, tensor, NULL, tensor, NULL, NULL);
  NAMES_NULL("out", fp8rt_matmul, tensor, tensor, NULL, NULL, NULL);
  NAMES_NULL("scaler", fp8rt_scaler_initialize, NULL, NULL);
  NAMES_NULL("scaler", fp8rt_scaler_reset, NULL, NULL);
  NAMES_NULL("scaler", fp8rt_scaler_freeze, NULL, 1, NULL);
  NAMES_NULL("scaler", fp8rt_scaler_update, NULL, NULL, NULL);
  NAMES_NULL("scaler", fp8rt_scaler_save, NULL, NULL, 0, &size, NULL);
  NAMES_NULL("saved", fp8rt_scaler_restore, scaler, NULL, 100, NULL);
  NAMES_NULL("group", fp8rt_group_gather, NULL, tensor, NULL);
  NAMES_NULL("group", fp8rt_group_update, NULL, NULL, NULL);
  NAMES_NULL("context", fp8rt_synchronize, NULL, 0);
  NAMES_NULL("event", fp8rt_event_record, NULL, 0);
  NAMES_NULL("event", fp8rt_event_wait, NULL, 0);
  NAMES_NULL("event", fp8rt_event_synchronize, NULL);
  NAMES_NULL("seconds", fp8rt_event_elapsed, new_event(), new_event(), NULL);
  NAMES_NULL("graph", fp8rt_graph_end, NULL);
  NAMES_NULL("graph", fp8rt_graph_launch, NULL, 0);
  NAMES_NULL("bytes", fp8rt_plan_workspace, new_plan()->plan, NULL);
  NAMES_NULL("plan", fp8rt_plan_explain, NULL, NULL, 0, &size);
  NAMES_NULL("plan", fp8rt_plan_prepare, NULL);
  NAMES_NULL("plan", fp8rt_plan_tune, NULL, NULL, NULL);
  NAMES_NULL("lines", fp8rt_kernels_compile, context, NULL);
}
