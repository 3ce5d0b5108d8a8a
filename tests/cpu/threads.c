/* The CPU's thread pool: when it starts, what it may not change, and how it survives a fork. */
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

static const Shape kLarge = {300, 500, 1400, FP8RT_BLOCK_ROW};

static int threads_in_process(void) {
  DIR* tasks = opendir("/proc/self/task");
  if (tasks == NULL) return -1;
  int count = 0;
  for (const struct dirent* task = readdir(tasks); task != NULL; task = readdir(tasks)) {
    count += task->d_name[0] != '.';
  }
  closedir(tasks);
  return count;
}

/* Whether `body` returns true in a child process. */
static bool holds_in_child(bool (*body)(void*), void* argument) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(body(argument) ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): it is there under ThreadSanitizer alone. */
__attribute__((weak)) void __tsan_init(void);

/* It runs first, so that nothing but loading the library has happened. */
static void threads_start_with_the_first_large_problem(void** state) {
  (void)state;
  assert_int_equal(threads_in_process(), 1);
  fp8rt_context* context = cpu_context(3);
  Layer small = layer_create(context, (Shape){32, 32, 32});
  assert_int_not_equal(layer_run(&small, NULL), 0);
  assert_int_equal(threads_in_process(), 1);

  Layer large = layer_create(context, kLarge);
  assert_int_not_equal(layer_run(&large, NULL), 0);
  /* ThreadSanitizer starts a thread of its own beside the first. */
  assert_int_equal(threads_in_process(), __tsan_init != NULL ? 4 : 3);
  layer_destroy(&small);
  layer_destroy(&large);
  fp8rt_context_destroy(context);
}

static void the_default_follows_the_affinity_mask(void** state) {
  (void)state;
  cpu_set_t all;
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
  assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
  fp8rt_context* context = cpu_context(0);
  assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);

  fp8rt_context_info info = {sizeof info};
  assert_ok(fp8rt_context_describe(context, &info, NULL));
  assert_int_equal(info.processors, 1);
  fp8rt_context_destroy(context);
}

static void every_thread_count_gives_the_same_bits(void** state) {
  (void)state;
  const Shape shapes[] = {kLarge,
                          {411, 397, 700, FP8RT_BLOCK_1X128},
                          {3, 701, 9001, FP8RT_BLOCK_TENSOR},
                          {7, 701, 3001, FP8RT_BLOCK_128X128},
                          {2, 5003, 700, FP8RT_BLOCK_1X128, FP8RT_LAYOUT_COLUMN_MAJOR}};
  const int counts[] = {2, 3, 16, 100};
  for (size_t s = 0; s < COUNT(shapes); ++s) {
    const uint64_t expected = result_with_threads(shapes[s], 1);
    for (size_t c = 0; c < COUNT(counts); ++c) {
      assert_int_equal(result_with_threads(shapes[s], counts[c]), expected);
    }
  }
}

static void helpers_do_not_inherit_the_callers_rounding(void** state) {
  (void)state;
  const uint64_t expected = result_with_threads(kLarge, 1);
  fp8rt_context* context = cpu_context(4);
  Layer layer = layer_create(context, kLarge);
  assert_int_equal(fesetround(FE_UPWARD), 0);
  const uint64_t result = layer_run(&layer, NULL);
  const int mode_after = fegetround();
  assert_int_equal(fesetround(FE_TONEAREST), 0);
  assert_int_equal(result, expected);
  assert_int_equal(mode_after, FE_UPWARD);
  layer_destroy(&layer);
  fp8rt_context_destroy(context);
}

typedef struct Caller {
  fp8rt_context* context;
  Layer layer;
  uint64_t expected;
  atomic_bool stop;
  bool agreed;
  pthread_t thread;
} Caller;

static void caller_create(Caller* caller, fp8rt_context* context) {
  *caller = (Caller){context, layer_create(context, kLarge), result_with_threads(kLarge, 1)};
}

static bool gives_expected(const Caller* caller) {
  return layer_run(&caller->layer, NULL) == caller->expected;
}

static void* call_until_stopped(void* argument) {
  Caller* caller = argument;
  caller->agreed = true;
  for (int calls = 0; calls < 3 || !caller->stop; ++calls) caller->agreed &= gives_expected(caller);
  return NULL;
}

static void caller_start(Caller* caller, fp8rt_context* context) {
  caller_create(caller, context);
  assert_int_equal(pthread_create(&caller->thread, NULL, call_until_stopped, caller), 0);
}

static void caller_finish(Caller* caller) {
  caller->stop = true;
  assert_int_equal(pthread_join(caller->thread, NULL), 0);
  layer_destroy(&caller->layer);
  assert_true(caller->agreed);
}

static void callers_share_one_pool(void** state) {
  (void)state;
  fp8rt_context* context = cpu_context(3);
  Caller callers[4];
  for (size_t i = 0; i < COUNT(callers); ++i) caller_start(&callers[i], context);
  for (size_t i = 0; i < COUNT(callers); ++i) caller_finish(&callers[i]);
  fp8rt_context_destroy(context);
}

static bool destroys(void* argument) {
  Caller* caller = argument;
  layer_destroy(&caller->layer);
  fp8rt_context_destroy(caller->context);
  return true;
}

static bool runs_on_new_threads(void* caller) {
  return gives_expected(caller) && threads_in_process() == 3 && destroys(caller);
}

static bool runs_and_forks_again(void* caller) {
  return gives_expected(caller) && holds_in_child(runs_on_new_threads, caller);
}

static void a_child_uses_and_destroys_its_parents_context(void** state) {
  (void)state;
  Caller caller;
  caller_create(&caller, cpu_context(3));
  assert_true(gives_expected(&caller));
  assert_true(holds_in_child(destroys, &caller));
  assert_true(holds_in_child(runs_on_new_threads, &caller));
  assert_true(holds_in_child(runs_and_forks_again, &caller));
  assert_true(gives_expected(&caller));
  destroys(&caller);
}

static void a_child_works_though_the_pool_was_busy(void** state) {
  (void)state;
  Caller caller;
  Caller other;
  caller_create(&caller, cpu_context(3));
  caller_start(&other, caller.context);
  int worked = 0;
  for (int i = 0; i < 10; ++i) worked += holds_in_child(runs_on_new_threads, &caller);
  caller_finish(&other);
  assert_int_equal(worked, 10);
  destroys(&caller);
}

/* No thread can start once the default stack is larger than the address space. */
static bool runs_alone(void* caller) {
  pthread_attr_t huge;
  return pthread_attr_init(&huge) == 0 && pthread_attr_setstacksize(&huge, (size_t)1 << 60) == 0 &&
         pthread_setattr_default_np(&huge) == 0 && gives_expected(caller) &&
         threads_in_process() == 1;
}

static void the_caller_does_the_work_when_no_thread_starts(void** state) {
  (void)state;
  Caller caller;
  caller_create(&caller, cpu_context(3));
  assert_true(holds_in_child(runs_alone, &caller));
  destroys(&caller);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(threads_start_with_the_first_large_problem),
      cmocka_unit_test(the_default_follows_the_affinity_mask),
      cmocka_unit_test(every_thread_count_gives_the_same_bits),
      cmocka_unit_test(helpers_do_not_inherit_the_callers_rounding),
      cmocka_unit_test(callers_share_one_pool),
      cmocka_unit_test(a_child_uses_and_destroys_its_parents_context),
      cmocka_unit_test(a_child_works_though_the_pool_was_busy),
      cmocka_unit_test(the_caller_does_the_work_when_no_thread_starts),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
