// What a user's folder may hold that the cache never wrote, and other odd surroundings.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "cache_user.hpp"
#include "file_calls.hpp"
#include "jit/cache.hpp"

namespace fp8rt::test {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kMebibyte = 1 << 20;

struct Oddity {
  const char* damage;
  /// Takes the path of a sound file, whose copy is at `outside`.
  void (*put)(const fs::path& path);
};

fs::path outside() { return folder() / "outside"; }

void put_fifo(const fs::path& path) {
  fs::remove(path);
  assert_int_equal(mkfifo(path.c_str(), 0600), 0);
}

void put_folder(const fs::path& path) {
  fs::remove(path);
  write_file(path / "mine", "mine");
}

void put_link(const fs::path& path, const fs::path& target) {
  fs::remove(path);
  fs::create_symlink(target, path);
}

constexpr Oddity kOddities[] = {
    {"not a file", put_fifo},
    {"not a file", put_folder},
    {"cannot be opened", [](const fs::path& path) { put_link(path, path); }},
    {"too large", [](const fs::path& path) { fs::resize_file(path, kMebibyte * kMebibyte); }},
};

/// The most that the heap had grown by at any of the reads of `body`.
size_t growth_in(const std::function<void()>& body) {
  const size_t before = heap_bytes();
  size_t peak = before;
  const Intercept watch([&](Call call) {
    if (call == Call::read) peak = std::max(peak, heap_bytes());
    return kProceed;
  });
  body();
  return peak - before;
}

void an_oddity_under_an_entrys_name_is_refused_at_once(void** /*state*/) {
  for (const Oddity& oddity : kOddities) {
    fs::remove_all(cache_folder());
    assert_true(CacheUser().builds(0));
    CacheUser().tune(0, 1);
    std::vector<Entry> entries = cache_entries();
    const std::string sound = read_file(entries.at(0).path);
    write_file(outside(), sound);
    for (const Entry& entry : entries) oddity.put(entry.path);

    CacheUser user;
    bool is_built = false;
    std::vector<int> winners;
    const size_t growth = growth_in([&] {
      entries = cache_entries();
      winners = user.winners(0);
      is_built = user.builds(0);
    });
    assert_in_range(growth, 0, kMebibyte);
    assert_int_equal(entries.size(), 2);
    for (const Entry& entry : entries) assert_contains(entry.damage, oddity.damage);
    assert_true(winners.empty() && is_built && user.compiled() == 1);

    user.tune(0, 2);
    const bool stays = oddity.put == put_folder;
    assert_int_equal(has_damage(), stays);
    assert_int_equal(user.warnings().size(), stays);
    assert_int_equal(capped_bytes(), stays ? 0 : sound.size());
    assert_true(temporary_files().empty() && read_file(outside()) == sound);
    assert_false(fs::exists(folder() / "nowhere"));
  }
}

void trimming_and_clearing_reach_nothing_through_an_oddity(void** /*state*/) {
  const std::string large(CacheUser::room_for(3), 'x');
  write_file(outside(), large);
  for (const Oddity& oddity : kOddities) {
    fs::remove_all(cache_folder());
    CacheUser user({.limit_bytes = CacheUser::room_for(2)});
    assert_true(user.builds(0) && user.builds(1));
    const fs::path path = kernel_file(1);
    fs::last_write_time(kernel_file(0), fs::last_write_time(path) - 1min);
    oddity.put(path);

    // It takes no room from an older, sound kernel.
    assert_true(user.builds(2) && user.complaints() == 0);
    assert_true(kernel_numbers() == std::set({0, 2}));
    assert_ok(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error));
    assert_int_equal(cache_entries().size(), oddity.put == put_folder);
    if (oddity.put == put_folder) assert_true(read_file(path / "mine") == "mine");
    assert_true(read_file(outside()) == large);
  }
}

/// Build tools and package managers deliver files so.
void an_entry_may_be_a_link_whose_target_is_never_deleted(void** /*state*/) {
  assert_true(CacheUser().builds(0));
  const fs::path path = kernel_file(0);
  fs::rename(path, outside());
  put_link(path, outside());
  assert_true(CacheUser({.limit_bytes = CacheUser::room_for(1)}).builds(1));
  assert_true(CacheUser({.has_compiler = false}).builds(0));
  assert_ok(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error));
  assert_true(cache_entries().empty() && fs::exists(outside()));
}

void an_oddity_in_place_of_a_folder_costs_one_warning(void** /*state*/) {
  const auto put_dangling = [](const fs::path& path) { put_link(path, folder() / "nowhere"); };
  const auto put_loop = [](const fs::path& path) { put_link(path, path); };
  for (const fs::path& path : {cache_folder(), cache_folder() / "kernels"}) {
    for (void (*put)(const fs::path&) : {put_fifo, +put_dangling, +put_loop}) {
      fs::create_directories(path.parent_path());
      put(path);
      CacheUser user;
      assert_true(user.builds(0) && user.builds(1));
      assert_int_equal(user.warnings().size(), 1);
      assert_contains(user.warnings()[0], path);
      assert_false(fs::exists(folder() / "nowhere"));
      fs::remove(path);
    }
  }
}

void a_large_record_is_still_read(void** /*state*/) {
  const jit::Record record{{"line", "sm_90", "source"}, "", std::string(3 * kMebibyte, '\0')};
  jit::Cache cache({});
  cache.store(jit::Part::kernels, record);
  assert_true(cache.find(jit::Part::kernels, record.key).value().payload == record.payload);
}

void only_a_temporary_file_without_a_live_writer_is_deleted(void** /*state*/) {
  CacheUser user;
  assert_true(user.builds(0));
  const auto temporary = [start = kernel_file(0).string()](char digit) {
    return fs::path(start + '.' + std::string(16, digit) + ".tmp");
  };
  const fs::path dead = temporary('0');
  const fs::path live = temporary('1');
  const fs::path stuck = temporary('2');
  const fs::path fifo = temporary('3');
  for (const fs::path& path : {dead, live, stuck}) write_file(path, "x");
  put_fifo(fifo);
  fs::last_write_time(stuck, fs::last_write_time(stuck) - 2h);
  const jit::File writers[] = {jit::File::open(live), jit::File::open(stuck)};
  for (const jit::File& writer : writers) assert_int_equal(flock(writer.descriptor(), LOCK_EX), 0);

  {
    const Intercept without_locks([](Call call) { return call == Call::lock ? ENOLCK : kProceed; });
    user.builds(1);
  }
  assert_true(temporary_files() == std::set({dead, live, fifo}));
  assert_ok(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error));
  assert_true(temporary_files() == std::set({live, fifo}));
}

void baking_without_a_compiler_bakes_what_is_cached(void** /*state*/) {
  assert_true(CacheUser().builds(0));
  assert_true(CacheUser({.bakes = true, .has_compiler = false}).builds(0));
  assert_int_equal(mode_of(kernel_file(0)), 0644);
}

void a_kernel_that_cannot_be_deleted_does_not_stop_the_caching(void** /*state*/) {
  CacheUser user({.limit_bytes = CacheUser::room_for(2)});
  assert_true(user.builds(0) && user.builds(1));
  fs::last_write_time(kernel_file(0), fs::last_write_time(kernel_file(1)) - 1min);
  {
    int unlinks = 0;
    const Intercept keeps_the_oldest(
        [&](Call call) { return call == Call::unlink && unlinks++ == 0 ? EPERM : kProceed; });
    user.builds(2);
  }
  assert_true(kernel_numbers() == std::set({0, 2}));
}

/// SIGXFSZ would end it.
void a_limit_on_file_sizes_ends_no_process_and_evicts_nothing(void** /*state*/) {
  assert_true(CacheUser().builds(1));
  assert_true(in_child([] {
    const rlimit small{512, 512};
    CacheUser user({.limit_bytes = CacheUser::room_for(1)});
    return setrlimit(RLIMIT_FSIZE, &small) == 0 && user.builds(0) && user.warnings().size() == 1;
  }));
  assert_true(kernel_numbers() == std::set({1}));
  assert_true(temporary_files().empty());
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(an_oddity_under_an_entrys_name_is_refused_at_once),
      JIT_TEST(trimming_and_clearing_reach_nothing_through_an_oddity),
      JIT_TEST(an_entry_may_be_a_link_whose_target_is_never_deleted),
      JIT_TEST(an_oddity_in_place_of_a_folder_costs_one_warning),
      JIT_TEST(a_large_record_is_still_read),
      JIT_TEST(only_a_temporary_file_without_a_live_writer_is_deleted),
      JIT_TEST(baking_without_a_compiler_bakes_what_is_cached),
      JIT_TEST(a_kernel_that_cannot_be_deleted_does_not_stop_the_caching),
      JIT_TEST(a_limit_on_file_sizes_ends_no_process_and_evicts_nothing),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
