// Each use of the cache, with each of its file calls failing in turn.
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "cache_user.hpp"
#include "core/error.hpp"
#include "file_calls.hpp"

namespace fp8rt::test {
namespace {

struct Fault {
  const char* name;
  int answer;
  std::set<Call> calls;      ///< Those that it strikes; none means all.
  bool lasts = false;        ///< It strikes every later one too.
  bool is_harmless = false;  ///< The user must notice nothing.
};

std::vector<Fault> faults() {
  return {{"EIO", EIO},
          {"a dead disk", EIO, {}, true},
          {"a full disk", ENOSPC, {Call::create, Call::write, Call::mkdir, Call::rename}, true},
          {"writes of nothing", kNothing, {Call::write}, true},
          {"EINTR", EINTR, {}, false, true},
          {"short transfers", kHalf, {Call::read, Call::write}, true, true},
          {"no locks", ENOLCK, {Call::lock}, true, true},
          {"no fsync", EINVAL, {Call::sync}, true, true}};
}

// The cache that most uses start from. Kernels 0 and 1 fill it, and problem 0 is not baked.
constexpr uint64_t kLimit = CacheUser::room_for(2);
constexpr int kBakedKernel = 9;
constexpr int kBakedProblem = 1;
constexpr size_t kEntries = 5;

fs::path saved_folder() { return folder() / "saved"; }

void save_full_cache() {
  CacheUser baker({.bakes = true});
  CacheUser user;
  assert_true(user.builds(0) && user.builds(1) && baker.builds(kBakedKernel));
  user.tune(0, 1);
  baker.tune(kBakedProblem, 1);
  write_file(kernel_file(0).string() + ".0123456789abcdef.tmp", "a dead writer's");
  add_foreign_files();
  fs::permissions(cache_folder(), fs::perms::owner_all);
  fs::rename(cache_folder(), saved_folder());
}

void restore_full_cache() {
  fs::remove_all(cache_folder());
  fs::copy(saved_folder(), cache_folder(),
           fs::copy_options::recursive | fs::copy_options::create_hard_links);
}

struct Use {
  /// Tells whether its answer was whole. A wrong one throws.
  std::function<bool(CacheUser&)> act;
  /// Whether the folder shows it.
  std::function<bool()> is_done = [] { return true; };
  Role role = {.limit_bytes = kLimit};
  fp8rt_status refusal = FP8RT_OK;  ///< How it may fail.
  std::function<void()> arrange = restore_full_cache;
  /// What must hold however it ends.
  std::function<void()> check = nullptr;
};

void check_nothing_is_lost() {
  size_t baked = 0;
  for (const Entry& entry : cache_entries()) {
    assert_string_equal(entry.damage.c_str(), "");
    baked += mode_of(entry.path) == 0644 ? 1 : 0;
  }
  assert_true(baked >= 2 && kernel_numbers().contains(kBakedKernel) && foreign_files_are_intact());
  assert_true(stored_version(0) != 0 && stored_version(kBakedProblem) != 0);
  assert_in_range(capped_bytes(), 0, kLimit);
}

struct Outcome {
  bool was_struck = false;
  bool is_whole = false;
  fp8rt_status status = FP8RT_OK;
};

std::array<int, kCallKinds> strikes;

Outcome act_under(const Fault& fault, int position, const Use& use, CacheUser& user) {
  Outcome outcome;
  int calls = 0;
  const Intercept intercept([&](Call call) {
    const bool can_strike = fault.calls.empty() || fault.calls.contains(call);
    if (can_strike && (calls++ == position || (fault.lasts && outcome.was_struck))) {
      outcome.was_struck = true;
      ++strikes.at(static_cast<size_t>(call));
      return fault.answer;
    }
    return call == Call::sync ? kNothing : kProceed;  // The disk would take most of the time.
  });
  try {
    outcome.is_whole = use.act(user);
  } catch (const Error& failure) {
    outcome.status = failure.status();
  }
  return outcome;
}

/// False if the use makes too few calls to be struck at that position.
bool try_fault(const Fault& fault, int position, const Use& use) {
  use.arrange();
  const std::set<fs::path> old_temporaries = temporary_files();
  CacheUser user(use.role);
  const Outcome outcome = act_under(fault, position, use, user);

  if (outcome.status != FP8RT_OK) assert_int_equal(outcome.status, use.refusal);
  assert_in_range(user.warnings().size(), 0, 1);
  const bool said_so = outcome.status != FP8RT_OK || user.complaints() != 0;
  if (fault.is_harmless || !outcome.was_struck) assert_false(said_so);
  if (!said_so) assert_true(outcome.is_whole && use.is_done());
  const bool could_delete = !fault.lasts || !fault.calls.empty();
  if (could_delete) assert_true(std::ranges::includes(old_temporaries, temporary_files()));
  use.check ? use.check() : check_nothing_is_lost();

  assert_int_equal(act_under({"none", kProceed}, -1, use, user).status, FP8RT_OK);
  assert_true(use.is_done());
  if (!could_delete) assert_true(std::ranges::includes(old_temporaries, temporary_files()));
  return outcome.was_struck;
}

std::ptrdiff_t open_descriptors() {
  return std::distance(fs::directory_iterator("/proc/self/fd"), {});
}

/// For the message of a test that fails.
struct {
  const char* fault = nullptr;
  int position = 0;
} under_way;

int trials = 0;

void fail_each_call(const Use& use) {
  for (const Fault& fault : faults()) {
    for (int position = 0;; ++position, ++trials) {
      under_way = {fault.name, position};
      const std::ptrdiff_t descriptors = open_descriptors();
      const size_t heap = heap_bytes();
      if (!try_fault(fault, position, use)) break;
      assert_int_equal(open_descriptors(), descriptors);
      // A path's first run may set something up for good, but only a leak grows again.
      if (const size_t grown = heap_bytes(); grown > heap) {
        try_fault(fault, position, use);
        assert_in_range(heap_bytes(), 0, grown);
      }
    }
  }
  under_way = {};
}

int set_up_full_cache(void** state) {
  const int failure = set_up(state);
  if (failure == 0) save_full_cache();
  return failure;
}

int name_the_fault(void** state) {
  if (under_way.fault != nullptr) {
    print_error("under %s, from call %d\n", under_way.fault, under_way.position);
  }
  under_way = {};
  return tear_down(state);
}

std::function<bool(CacheUser&)> building(int kernel, uint64_t compiles) {
  return [=](CacheUser& user) {
    if (!user.builds(kernel)) fail(FP8RT_INTERNAL, "it is the wrong kernel");
    return user.compiled() == compiles;
  };
}

void remove_cache() { fs::remove_all(cache_folder()); }
void check_no_damage() { assert_false(has_damage()); }

void storing_the_first_kernel(void** /*state*/) {
  fail_each_call({.act = building(2, 1),
                  .is_done = [] { return kernel_numbers().contains(2); },
                  .arrange = remove_cache,
                  .check = check_no_damage});
}

void storing_a_kernel_and_trimming(void** /*state*/) {
  fail_each_call({building(2, 1), [] { return kernel_numbers().contains(2); }});
}

void loading_a_kernel(void** /*state*/) {
  fail_each_call({building(kBakedKernel, 0)});
  fail_each_call(
      {.act = building(1, 0), .role = {.has_compiler = false}, .refusal = FP8RT_UNAVAILABLE});
}

bool is_baked(int kernel) {
  const fs::path path = kernel_file(kernel);
  return !path.empty() && mode_of(path) == 0644 && mode_of(path.parent_path()) == 0755 &&
         mode_of(path.parent_path().parent_path()) == 0755;
}

void baking_into_new_folders(void** /*state*/) {
  umask(077);
  fs::create_directory_symlink("parent/cache", cache_folder());
  setenv("FP8RT_CACHE_DIR", (folder() / "parent/cache").c_str(), 1);
  fail_each_call({.act = building(2, 1),
                  .is_done = [] { return is_baked(2) && mode_of(folder() / "parent") == 0755; },
                  .role = {.bakes = true},
                  .refusal = FP8RT_FILE_FAILED,
                  .arrange = [] { fs::remove_all(folder() / "parent"); },
                  .check = check_no_damage});
}

void baking_a_cached_kernel(void** /*state*/) {
  fail_each_call({building(1, 0), [] { return is_baked(1); }, {.bakes = true}, FP8RT_FILE_FAILED});
}

void replacing_a_winner(void** /*state*/) {
  for (const int problem : {0, kBakedProblem}) {
    const auto tune = [=](CacheUser& user) {
      user.winners(problem);  // As the tuner does.
      user.tune(problem, 2);
      if (user.winners(problem).at(0) != 2) fail(FP8RT_INTERNAL, "it took no effect");
      return true;
    };
    fail_each_call({tune, [=] { return stored_version(problem) == 2; }});
  }
}

void a_winner_that_could_not_be_read_is_kept(void** /*state*/) {
  for (const Call call : {Call::open, Call::stat, Call::read}) {
    restore_full_cache();
    CacheUser user;
    user.winners(0);
    const auto misses = [](CacheUser& tuner) { return tuner.winners(0).size() == 1; };
    assert_true(act_under({"EIO", EIO, {call}, true}, 0, {misses}, user).is_whole);
    user.tune(0, 2);
    assert_int_equal(user.warnings().size(), 1);
    assert_int_equal(stored_version(0), 1);
  }
}

void loading_the_winners(void** /*state*/) {
  fail_each_call({[](CacheUser& user) { return user.winners(0) == std::vector{1, 1}; }});
}

void visiting(void** /*state*/) {
  const auto visit = [](CacheUser& /*user*/) {
    size_t seen = 0;
    const auto count = [](void* total, const fp8rt_cache_entry*) {
      ++*static_cast<size_t*>(total);
    };
    if (const auto status = fp8rt_cache_visit(nullptr, count, &seen, &error)) fail(status, "");
    return seen == kEntries;
  };
  fail_each_call({.act = visit, .refusal = FP8RT_FILE_FAILED});
}

void clearing(void** /*state*/) {
  const auto clear = [](CacheUser& /*user*/) {
    if (const auto status = fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error)) {
      fail(status, "");
    }
    return true;
  };
  fail_each_call(
      {.act = clear,
       .is_done = [] { return kernel_numbers().empty(); },
       .refusal = FP8RT_FILE_FAILED,
       .check = [] { assert_true(stored_version(0) == 1 && foreign_files_are_intact()); }});
}

void no_fault_makes_an_open_folder_trusted(void** /*state*/) {
  restore_full_cache();
  fs::permissions(cache_folder(), fs::perms::all);
  for (int position = 0;; ++position) {
    CacheUser user;
    const Outcome outcome = act_under({"EIO", EIO}, position, {building(1, 1)}, user);
    assert_true(outcome.is_whole);
    if (!outcome.was_struck) break;
  }
}

void every_kind_of_call_was_struck(void** /*state*/) {
  print_message("%d faults were tried\n", trials);
  for (const int count : strikes) assert_true(count > 0);
}

}  // namespace
}  // namespace fp8rt::test

#define FAULT_TEST(name) cmocka_unit_test_setup_teardown(name, set_up_full_cache, name_the_fault)

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      FAULT_TEST(storing_the_first_kernel),
      FAULT_TEST(storing_a_kernel_and_trimming),
      FAULT_TEST(loading_a_kernel),
      FAULT_TEST(baking_into_new_folders),
      FAULT_TEST(baking_a_cached_kernel),
      FAULT_TEST(replacing_a_winner),
      FAULT_TEST(a_winner_that_could_not_be_read_is_kept),
      FAULT_TEST(loading_the_winners),
      FAULT_TEST(visiting),
      FAULT_TEST(clearing),
      FAULT_TEST(no_fault_makes_an_open_folder_trusted),
      cmocka_unit_test(every_kind_of_call_was_struck),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
