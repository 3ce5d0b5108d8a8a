// What every test uses: registration, reporting, ownership and random numbers. Only the thread
// that runs the test may call any of it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "fp8rt.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// A zeroed struct of the ABI with its size set, and then the given fields.
#define SIZED(type, ...) ((type){.struct_size = sizeof(type), __VA_ARGS__})

// ---- Tests

typedef struct Test {
  const char* group;
  const char* name;  // "group.what_it_checks"
  void (*body)(void);
  struct Test* next;
} Test;

void register_test(Test* test);

#define TEST(group, name)                                          \
  static void name(void);                                          \
  __attribute__((constructor)) static void register_##name(void) { \
    static Test test = {#group, #group "." #name, name};           \
    register_test(&test);                                          \
  }                                                                \
  static void name(void)

// Where the helpers make things. Each test starts with the device under test.
extern fp8rt_context* context;

fp8rt_context_info context_info(void);
fp8rt_formats native_formats(void);
bool on_gpu(void);
void skip_without_gpu(void);

// `full`, or `small` under FP8RT_TEST_SIZE=small.
int64_t sized(int64_t full, int64_t small);

// ---- Reporting

// Adds a line to the description of the current case, which is printed only if it fails.
__attribute__((format(printf, 1, 2))) void note(const char* format, ...);
void clear_notes(void);
void print_notes(void);

// Fails the test at its end, so that one run shows several failures.
__attribute__((format(printf, 1, 2))) void mismatch(const char* format, ...);
int take_mismatch_count(void);

#define EXPECT(condition) \
  ((condition) ? (void)0 : mismatch("%s:%d: expected %s", __FILE__, __LINE__, #condition))

// Calls a function of the library with an error record as its last argument. If OK's call fails,
// the test ends at once. A refusal's message must contain each of the '|'-separated `words`.
#define OK(function, ...) \
  require_ok(function(__VA_ARGS__, blank_error()), #function, __FILE__, __LINE__)
#define REFUSED(status, words, function, ...) \
  expect_refusal(function(__VA_ARGS__, blank_error()), status, words, __FILE__, __LINE__)
#define INVALID(...) REFUSED(FP8RT_INVALID, __VA_ARGS__)
#define UNSUPPORTED(...) REFUSED(FP8RT_UNSUPPORTED, __VA_ARGS__)

fp8rt_error* blank_error(void);
void require_ok(fp8rt_status status, const char* function, const char* file, int line);
void expect_refusal(fp8rt_status status, fp8rt_status expected, const char* words, const char* file,
                    int line);

const char* dtype_name(fp8rt_dtype dtype);
const char* block_name(fp8rt_block block);

// ---- Ownership. What a case owns is destroyed by end_case, or when the test ends.

void* allocate(int64_t count, size_t size);  // Zeroed.
fp8rt_tensor* own_tensor(fp8rt_tensor* tensor);
fp8rt_scaler* own_scaler(fp8rt_scaler* scaler);
fp8rt_group* own_group(fp8rt_group* group);
fp8rt_context* new_context(fp8rt_context_options options);
fp8rt_event* new_event(void);
fp8rt_graph* begin_graph(const fp8rt_run* run);

// Runs that name a new stream, and a new plan.
fp8rt_run* new_stream(void);
fp8rt_run* new_plan(void);
const char* explain(const fp8rt_run* planned);

// Destroys one thing early.
void destroy_now(const void* owned);
void end_case(void);

// ---- Random numbers. Each test starts from its own name and $FP8RT_TEST_SEED.

void seed_random(uint64_t seed);
uint64_t random_bits(void);
int64_t random_between(int64_t first, int64_t last);
bool one_in(int chances);
float random_uniform(void);  // In [0, 1).
float random_normal(void);

// From 1 to `largest`: as often small as large, and often next to a multiple of a tile's size.
int64_t random_size(int64_t largest);

#define PICK(array) ((array)[random_between(0, COUNT(array) - 1)])

extern const fp8rt_dtype kFp8Formats[4];
extern const fp8rt_dtype kFloatTypes[3];
extern const fp8rt_block kBlocks[6];
