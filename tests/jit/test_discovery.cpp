// Finding NVRTC. The machine may have copies of its own, so no test counts on there being none.
#include "core/text.hpp"
#include "jit/nvrtc.hpp"
#include "support.hpp"

namespace fp8rt::test {
namespace {

/// "libnvrtc.so.13", whatever follows in the real file's name.
std::string nvrtc_name() { return nvrtc_file().filename().string().substr(0, 14); }

/// A symbolic link would lead back to the original's folder.
void install(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  std::error_code failure;
  fs::create_hard_link(fs::canonical(from), to, failure);
  if (failure) fs::copy_file(from, to);
}

void install_builtins(const fs::path& to) {
  for (const fs::path& file : fs::directory_iterator(nvrtc_file().parent_path())) {
    if (file.filename().string().starts_with("libnvrtc-builtins.so.")) {
      install(file, to / file.filename());
    }
  }
}

void places_are_searched_in_order(void** /*state*/) {
  const std::vector<fs::path> files{
      folder() / "loader/libnvrtc.so.13",
      folder() / "loader/libnvrtc.so.12",
      folder() / "home/lib64/libnvrtc.so.12",
      folder() / "path/lib64/libnvrtc.so.13",
      folder() / "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
      folder() / "conda/lib/python3.9/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
      folder() / "conda/lib/libnvrtc.so.13",
      folder() / "site-packages/fp8rt/libnvrtc.so.13",
      folder() / "site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"};
  for (const fs::path& file : files) write_file(file, "");
  unsetenv("FP8RT_NVRTC");
  setenv("LD_LIBRARY_PATH",
         concat(folder().string(), "/none:", folder().string(), "/loader").c_str(), 1);
  setenv("CUDA_HOME", (folder() / "home").c_str(), 1);
  setenv("CUDA_PATH", (folder() / "path").c_str(), 1);
  setenv("VIRTUAL_ENV", (folder() / "venv").c_str(), 1);
  setenv("CONDA_PREFIX", (folder() / "conda").c_str(), 1);
  const fs::path program = folder() / "site-packages/fp8rt/client";
  install(CLIENT_PROGRAM, program);

  std::string rest = Client("--search", program).finish();
  for (const fs::path& file : files) {
    const std::string line = concat("found ", file.string(), '\n');
    assert_contains(rest, line);
    rest.erase(0, rest.find(line));
  }
  assert_contains(rest, concat("tried ", folder().string(), "/none\n"));

  assert_true(jit::search_for_nvrtc(files.back().string()).files.at(0).path == files.back());
  setenv("FP8RT_NVRTC", files[2].parent_path().c_str(), 1);
  const jit::Search forced = jit::search_for_nvrtc(files.back().string());
  assert_true(forced.files.size() == 1 && forced.files[0].path == files[2]);
}

void a_moved_install_finds_its_builtins_and_keeps_its_cache(void** /*state*/) {
  assert_contains(Client("fill").finish(), "ok: 1 compiled");
  const fs::path wheel = folder() / "moved/nvidia/lib";
  install(nvrtc_file(), wheel / nvrtc_name());
  install_builtins(wheel);
  install(CLIENT_PROGRAM, folder() / "moved/client");
  fs::rename(cache_folder(), folder() / "moved/cache");
  setenv("FP8RT_CACHE_DIR", (folder() / "moved/cache").c_str(), 1);
  setenv("FP8RT_NVRTC", wheel.c_str(), 1);

  const std::string output = Client("fill\ngather", folder() / "moved/client").finish();
  assert_contains(output, "ok: 1 compiled, 1 cached");
  assert_contains(output, " at " + wheel.string());
}

void an_unusable_forced_compiler_is_an_error_despite_the_cache(void** /*state*/) {
  assert_ok(Session().compile("fill"));
  const fs::path fake = folder() / "libnvrtc.so.13";
  write_file(fake, "not a library");
  for (const fs::path& place : {folder() / "missing", fake, fs::path(FP8RT_LIBRARY)}) {
    setenv("FP8RT_NVRTC", place.c_str(), 1);
    assert_status(Session().compile("fill"), FP8RT_UNAVAILABLE);
    assert_contains(error.message, "FP8RT_NVRTC does not lead to a usable NVRTC");
    assert_contains(error.message, place.filename());
  }
  assert_contains(error.message, "it has no nvrtcVersion");
}

void a_broken_copy_gives_way_to_the_next(void** /*state*/) {
  write_file(folder() / "libnvrtc.so.13", "not a library");
  unsetenv("FP8RT_NVRTC");
  const std::string path = concat(folder().string(), ':', nvrtc_file().string());
  for (const uint64_t compiles : {1, 0}) {
    const Session session({.compiler_path = path.c_str()});
    assert_ok(session.compile("fill"));
    assert_int_equal(session.info().kernels_compiled, compiles);
    assert_contains(session.log(FP8RT_LOG_INFO).at(0), nvrtc_file());
  }
}

void a_compiler_too_new_for_the_driver_is_passed_over(void** /*state*/) {
  unsetenv("FP8RT_NVRTC");
  setenv("CUDA_HOME", folder().c_str(), 1);
  const auto compiler = jit::make_nvrtc({.capability = 90, .driver_major = 11},
                                        {.compiler_path = nvrtc_file().string()});
  assert_true(compiler->identity().empty());
  assert_false(compiler->load());
  const std::string text = compiler->describe();
  assert_contains(text, nvrtc_file().string() + ": the driver runs CUDA 11");
  assert_contains(text, folder() / "lib64");
  assert_contains(text, "pip install nvidia-cuda-nvrtc-cu12");

  const auto twelve = jit::make_nvrtc({.capability = 90, .driver_major = 12}, {});
  assert_true(twelve->can_run_output_of("NVRTC 12 build 0123456789abcdef"));
  assert_false(twelve->can_run_output_of("NVRTC 13 build 0123456789abcdef"));
}

void builds_of_one_version_are_told_apart(void** /*state*/) {
  const auto fingerprint_of = [](const std::string& bytes) {
    write_file(folder() / "library", bytes);
    return jit::fingerprint(folder() / "library");
  };
  const std::string body(1 << 20, 'x');
  const std::string original = fingerprint_of("a" + body + "a");
  assert_true(fingerprint_of("a" + body + "a") == original);
  assert_true(fingerprint_of("b" + body + "a") != original);
  assert_true(fingerprint_of("a" + body + "b") != original);
  assert_true(fingerprint_of("a" + body + "xa") != original);
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(places_are_searched_in_order),
      JIT_TEST(a_moved_install_finds_its_builtins_and_keeps_its_cache),
      JIT_TEST(an_unusable_forced_compiler_is_an_error_despite_the_cache),
      JIT_TEST(a_broken_copy_gives_way_to_the_next),
      JIT_TEST(a_compiler_too_new_for_the_driver_is_passed_over),
      JIT_TEST(builds_of_one_version_are_told_apart),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
