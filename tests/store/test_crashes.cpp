// Writers that die, and writers that race. FP8RT_STORE_SCALE multiplies the kills and the rounds.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <new>
#include <random>
#include <utility>

#include "cache_user.hpp"
#include "file_calls.hpp"

namespace fp8rt::test {
namespace {

constexpr int kProblems = 3;
constexpr int kKernels = 12;
constexpr int kBakedKernel = 99;
constexpr Role kCapped{.limit_bytes = CacheUser::room_for(4)};

int scaled(int count) {
  const char* scale = std::getenv("FP8RT_STORE_SCALE");
  return scale != nullptr ? count * std::stoi(scale) : count;
}

int draw(std::minstd_rand& random, int choices) { return static_cast<int>(random() % choices); }
int version_at(int count) { return count % CacheUser::kVersions + 1; }

/// In memory that children share with their parent.
template <class T>
std::shared_ptr<T> shared_with_children() {
  void* memory =
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  assert_true(memory != MAP_FAILED);
  return {new (memory) T{}, [](T* shared) { munmap(shared, sizeof(T)); }};
}

/// Its exit status is what `body` gives.
pid_t start_child(const std::function<int()>& body) {
  const pid_t child = fork();
  assert_true(child >= 0);
  // An exception must not carry the child on into the parent's tests.
  if (child == 0) [&]() noexcept { _exit(body()); }();
  return child;
}

int status_of(pid_t child) {
  int status = 0;
  assert_int_equal(waitpid(child, &status, 0), child);
  return status;
}

bool was_killed(int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL; }

void kill_self_in(long microseconds) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer{};
  const itimerspec once{.it_value = {.tv_nsec = microseconds * 1000}};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0) std::abort();
  timer_settime(timer, 0, &once, nullptr);
}

void fill_cache() {
  assert_true(CacheUser({.bakes = true}).builds(kBakedKernel));
  for (int problem = 0; problem < kProblems; ++problem) CacheUser().tune(problem, version_at(0));
  add_foreign_files();
}

void check_kernels_and_bystanders() {
  assert_false(has_damage());
  assert_in_range(capped_bytes(), 0, kCapped.limit_bytes);
  const std::set<int> kernels = kernel_numbers();
  assert_true(kernels.contains(kBakedKernel) && foreign_files_are_intact());
  CacheUser reader({.has_compiler = false});
  for (const int kernel : kernels) assert_true(reader.builds(kernel));
  assert_int_equal(reader.complaints(), 0);
}

/// For each problem, the stores that were begun, and the last of them that is known to be on disk.
struct Ledger {
  std::array<std::atomic<int>, kProblems> begun;
  std::array<std::atomic<int>, kProblems> stored;
  std::atomic<int> kernels;
};

/// From the making of one of its files, it is killed by a timer or after some more file calls.
int write_until_killed(Ledger& ledger, std::minstd_rand random, bool by_timer) {
  int files_left = 1 + draw(random, 2);
  int calls_left = 1 + draw(random, draw(random, 4) == 0 ? 40 : 6);
  bool is_first_write = false;
  const Intercept doom([&](Call call) {
    if (files_left <= 0 && !by_timer && --calls_left == 0) raise(SIGKILL);
    if (call == Call::create) {
      is_first_write = true;
      if (--files_left == 0 && by_timer) kill_self_in(1 + draw(random, 150));
    }
    return call == Call::write && std::exchange(is_first_write, false) ? kHalf : kProceed;
  });
  CacheUser user(kCapped);
  for (int turn = 0; turn < 1000; ++turn) {
    if (!user.builds(ledger.kernels++ % kKernels)) return 1;
    const int problem = draw(random, kProblems);
    user.tune(problem, version_at(++ledger.begun[problem]));
    ledger.stored[problem] = ledger.begun[problem].load();
    if (user.complaints() != 0) return 2;
  }
  return 3;
}

void check_no_result_is_lost(Ledger& ledger) {
  for (int problem = 0; problem < kProblems; ++problem) {
    const int version = stored_version(problem);
    if (version == version_at(ledger.begun[problem])) {
      ledger.stored[problem] = ledger.begun[problem].load();
    }
    assert_int_equal(version, version_at(ledger.stored[problem]));
  }
}

void writers_are_killed_inside_200_writes(void** /*state*/) {
  fill_cache();
  const auto ledger = shared_with_children<Ledger>();
  const int wanted = scaled(200);
  int kills = 0;
  int inside = 0;
  int in_kernels = 0;
  int by_timer = 0;
  int half_written = 0;
  std::set<fs::path> left;
  std::mt19937 seeds(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (; inside < wanted && kills < 20 * wanted; ++kills) {
    const std::minstd_rand random(seeds());
    const bool uses_timer = kills % 2 == 0;
    assert_true(was_killed(
        status_of(start_child([&] { return write_until_killed(*ledger, random, uses_timer); }))));

    // A kill was inside a write if it left that write's temporary file.
    const std::set<fs::path> earlier = std::exchange(left, temporary_files());
    for (const fs::path& path : left) {
      if (earlier.contains(path)) continue;
      const bool is_kernel = path.parent_path().filename() == "kernels";
      ++inside;
      in_kernels += is_kernel ? 1 : 0;
      by_timer += uses_timer ? 1 : 0;
      const uint64_t size = fs::file_size(path);
      half_written += is_kernel && size > 0 && size < 4096 ? 1 : 0;
    }
    assert_in_range(left.size(), 0, 2);  // One in each folder.
    check_kernels_and_bystanders();
    check_no_result_is_lost(*ledger);
  }
  print_message("%d kills, %d inside a write: %d of a kernel (%d half written), %d by a timer\n",
                kills, inside, in_kernels, half_written, by_timer);
  assert_int_equal(inside, wanted);
  assert_in_range(in_kernels, wanted / 5, wanted - wanted / 5);
  assert_true(half_written > 0);

  CacheUser survivor(kCapped);
  assert_true(survivor.builds(kKernels));
  survivor.tune(0, 1);
  assert_true(temporary_files().empty());
}

/// A model of a power cut: a file has its bytes once it is synced, and its name once its folder is.
void what_cannot_be_compiled_again_is_synced_around_its_rename(void** /*state*/) {
  const auto order_of = [](const std::function<void()>& store) {
    std::vector<Call> calls;
    const Intercept trace([&](Call call) {
      if (call == Call::write || call == Call::sync || call == Call::rename) calls.push_back(call);
      return kProceed;
    });
    store();
    return calls;
  };
  const std::vector durable{Call::write, Call::sync, Call::rename, Call::sync};
  assert_true(order_of([] { CacheUser().tune(0, 1); }) == durable);
  assert_true(order_of([] { CacheUser({.bakes = true}).builds(0); }) == durable);
  assert_true(order_of([] { CacheUser().builds(1); }) == std::vector({Call::write, Call::rename}));
}

/// Gives the number of the first thing that went wrong, or 0.
int race(int racer, int rounds) {
  std::minstd_rand random(racer + 1);
  for (int round = 0; round < rounds; ++round) {
    CacheUser user(kCapped);
    for (int i = 0; i < 3; ++i) {
      if (!user.builds(draw(random, kKernels))) return 1;
    }
    const int own = kProblems + racer;
    user.tune(own, version_at(round));
    user.tune(0, racer + 1);
    if (stored_version(own) != version_at(round)) return 2;
    if (CacheUser().winners(0).size() != 2) return 3;
    if (user.complaints() != 0) return 4;
  }
  return 0;
}

void eight_processes_race_while_others_are_killed(void** /*state*/) {
  constexpr int kRacers = 8;
  const int rounds = scaled(25);
  fill_cache();
  std::vector<pid_t> racers;
  racers.reserve(kRacers);
  for (int racer = 0; racer < kRacers; ++racer) {
    racers.push_back(start_child([&] { return race(racer, rounds); }));
  }
  const auto ledger = shared_with_children<Ledger>();
  std::mt19937 seeds(2);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  int killed = 0;
  for (int victim = 0; victim < rounds; ++victim) {
    const std::minstd_rand random(seeds());
    const pid_t child = start_child([&] { return write_until_killed(*ledger, random, false); });
    killed += was_killed(status_of(child)) ? 1 : 0;
  }
  std::vector<int> statuses(kRacers);
  std::ranges::transform(racers, statuses.begin(), status_of);
  for (const int status : statuses) assert_int_equal(status, 0);
  assert_int_equal(killed, rounds);

  for (int racer = 0; racer < kRacers; ++racer) {
    assert_int_equal(stored_version(kProblems + racer), version_at(rounds - 1));
  }
  // A victim may have died last, between its rename and its trim.
  assert_int_equal(race(0, 1), 0);
  assert_true(CacheUser(kCapped).builds(kKernels));
  assert_true(temporary_files().empty());
  check_kernels_and_bystanders();
}

/// Runs `write` once for each of its file calls, with `rival` just before that call.
void interleave(const std::function<void()>& write, const std::function<void()>& rival,
                const std::function<void(int files_made)>& check) {
  for (int position = 0;; ++position) {
    int calls = 0;
    int files_made = 0;
    {
      const Intercept meanwhile([&](Call call) {
        if (calls++ == position) rival();
        files_made += call == Call::create ? 1 : 0;
        return call == Call::sync ? kNothing : kProceed;
      });
      write();
    }
    if (calls <= position) return;
    check(files_made);
  }
}

void a_rival_at_any_point_of_a_write_breaks_neither_it_nor_the_limit(void** /*state*/) {
  fill_cache();
  CacheUser writer(kCapped);
  CacheUser rival(kCapped);
  int count = 0;
  int restarts = 0;
  interleave([&] { writer.tune(0, version_at(++count)); }, [&] { rival.tune(1, 1); },
             [&](int files_made) {
               assert_int_equal(stored_version(0), version_at(count));
               restarts += files_made - 1;
             });
  // Only between making its file and locking it does a writer look dead.
  assert_int_equal(restarts, 1);

  const auto build_next = [&](CacheUser& user) { user.builds(++count % kKernels); };
  interleave([&] { build_next(writer); }, [&] { build_next(rival); },
             [&](int /*files_made*/) { check_kernels_and_bystanders(); });
  assert_int_equal(writer.complaints() + rival.complaints(), 0);

  const auto clear = [] { assert_ok(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error)); };
  interleave(
      [&] { build_next(writer); }, clear,
      [&](int /*files_made*/) {
        assert_true(temporary_files().empty() && foreign_files_are_intact() && !has_damage());
      });
  assert_int_equal(writer.complaints(), 0);
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(writers_are_killed_inside_200_writes),
      JIT_TEST(what_cannot_be_compiled_again_is_synced_around_its_rename),
      JIT_TEST(eight_processes_race_while_others_are_killed),
      JIT_TEST(a_rival_at_any_point_of_a_write_breaks_neither_it_nor_the_limit),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
