// Logging, tuning and the cache: all that C calls back into C++ for.
#include <ftw.h>

#include <cstdlib>

#include "support.hpp"

// The linker's --wrap sends the binding's calls to the first, and the second to the library.
extern "C" decltype(fp8rt_plan_tune) tune_or_play asm("__wrap_fp8rt_plan_tune");
extern "C" decltype(fp8rt_plan_tune) librarys_tune asm("__real_fp8rt_plan_tune");

namespace {

/// If positive, fp8rt_plan_tune plays a search of so many steps.
int steps_to_play = 0;

class Folder {
 public:
  Folder() { assert_non_null(mkdtemp(path_.data())); }
  Folder(const Folder&) = delete;
  ~Folder() {
    const auto erase = [](const char* file, const struct stat*, int, FTW*) {
      return std::remove(file);
    };
    nftw(path_.c_str(), erase, 4, FTW_DEPTH | FTW_PHYS);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_ = P_tmpdir "/fp8rt-cpp-XXXXXX";
};

void skip_without_nvrtc() {
  if (has(describe_system(), "no usable NVRTC")) skip();
}

/// Compiles for a GPU without one, which is the only work that logs on every machine.
Context offline(const Folder& cache, LogFunction log) {
  return Context({.offline_architecture = "sm_90",
                  .cache_dir = cache.path(),
                  .log_level = LogLevel::info,
                  .log = std::move(log)});
}

/// A plan whose one call needs the kernel "fill".
Plan plan_to_fill(const Context& context) {
  Plan plan(context);
  Scaler::wrap(context, {.scaling = Scaling::delayed}).initialize({.plan = plan});
  return plan;
}

/// The callback holds a copy of `lines`, so their use_count tells whether it is alive.
LogFunction appending_to(const std::shared_ptr<std::string>& lines) {
  return [lines](LogLevel level, std::string_view message) {
    if (level == LogLevel::info) lines->append(message);
  };
}

void each_kind_of_child_keeps_the_log() {
  const auto lines = std::make_shared<std::string>();
  const auto check = [&](auto make) {
    auto child = make(Context({.device = "cpu", .log = appending_to(lines)}));
    assert_int_equal(lines.use_count(), 2);
    child = {};
    assert_int_equal(lines.use_count(), 1);
  };
  check([](const Context& c) { return Tensor(c, {}).transposed(); });
  check([](const Context& c) { return Tensor::wrap(c, {}); });
  check([](const Context& c) { return Scaler::load(c, Scaler(c, {}).save()).state(); });
  check([](const Context& c) { return Scaler::wrap(c, {}); });
  check([](const Context& c) { return Group(c, {}); });
  check([](const Context& c) { return Stream(c); });
  check([](const Context& c) { return Event(c); });
  check([](const Context& c) { return Graph::record(c, Stream(c), [] {}); });
  check([](const Context& c) { return Plan(c); });
}

void a_child_logs_after_its_context_is_gone() {
  skip_without_nvrtc();
  const Folder cache;
  const auto lines = std::make_shared<std::string>();
  const Plan plan = plan_to_fill(offline(cache, appending_to(lines)));
  plan.prepare();
  assert_true(has(*lines, "compiled fill"));
}

void a_released_child_still_logs() {
  skip_without_nvrtc();
  const Folder cache;
  const auto lines = std::make_shared<std::string>();
  fp8rt_plan* plan = plan_to_fill(offline(cache, appending_to(lines))).release();
  Plan(plan, Ownership::adopt).prepare();
  assert_true(has(*lines, "compiled fill"));
}

void a_child_made_in_c_keeps_the_log() {
  skip_without_nvrtc();
  const Folder cache;
  const auto lines = std::make_shared<std::string>();
  // A borrowed handle knows nothing of the callback, just as C does not.
  const Plan plan =
      plan_to_fill(Context(offline(cache, appending_to(lines)).get(), Ownership::borrow));
  plan.prepare();
  assert_true(has(*lines, "compiled fill"));
}

void a_log_that_throws_fails_nothing() {
  skip_without_nvrtc();
  const Folder cache;
  int thrown = 0;
  const Context context = offline(cache, [&](LogLevel, std::string_view) {
    ++thrown;
    throw std::runtime_error("the disk is full");
  });
  plan_to_fill(context).prepare();
  assert_true(thrown > 0);
  assert_int_equal(context.info().kernels_compiled, 1);
}

void kernels_enter_and_leave_the_cache() {
  skip_without_nvrtc();
  const Folder cache;
  const Context context = offline(cache, {});
  std::vector<std::string> kernels = context.kernels();
  std::erase_if(kernels,
                [](const std::string& line) { return line != "fill" && line != "gather"; });
  context.compile(kernels);

  clear_cache(CachePart::tuning, cache.path());
  const std::vector<CacheEntry> entries = cache_entries(cache.path());
  assert_int_equal(entries.size(), 2);
  for (const CacheEntry& entry : entries) {
    assert_int_equal(std::erase(kernels, entry.contents), 1);
    assert_int_equal(entry.bytes, read_file(entry.path).size());
    assert_true(has(entry.target, "sm_90") && entry.damage.empty() && !entry.is_tuning);
  }
  clear_cache(CachePart::kernels, cache.path());
  assert_true(cache_entries(cache.path()).empty());
}

struct Interrupt : std::exception {};

/// Whether tuning gives back the very exception that its callback throws at the first step.
bool rethrows(const Plan& plan) {
  int calls = 0;
  try {
    plan.tune({.progress = [&](const TuneProgress&) -> bool {
      ++calls;
      throw Interrupt{};
    }});
  } catch (const Interrupt&) {
    return calls == 1;
  }
  return false;
}

void progress_can_stop_a_played_search() {
  const Plan plan(device());
  steps_to_play = 5;
  const TuneResult whole = plan.tune();
  const TuneResult stopped = plan.tune({.progress = [](const TuneProgress& step) {
    return step.config == "candidate" && step.total == 5 && step.done < 3;
  }});
  const bool rethrown = rethrows(plan);
  steps_to_play = 0;
  assert_true(whole.timed == 5 && !whole.cancelled);
  assert_true(stopped.timed == 3 && stopped.cancelled);
  assert_true(rethrown);
}

void progress_can_stop_the_devices_search() {
  const Folder cache;
  const Context context({.cache_dir = cache.path()});
  const Tensor a(context, {.dtype = DType::e4m3fn, .rows = 16, .cols = 128});
  Tensor y(context, {.rows = 16, .cols = 16});
  Plan plan(context);
  matmul(a, a.transposed(), y, {}, {.plan = plan});
  const bool searches = context.info().device != "cpu";
  assert_int_equal(plan.tune({.progress = [](const TuneProgress&) { return false; }}).cancelled,
                   searches);
  assert_int_equal(rethrows(plan), searches);
  assert_refused(plan.tune({.space = Space{7}}), "space is 7");
}

}  // namespace

fp8rt_status tune_or_play(const fp8rt_plan* plan, const fp8rt_tune_options* options,
                          fp8rt_tune_result* result, fp8rt_error* error) {
  if (steps_to_play == 0) return librarys_tune(plan, options, result, error);
  while (result->timed < steps_to_play) {
    const fp8rt_tune_progress step{sizeof step, 0, ++result->timed, steps_to_play, "candidate",
                                   "",          1};
    if (options->progress && options->progress(options->progress_user, &step))
      return FP8RT_CANCELLED;
  }
  return FP8RT_OK;
}

int test_callbacks() {
  const CMUnitTest tests[] = {
      TEST(each_kind_of_child_keeps_the_log),  TEST(a_child_logs_after_its_context_is_gone),
      TEST(a_released_child_still_logs),       TEST(a_child_made_in_c_keeps_the_log),
      TEST(a_log_that_throws_fails_nothing),   TEST(kernels_enter_and_leave_the_cache),
      TEST(progress_can_stop_a_played_search), TEST(progress_can_stop_the_devices_search)};
  return cmocka_run_group_tests_name("callbacks", tests, nullptr, nullptr);
}
