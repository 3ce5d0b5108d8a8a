// The cache on disk, through an offline context and the real NVRTC.
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "support.hpp"

namespace fp8rt::test {
namespace {

using namespace std::chrono_literals;

constexpr uid_t kStranger = 54321;

unsigned mode_of(const fs::path& path) {
  return static_cast<unsigned>(fs::status(path).permissions());
}

size_t count_files() {
  const fs::directory_iterator files(cache_folder() / "kernels");
  return static_cast<size_t>(std::distance(fs::begin(files), fs::end(files)));
}

void age(const fs::path& path, std::chrono::hours by) {
  fs::last_write_time(path, fs::last_write_time(path) - by);
}

/// Leaves one entry in the cache.
fs::path warm(const fp8rt_context_options& options = {}) {
  assert_ok(Session(options).compile("fill"));
  return cache_entries().at(0).path;
}

/// The cache is of no use: a new context compiles both kernels, once, and says why, once.
void check_memory_only(const std::string& reason) {
  const Session session;
  assert_ok(session.compile("fill\ngather"));
  assert_ok(session.compile("fill"));
  assert_int_equal(session.info().kernels_compiled, 2);
  assert_int_equal(session.log(FP8RT_LOG_WARNING).size(), 1);
  assert_contains(session.log(FP8RT_LOG_WARNING)[0], reason);
}

void a_warm_cache_needs_no_compile_and_loads_no_compiler(void** /*state*/) {
  assert_contains(Client("fill").finish(), "ok: 1 compiled, 0 cached, NVRTC loaded");
  assert_contains(Client("fill").finish(), "ok: 0 compiled, 1 cached, NVRTC unused");
  const std::vector<Entry> entries = cache_entries();
  assert_int_equal(entries.size(), 1);
  assert_true(entries[0].contents == "fill" && entries[0].target == "sm_90");
  assert_true(entries[0].compiler.starts_with("NVRTC 1") && entries[0].damage.empty());
  assert_int_equal(entries[0].bytes, fs::file_size(entries[0].path));
}

void eight_processes_share_one_empty_folder(void** /*state*/) {
  std::vector<Client> clients;
  while (clients.size() < 8) clients.emplace_back("fill");
  for (const Client& client : clients) {
    const std::string output = client.finish();
    assert_contains(output, "ok: ");
    assert_true(output.find("ignoring") == output.npos && output.find("memory") == output.npos);
  }
  assert_int_equal(count_files(), 1);
  assert_true(cache_entries().at(0).damage.empty());
}

void threads_that_want_one_kernel_compile_it_once(void** /*state*/) {
  const Session session;
  std::vector<fp8rt_status> statuses(8, FP8RT_INTERNAL);
  {
    std::vector<std::jthread> threads;
    threads.reserve(statuses.size());
    for (fp8rt_status& status : statuses) {
      threads.emplace_back(
          [&] { status = fp8rt_kernels_compile(session.context(), "fill\nfill", nullptr); });
    }
  }
  for (const fp8rt_status status : statuses) assert_ok(status);
  assert_int_equal(session.info().kernels_compiled, 1);
  assert_int_equal(session.info().kernels_from_cache, 0);
}

void a_damaged_entry_is_compiled_again_and_replaced(void** /*state*/) {
  assert_ok(Session().compile("gather"));
  const std::string another_kernel = read_file(cache_entries().at(0).path);
  assert_ok(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error));
  const fs::path path = warm();
  const std::string sound = read_file(path);
  std::string flipped = sound;
  flipped[sound.size() - 100] ^= 1;

  for (const std::string& bytes :
       {std::string(), sound.substr(0, sound.size() / 2), flipped, sound + "x", another_kernel}) {
    write_file(path, bytes);
    assert_false(cache_entries().at(0).damage.empty());
    const Session session;
    assert_ok(session.compile("fill"));
    assert_int_equal(session.info().kernels_compiled, 1);
    assert_true(cache_entries().at(0).damage.empty());
  }
}

void a_failed_rename_leaves_the_process_its_own_bytes(void** /*state*/) {
  const fs::path path = warm();
  fs::remove(path);
  fs::create_directory(path);
  check_memory_only("cannot write");
  assert_int_equal(count_files(), 2);  // The obstacle and the other kernel: no temporary file.
}

void a_full_disk_leaves_no_partial_file(void** /*state*/) {
  const Session session;
  assert_true(in_child([&] {
    const rlimit small{512, 512};
    return setrlimit(RLIMIT_FSIZE, &small) == 0 && session.compile("fill\ngather") == FP8RT_OK &&
           session.log(FP8RT_LOG_WARNING).size() == 1;
  }));
  assert_int_equal(count_files(), 0);
}

void a_folder_that_cannot_be_made_means_memory_only(void** /*state*/) {
  write_file(cache_folder(), "a file");
  check_memory_only("is not a folder");
  assert_status(Session({.bake_cache = 1}).compile("fill"), FP8RT_FILE_FAILED);
  assert_status(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error), FP8RT_FILE_FAILED);
}

void the_cache_is_created_for_its_owner_alone(void** /*state*/) {
  umask(0);
  const fs::path path = warm();
  assert_int_equal(mode_of(path), 0600);
  assert_int_equal(mode_of(path.parent_path()), 0700);
  assert_int_equal(mode_of(cache_folder()), 0700);
}

void what_anyone_can_write_to_is_not_used(void** /*state*/) {
  const fs::path path = warm();
  for (const fs::path& open_folder : {cache_folder(), path.parent_path()}) {
    chmod(open_folder.c_str(), 01777);
    check_memory_only("anyone can write to " + open_folder.string());
    assert_int_equal(count_files(), 1);
    assert_contains(cache_entries().at(0).damage, "anyone can write");
    chmod(open_folder.c_str(), 0700);
  }
  chmod(path.c_str(), 0666);
  assert_contains(Client("fill").finish(), "ok: 1 compiled");
  assert_int_equal(mode_of(path), 0600);
}

/// Only root can give a folder away or become another user.
void another_users_cache_is_used_only_if_root_baked_it(void** /*state*/) {
  const fs::path path = warm({.bake_cache = 1});
  if (chown(cache_folder().c_str(), kStranger, -1) != 0) {
    print_message("not root, so only the modes that let others read are checked\n");
    assert_int_equal(mode_of(path) & mode_of(cache_folder()) & 0004, 0004);
    return;
  }
  check_memory_only("belongs to user 54321");

  assert_int_equal(chown(cache_folder().c_str(), 0, -1), 0);
  chmod(folder().c_str(), 0755);
  setenv("FP8RT_NVRTC", "none", 1);
  const Session session;
  assert_true(in_child([&] {
    return setuid(kStranger) == 0 && session.compile("fill") == FP8RT_OK &&
           session.log(FP8RT_LOG_WARNING).empty();
  }));
}

void a_baked_cache_serves_a_machine_without_a_compiler(void** /*state*/) {
  umask(077);
  warm();
  assert_ok(Session({.cache_limit_bytes = 1, .bake_cache = 1}).compile("fill\ngather"));
  assert_int_equal(mode_of(cache_folder()), 0755);
  assert_int_equal(mode_of(cache_folder() / "kernels"), 0755);
  assert_ok(Session({.cache_limit_bytes = 1}).compile("update"));
  assert_int_equal(count_files(), 2);
  for (const Entry& entry : cache_entries()) assert_int_equal(mode_of(entry.path), 0644);

  setenv("FP8RT_NVRTC", "none", 1);
  const Session session;
  assert_ok(session.compile("fill\ngather"));
  assert_int_equal(session.info().kernels_from_cache, 2);
  assert_status(session.compile("update"), FP8RT_UNAVAILABLE);
  assert_contains(error.message, "\"update\" is not in the cache");
  assert_contains(error.message, "pip install");
}

void the_oldest_kernels_leave_and_foreign_files_stay(void** /*state*/) {
  assert_ok(Session().compile("fill\ngather\nupdate"));
  uint64_t total = 0;
  fs::path oldest;
  for (const Entry& entry : cache_entries()) {
    total += entry.bytes;
    if (entry.contents == "update") fs::remove(entry.path);
    if (entry.contents == "gather") age(oldest = entry.path, 2h);
  }
  const fs::path foreign = oldest.parent_path() / "notes.kernel";
  write_file(foreign, "x");
  age(foreign, 100h);

  assert_ok(Session({.cache_limit_bytes = total - 1}).compile("update"));
  assert_int_equal(cache_entries().size(), 2);
  assert_false(fs::exists(oldest));
  assert_ok(fp8rt_cache_clear(nullptr, FP8RT_CACHE_KERNELS, &error));
  assert_true(cache_entries().empty() && fs::exists(foreign));
}

void the_option_outranks_the_variables_in_their_order(void** /*state*/) {
  const auto lands_in = [](const fs::path& root, const fp8rt_context_options& options) {
    assert_false(fs::exists(root));
    assert_ok(Session(options).compile("fill"));
    assert_false(fs::is_empty(root / "kernels"));
  };
  setenv("HOME", (folder() / "home").c_str(), 1);
  setenv("XDG_CACHE_HOME", (folder() / "xdg").c_str(), 1);
  const fs::path chosen = folder() / "chosen/deeply/";
  lands_in(chosen, {.cache_dir = chosen.c_str()});
  lands_in(cache_folder(), {});
  unsetenv("FP8RT_CACHE_DIR");
  lands_in(folder() / "xdg/fp8rt", {});
  unsetenv("XDG_CACHE_HOME");
  lands_in(folder() / "home/.cache/fp8rt", {});
  unsetenv("HOME");
  check_memory_only("HOME");
}

void bad_arguments_are_refused(void** /*state*/) {
  assert_status(fp8rt_cache_visit(nullptr, nullptr, nullptr, &error), FP8RT_INVALID);
  assert_status(fp8rt_cache_clear(nullptr, 2, &error), FP8RT_INVALID);
  assert_contains(error.message, "part is 2");
  assert_true(cache_entries().empty() && !fs::exists(cache_folder()));
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(a_warm_cache_needs_no_compile_and_loads_no_compiler),
      JIT_TEST(eight_processes_share_one_empty_folder),
      JIT_TEST(threads_that_want_one_kernel_compile_it_once),
      JIT_TEST(a_damaged_entry_is_compiled_again_and_replaced),
      JIT_TEST(a_failed_rename_leaves_the_process_its_own_bytes),
      JIT_TEST(a_full_disk_leaves_no_partial_file),
      JIT_TEST(a_folder_that_cannot_be_made_means_memory_only),
      JIT_TEST(the_cache_is_created_for_its_owner_alone),
      JIT_TEST(what_anyone_can_write_to_is_not_used),
      JIT_TEST(another_users_cache_is_used_only_if_root_baked_it),
      JIT_TEST(a_baked_cache_serves_a_machine_without_a_compiler),
      JIT_TEST(the_oldest_kernels_leave_and_foreign_files_stay),
      JIT_TEST(the_option_outranks_the_variables_in_their_order),
      JIT_TEST(bad_arguments_are_refused),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
