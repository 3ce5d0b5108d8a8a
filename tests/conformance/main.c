// The suite that every back end passes. README.md beside this file says how to run it.
#include <fnmatch.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/cmocka_headers.h"
#include "support/harness.h"
#include "support/oracle.h"

enum { kUsageError = 2, kSkipped = 77, kMostTests = 512 };

fp8rt_context* context;

static fp8rt_context* tested_context;
static Test* first_test;
static uint64_t suite_seed;

void register_test(Test* test) {
  Test** link = &first_test;
  while (*link) link = &(*link)->next;
  *link = test;
}

fp8rt_context_info context_info(void) {
  fp8rt_context_info info = SIZED(fp8rt_context_info);
  OK(fp8rt_context_describe, context, &info);
  return info;
}

fp8rt_formats native_formats(void) {
  fp8rt_formats formats = SIZED(fp8rt_formats);
  OK(fp8rt_context_native_formats, context, &formats);
  return formats;
}

bool on_gpu(void) { return strcmp(context_info().device, "cpu") != 0; }

void skip_without_gpu(void) {
  if (on_gpu()) return;
  printf("This test needs a GPU.\n");
  skip();
}

int64_t sized(int64_t full, int64_t small) {
  const char* size = getenv("FP8RT_TEST_SIZE");
  return size && strcmp(size, "small") == 0 ? small : full;
}

static void run_one(void** state) {
  const Test* test = *state;
  uint64_t seed = suite_seed;
  for (const char* letter = test->name; *letter; ++letter) seed = seed * 131 + (uint8_t)*letter;
  seed_random(seed);
  context = tested_context;
  test->body();
  end_case();
  const int mismatches = take_mismatch_count();
  if (mismatches > 0) {
    fail_msg("%d mismatches in %s with FP8RT_TEST_SEED=%" PRIu64, mismatches, test->name,
             suite_seed);
  }
}

// Notes are left over only if the test crashed.
static int clean_up(void** state) {
  (void)state;
  print_notes();
  end_case();
  take_mismatch_count();
  return 0;
}

// A hung kernel ends in a time limit, whose signal is the last chance to say what was running.
static void print_notes_and_stop(int number) {
  print_notes();  // NOLINT(bugprone-signal-handler): it only calls write.
  _Exit(128 + number);
}

static bool is_selected(const Test* test, char** patterns, int count) {
  bool has_inclusions = false;
  bool included = false;
  for (int i = 0; i < count; ++i) {
    const bool excludes = patterns[i][0] == '-';
    const char* pattern = patterns[i] + excludes;
    const bool matches = !fnmatch(pattern, test->group, 0) || !fnmatch(pattern, test->name, 0);
    if (excludes && matches) return false;
    has_inclusions |= !excludes;
    included |= matches;
  }
  return included || !has_inclusions;
}

// The default device is the CPU only where there is no GPU at all, so a broken one is not skipped.
static bool machine_has_no_gpu(void) {
  unsetenv("FP8RT_DEVICE");
  if (fp8rt_context_create(NULL, &context, NULL) != FP8RT_OK) return false;
  const bool found = on_gpu();
  fp8rt_context_destroy(context);
  return !found;
}

static int run_selected(const struct CMUnitTest* tests, size_t count) {
  fp8rt_error error = SIZED(fp8rt_error);
  if (fp8rt_context_create(NULL, &tested_context, &error) != FP8RT_OK) {
    printf("%s\n", error.message);
    if (error.status != FP8RT_UNAVAILABLE || !machine_has_no_gpu()) return EXIT_FAILURE;
    printf("Skipped: this run needs a GPU.\n");
    return kSkipped;
  }
  const char* seed = getenv("FP8RT_TEST_SEED");
  suite_seed = seed ? strtoull(seed, NULL, 10) : 1;
  context = tested_context;
  const fp8rt_context_info info = context_info();
  printf("%s (%s, %s), seed %" PRIu64 ", %s size\n", info.device, info.name, info.architecture,
         suite_seed, sized(true, false) ? "full" : "small");

  oracle_initialize();
  (void)signal(SIGTERM, print_notes_and_stop);
  const int failures = _cmocka_run_group_tests("conformance", tests, count, NULL, NULL);
  fp8rt_context_destroy(tested_context);
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char** argv) {
  (void)setvbuf(stdout, NULL, _IOLBF, 0);
  const bool list_only = argc > 1 && strcmp(argv[1], "--list") == 0;
  static struct CMUnitTest tests[kMostTests];
  size_t count = 0;
  for (Test* test = first_test; test; test = test->next) {
    if (!is_selected(test, argv + 1 + list_only, argc - 1 - list_only)) continue;
    if (count == kMostTests) abort();
    tests[count++] = (struct CMUnitTest){test->name, run_one, NULL, clean_up, test};
    if (list_only) printf("%s\n", test->name);
  }
  if (count == 0) {
    printf("No test matches. Usage: %s [--list] [[-]GROUP | [-]PATTERN]...\n", argv[0]);
    return kUsageError;
  }
  return list_only ? EXIT_SUCCESS : run_selected(tests, count);
}
