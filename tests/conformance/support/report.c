#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cmocka_headers.h"
#include "harness.h"

enum { kMismatchesShown = 16 };

static char notes[8192];
static size_t notes_length;
static int mismatch_count;
static fp8rt_error last_error;

void note(const char* format, ...) {
  char line[sizeof notes / 4];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);

  // A long case keeps its latest lines, which are the nearest to a failure.
  if (notes_length + strlen(line) + sizeof "    \n" > sizeof notes) {
    memmove(notes, notes + notes_length - sizeof notes / 2, sizeof notes / 2);
    notes_length = sizeof notes / 2;
  }
  notes_length +=
      (size_t)snprintf(notes + notes_length, sizeof notes - notes_length, "    %s\n", line);
}

void clear_notes(void) { notes_length = 0; }

// Safe in a signal handler.
void print_notes(void) {
  if (write(STDOUT_FILENO, notes, notes_length) >= 0) clear_notes();
}

void mismatch(const char* format, ...) {
  if (++mismatch_count > kMismatchesShown) return;
  print_notes();
  va_list arguments;
  va_start(arguments, format);
  printf("  MISMATCH ");
  vprintf(format, arguments);
  printf("\n");
  va_end(arguments);
}

int take_mismatch_count(void) {
  const int count = mismatch_count;
  mismatch_count = 0;
  return count;
}

fp8rt_error* blank_error(void) {
  last_error = SIZED(fp8rt_error);
  return &last_error;
}

void require_ok(fp8rt_status status, const char* function, const char* file, int line) {
  if (status == FP8RT_OK) return;
  print_notes();
  fail_msg("%s:%d: %s returned \"%s\": %s", file, line, function, fp8rt_status_name(status),
           last_error.message);
}

static bool mentions_all(const char* message, const char* words) {
  char copy[256];
  (void)snprintf(copy, sizeof copy, "%s", words);
  char* rest = NULL;
  for (const char* word = strtok_r(copy, "|", &rest); word; word = strtok_r(NULL, "|", &rest)) {
    if (!strstr(message, word)) return false;
  }
  return true;
}

void expect_refusal(fp8rt_status status, fp8rt_status expected, const char* words, const char* file,
                    int line) {
  if (status != expected || last_error.status != expected ||
      !mentions_all(last_error.message, words)) {
    mismatch("%s:%d: expected \"%s\" with a message about \"%s\", but got \"%s\": %s", file, line,
             fp8rt_status_name(expected), words, fp8rt_status_name(status), last_error.message);
  }
}

const char* dtype_name(fp8rt_dtype dtype) {
  static const char* const kNames[] = {[FP8RT_FLOAT32] = "float32",   [FP8RT_FLOAT16] = "float16",
                                       [FP8RT_BFLOAT16] = "bfloat16", [FP8RT_UINT8] = "uint8",
                                       [FP8RT_E4M3FN] = "e4m3fn",     [FP8RT_E5M2] = "e5m2",
                                       [FP8RT_E4M3FNUZ] = "e4m3fnuz", [FP8RT_E5M2FNUZ] = "e5m2fnuz",
                                       [FP8RT_INT32] = "int32",       [FP8RT_E8M0FNU] = "e8m0"};
  return kNames[dtype];
}

const char* block_name(fp8rt_block block) {
  static const char* const kNames[] = {"tensor", "row",     "column", "1x128",
                                       "128x1",  "128x128", "1x32",   "32x1"};
  return kNames[block];
}
