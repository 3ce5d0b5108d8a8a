// The tuner, and the configurations that it chooses from.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/cmocka_headers.h"
#include "support/product.h"
#include "support/scaler.h"

// ---- What an offline context can answer

static void go_offline(void) {
  context = new_context(
      SIZED(fp8rt_context_options, .offline_architecture = "sm_90", .ignore_tuning = 1));
}

static fp8rt_tensor* placeholder(fp8rt_tensor_desc desc) {
  uint64_t bytes = 0;
  uint64_t scales_bytes = 0;
  OK(fp8rt_tensor_lay_out, &desc, &bytes, &scales_bytes);
  return wrap_tensor(desc);
}

// Adds a matmul with N = K = 4096 to a plan.
static void plan_layer(const fp8rt_run* planned, int64_t m, Pairing pairing, bool fast_accum) {
  enum { kWidth = 4096 };
  fp8rt_tensor* a =
      placeholder(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, m, kWidth, .block = pairing.a));
  fp8rt_tensor* b = placeholder(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, kWidth, kWidth,
                                      .layout = FP8RT_LAYOUT_COLUMN_MAJOR, .block = pairing.b));
  fp8rt_tensor* out = placeholder(SIZED(fp8rt_tensor_desc, FP8RT_BFLOAT16, m, kWidth));
  const fp8rt_matmul_options options = SIZED(fp8rt_matmul_options, .fast_accum = fast_accum);
  OK(fp8rt_matmul, a, b, out, &options, planned);
}

static const char* configs_of(const fp8rt_run* planned, fp8rt_space space) {
  uint64_t size = 0;
  OK(fp8rt_plan_configs, planned->plan, space, NULL, 0, &size);
  char* text = allocate((int64_t)size, 1);
  OK(fp8rt_plan_configs, planned->plan, space, text, size, &size);
  return text;
}

static int count_lines(const char* text) {
  int count = 0;
  for (; *text; ++text) count += *text == '\n';
  return count;
}

// How many whole lines of `text` equal the first line of `line`.
static int count_equal_lines(const char* text, const char* line) {
  int count = 0;
  for (; *text; text = strchr(text, '\n') + 1) {
    count += strncmp(text, line, strcspn(line, "\n") + 1) == 0;
  }
  return count;
}

TEST(tuning, the_exhaustive_space_has_100_distinct_configurations) {
  go_offline();
  for (int fast_accum = 0; fast_accum < 2; ++fast_accum) {
    const fp8rt_run* planned = new_plan();
    plan_layer(planned, 4096, kScaleKinds[0], fast_accum);
    const char* all = configs_of(planned, FP8RT_SPACE_EXHAUSTIVE);
    const char* likely = configs_of(planned, FP8RT_SPACE_DEFAULT);
    note("%d in the exhaustive space, %d in the default", count_lines(all), count_lines(likely));
    EXPECT(count_lines(all) >= 100);
    EXPECT(count_lines(likely) > 1 && count_lines(likely) < count_lines(all));
    for (const char* line = all; *line; line = strchr(line, '\n') + 1) {
      EXPECT(count_equal_lines(all, line) == 1);
    }
  }
}

// A launch's line is "  kernel | geometry | note", and the lines between them have no '|'.
static int count_distinct_kernels(const char* explained) {
  char* kernels = allocate((int64_t)strlen(explained) + 1, 1);
  char* end = kernels;
  for (const char* line = explained; *line; line = strchr(line, '\n') + 1) {
    const size_t length = strcspn(line, "|\n");
    if (line[length] != '|') continue;
    memcpy(end, line, length);
    end[length] = '\n';
    end[length + 1] = '\0';
    if (count_equal_lines(kernels, end) == 1) end += length + 1;
    *end = '\0';
  }
  note("kernels:\n%s", kernels);
  return count_lines(kernels);
}

static void check_kernels_of_every_m(Pairing pairing, bool fast_accum) {
  go_offline();
  const fp8rt_run* planned = new_plan();
  for (int64_t m = 1; m <= 16384; m += sized(1, 61)) plan_layer(planned, m, pairing, fast_accum);
  const int count = count_distinct_kernels(explain(planned));
  EXPECT(count >= 1 && count <= 24);
  end_case();
}

TEST(tuning, every_m_up_to_16384_needs_at_most_24_kernels) {
  for (int i = 0; i < COUNT(kScaleKinds); ++i) check_kernels_of_every_m(kScaleKinds[i], false);
  check_kernels_of_every_m(kScaleKinds[0], true);
  check_kernels_of_every_m(kScaleKinds[1], true);
}

TEST(tuning, an_offline_context_cannot_tune) {
  go_offline();
  const fp8rt_run* planned = new_plan();
  plan_layer(planned, 64, kScaleKinds[0], false);
  INVALID("offline|GPU", fp8rt_plan_tune, planned->plan, NULL, NULL);
}

// ---- Searches

// A cache of their own keeps their winners from other tests and from the user. They share its
// kernels, so that each is compiled once.
static char cache_dir[] = "/tmp/fp8rt-tuning-XXXXXX";

static void remove_cache(void) {
  const char* const parts[] = {[FP8RT_CACHE_KERNELS] = "kernels", [FP8RT_CACHE_TUNING] = "tuning"};
  for (fp8rt_cache_part part = 0; part < COUNT(parts); ++part) {
    char path[sizeof cache_dir + 16];
    (void)snprintf(path, sizeof path, "%s/%s", cache_dir, parts[part]);
    fp8rt_cache_clear(cache_dir, part, NULL);
    rmdir(path);
  }
  rmdir(cache_dir);
}

static void open_cache(bool ignore_tuning) {
  context = new_context(
      SIZED(fp8rt_context_options, .cache_dir = cache_dir, .ignore_tuning = ignore_tuning));
}

static void start_untuned(void) {
  static bool has_cache = false;
  skip_without_gpu();
  if (!has_cache && (!mkdtemp(cache_dir) || atexit(remove_cache) != 0)) {
    fail_msg("cannot create %s", cache_dir);
  }
  has_cache = true;
  OK(fp8rt_cache_clear, cache_dir, FP8RT_CACHE_TUNING);
  open_cache(false);
}

typedef struct {
  fp8rt_space space;
  int cancel_after;  // This many candidates. 0 never cancels, and -1 does so at the first step.

  fp8rt_tune_result result;
  int64_t done, total;
  int candidates;
} Search;

static int32_t watch(void* user, const fp8rt_tune_progress* progress) {
  Search* search = user;
  EXPECT(progress->done == search->done + 1 && progress->done <= progress->total);
  EXPECT(search->done == 0 || progress->total == search->total);
  search->done = progress->done;
  search->total = progress->total;
  if (*progress->config) ++search->candidates;
  if (*progress->failure) {
    mismatch("\"%s\" was rejected, because %s", progress->config, progress->failure);
  } else {
    EXPECT((progress->seconds > 0) == (*progress->config != '\0'));
  }
  return search->cancel_after != 0 && search->candidates >= search->cancel_after;
}

static Search tune(const fp8rt_run* planned, Search search) {
  const fp8rt_tune_options options = SIZED(fp8rt_tune_options, search.space, watch, &search);
  search.result = SIZED(fp8rt_tune_result);
  if (search.cancel_after == 0) {
    OK(fp8rt_plan_tune, planned->plan, &options, &search.result);
    EXPECT(search.done == search.total);
  } else {
    REFUSED(FP8RT_CANCELLED, "cancelled", fp8rt_plan_tune, planned->plan, &options, &search.result);
    EXPECT(search.done < search.total);
  }
  EXPECT(search.result.timed + search.result.rejected == search.candidates);
  return search;
}

static const fp8rt_run* plan_of(const Product* product) {
  const fp8rt_run* planned = new_plan();
  run_product(product, planned);
  return planned;
}

static bool is_tuned(const fp8rt_run* planned) { return strstr(explain(planned), "(tuned)"); }

static const Product* new_ragged(void) {
  return new_product(
      (Problem){sized(203, 67), sized(517, 133), sized(1100, 300), .out_type = FP8RT_BFLOAT16});
}

TEST(tuning, a_weight_only_winner_is_stored) {
  const Problem problem = {9, sized(517, 40), sized(1100, 300), .a_format = FP8RT_BFLOAT16};
  start_untuned();
  EXPECT(tune(plan_of(new_product(problem)), (Search){0}).result.timed > 1);
  open_cache(false);
  const Product* product = new_product(problem);
  EXPECT(is_tuned(plan_of(product)));
  run_and_expect(product);
}

TEST(tuning, a_search_times_every_candidate_and_later_contexts_use_its_winner) {
  start_untuned();
  const fp8rt_run* planned = plan_of(new_ragged());
  EXPECT(!is_tuned(planned));
  const fp8rt_tune_result result = tune(planned, (Search){0}).result;
  note("heuristic %g s, best %g s: %s", result.default_seconds, result.best_seconds,
       explain(planned));
  EXPECT(result.timed == count_lines(configs_of(planned, FP8RT_SPACE_DEFAULT)));
  EXPECT(result.best_seconds > 0 && result.best_seconds <= result.default_seconds);
  EXPECT(is_tuned(planned));

  open_cache(false);
  const Product* product = new_ragged();
  EXPECT(strcmp(explain(plan_of(product)), explain(planned)) == 0);
  run_and_expect(product);
  EXPECT(context_info().kernels_compiled == 0);

  open_cache(true);
  EXPECT(!is_tuned(plan_of(new_ragged())));
}

// Over ragged rows, over ragged K, and in a batch.
static const fp8rt_run* plan_grouped(int form) {
  enum { kGroups = 3, kRows = 150, kPadded = 128 * (kRows / 128 + kGroups), kWidth = 48 };
  const int64_t m = form == 0 ? kRows : 40;
  const int64_t k = form == 1 ? kPadded : 144;
  fp8rt_tensor* a =
      placeholder(SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, m, k, .block = FP8RT_BLOCK_1X128,
                        .matrices = form == 2 ? kGroups : 1));
  fp8rt_tensor* b = placeholder(
      SIZED(fp8rt_tensor_desc, FP8RT_E4M3FN, k, kWidth, .layout = FP8RT_LAYOUT_COLUMN_MAJOR,
            .block = FP8RT_BLOCK_128X1, .matrices = form == 1 ? 1 : kGroups));
  fp8rt_tensor* out = placeholder(
      SIZED(fp8rt_tensor_desc, FP8RT_BFLOAT16, m, kWidth, .matrices = form == 0 ? 1 : kGroups));
  const fp8rt_tensor* ends = placeholder(SIZED(fp8rt_tensor_desc, FP8RT_INT32, 1, kGroups));
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_matmul, a, b, out,
     &SIZED(fp8rt_matmul_options, .ends = form == 2 ? NULL : ends,
            .total_rows = form == 1 ? kRows : 0, .ragged_k = form == 1),
     planned);
  return planned;
}

TEST(tuning, a_search_times_every_candidate_for_groups) {
  start_untuned();
  for (int form = 0; form < 3; ++form) {
    const fp8rt_run* planned = plan_grouped(form);
    EXPECT(!is_tuned(planned));
    const int lines = count_lines(configs_of(planned, FP8RT_SPACE_DEFAULT));
    EXPECT(lines > 1 && tune(planned, (Search){0}).result.timed == lines);
    open_cache(false);
    EXPECT(is_tuned(plan_grouped(form)));
  }
}

static const fp8rt_run* plan_quantizing(fp8rt_scaler_desc desc, Scaler** scaler, Quantizing* call) {
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, sized(2100, 130), sized(4091, 251), (Layout){kDense});
  fill_normal(x, 1);
  *scaler = new_scaler(desc);
  *call = (Quantizing){x, new_output(*scaler, x->rows, x->cols, FP8RT_BLOCK_TENSOR),
                       new_output(*scaler, x->cols, x->rows, FP8RT_BLOCK_TENSOR)};
  const fp8rt_run* planned = new_plan();
  run_quantize(*scaler, *call, planned);
  return planned;
}

TEST(tuning, a_search_times_every_strategy_for_quantizing) {
  start_untuned();
  const fp8rt_scaler_desc descs[] = {dynamic_desc(FP8RT_E4M3FN), delayed_desc(FP8RT_E5M2, 3)};
  for (int i = 0; i < COUNT(descs); ++i) {
    Scaler* scaler = NULL;
    Quantizing call;
    const fp8rt_run* planned = plan_quantizing(descs[i], &scaler, &call);
    EXPECT(!is_tuned(planned));
    const char* lines = configs_of(planned, FP8RT_SPACE_DEFAULT);
    EXPECT(strstr(lines, "split blocks=128") && strstr(lines, "split blocks=512"));
    EXPECT(tune(planned, (Search){0}).result.timed == count_lines(lines));
    expect_unchanged(call.out->codes);
    expect_state(scaler);

    open_cache(false);
    EXPECT(strcmp(explain(plan_quantizing(descs[i], &scaler, &call)), explain(planned)) == 0);
    EXPECT(is_tuned(planned));
    check_quantize(scaler, call);
  }
}

TEST(tuning, a_search_leaves_the_callers_data_and_scalers_alone) {
  start_untuned();
  const Product* product =
      new_product((Problem){37, 256, 520, FP8RT_BLOCK_1X128, FP8RT_BLOCK_128X128,
                            .bias_type = FP8RT_BFLOAT16, .a_layout = {kOddPitch}});
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  Quantized* out = new_output(scaler, 37, 256, FP8RT_BLOCK_TENSOR);
  fp8rt_matmul_options options = options_of(product);
  options.out_scaler = scaler->handle;
  const fp8rt_run* planned = plan_of(product);
  OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor, &options, planned);
  EXPECT(tune(planned, (Search){0}).result.timed > 0);

  const Matrix* const matrices[] = {product->a->codes,  product->a->scales, product->b->codes,
                                    product->b->scales, product->bias,      product->out,
                                    out->codes,         out->scales};
  for (int i = 0; i < COUNT(matrices); ++i) expect_unchanged(matrices[i]);
  expect_state(scaler);

  // The FP8 output still equals the float32 one, quantized.
  run_and_expect(product);
  OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor, &options, NULL);
  expect_quantized(scaler, (Quantizing){product->out, out});
}

TEST(tuning, an_mxfp8_winner_is_stored_and_found_again) {
  start_untuned();
  const Product* product = new_product((Problem){37, 72, 200, FP8RT_BLOCK_1X32, FP8RT_BLOCK_32X1});
  const fp8rt_tune_result result = tune(plan_of(product), (Search){0}).result;
  EXPECT(result.timed > 0 && result.rejected == 0);
  open_cache(false);
  const Product* again = new_product(product->problem);
  EXPECT(is_tuned(plan_of(again)));
  run_and_expect(again);
}

// The check has wider limits here, and an earlier output to put back before each candidate.
TEST(tuning, no_right_answer_is_rejected_with_fast_accumulation_into_the_output) {
  start_untuned();
  const Product* product = new_product((Problem){70, 131, 4096, FP8RT_BLOCK_ROW, FP8RT_BLOCK_COLUMN,
                                                 .out_type = FP8RT_FLOAT16, .accumulate = true,
                                                 .fast_accum = true, .out_layout = {kOddPitch}});
  EXPECT(tune(plan_of(product), (Search){0}).result.timed > 0);
  expect_unchanged(product->out);
  run_and_expect(product);
}

TEST(tuning, a_cancelled_search_keeps_the_best_so_far) {
  start_untuned();
  const fp8rt_run* planned = plan_of(new_ragged());
  EXPECT(tune(planned, (Search){.cancel_after = -1}).done == 1);
  EXPECT(!is_tuned(planned));

  const fp8rt_tune_result result = tune(planned, (Search){.cancel_after = 1}).result;
  EXPECT(result.timed == 1 && result.best_seconds > 0);
  open_cache(false);
  EXPECT(is_tuned(plan_of(new_ragged())));
}

TEST(tuning, what_cannot_work_is_counted_by_reason_before_compiling) {
  start_untuned();
  const fp8rt_run* planned = new_plan();
  plan_layer(planned, 4096, kScaleKinds[0], false);
  const Search search = tune(planned, (Search){FP8RT_SPACE_EXHAUSTIVE, .cancel_after = -1});
  EXPECT(search.total > count_lines(configs_of(planned, FP8RT_SPACE_EXHAUSTIVE)));
  EXPECT(search.result.dropped_shared_memory > 0);
  EXPECT(search.result.dropped_registers > 0);
  if (!strstr(explain(planned), "matmul_sm90")) return;
  EXPECT(search.result.dropped_k_block > 0);
  EXPECT(search.result.dropped_transfer > 0);
}
