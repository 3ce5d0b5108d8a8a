// Finding hiprtc, telling its builds apart, and keeping from it what would crash it.
#include <algorithm>

#include "core/text.hpp"
#include "jit/hiprtc.hpp"
#include "jit/shared_library.hpp"
#include "machine_code.hpp"

namespace fp8rt::test {
namespace {

std::string identity_for(const char* features = "") {
  return jit::make_hiprtc({"gfx942", features}, {})->identity();
}

uint64_t compiles_for(const char* architecture) {
  const Session session({.offline_architecture = architecture});
  assert_ok(session.compile("fill"));
  return session.info().kernels_compiled;
}

/// A library cannot be unloaded, so this must run first.
void a_cached_kernel_does_not_load_the_compiler(void** /*state*/) {
  assert_true(in_child([] {
    return Session({.offline_architecture = "gfx942"}).compile("fill") == FP8RT_OK &&
           jit::SharedLibrary::is_loaded("libhiprtc.so.6");
  }));
  assert_int_equal(compiles_for("gfx942"), 0);
  assert_false(jit::SharedLibrary::is_loaded("libhiprtc.so.6"));
}

void places_are_searched_in_order(void** /*state*/) {
  const std::vector<fs::path> files{
      folder() / "option/libhiprtc.so.6",
      folder() / "loader/libhiprtc.so.7",
      folder() / "loader/libhiprtc.so.6",
      folder() / "rocm/lib/libhiprtc.so.6",
      folder() / "hip/lib/libhiprtc.so.7",
      folder() / "venv/lib/python3.12/site-packages/_rocm_sdk_core/lib/libhiprtc.so.7",
      folder() / "venv/lib/python3.12/site-packages/torch/lib/libhiprtc.so",
      folder() / "conda/lib/libhiprtc.so.6"};
  for (const fs::path& file : files) write_file(file, "");
  unsetenv("FP8RT_HIPRTC");
  setenv("LD_LIBRARY_PATH", (folder() / "loader").c_str(), 1);
  setenv("ROCM_PATH", (folder() / "rocm").c_str(), 1);
  setenv("HIP_PATH", (folder() / "hip").c_str(), 1);
  setenv("VIRTUAL_ENV", (folder() / "venv").c_str(), 1);
  setenv("CONDA_PREFIX", (folder() / "conda").c_str(), 1);

  std::vector<fs::path> found;
  for (const jit::FoundFile& file : jit::search_for_hiprtc((folder() / "option").string()).files) {
    if (file.path.starts_with(folder().string())) found.emplace_back(file.path);
  }
  assert_true(found == files);
}

void the_identity_covers_all_that_compiles(void** /*state*/) {
  const auto install = [](const char* name, const std::string& text) {
    write_file(folder() / "rocm" / name, text + '\0');
    return identity_for();
  };
  setenv("FP8RT_HIPRTC", (folder() / "rocm").c_str(), 1);
  install("libLLVM.so.19", "first");
  install("libamd_comgr.so.2", "first libLLVM.so.19");
  std::vector<std::string> identities{install("libhiprtc.so.6", "first libamd_comgr.so.2")};
  identities.push_back(install("libhiprtc.so.6", "second libamd_comgr.so.2"));
  identities.push_back(install("libamd_comgr.so.2", "second libLLVM.so.19"));
  identities.push_back(install("libLLVM.so.19", "second"));
  setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-ffast-math", 1);
  identities.push_back(identity_for());
  identities.push_back(identity_for(":xnack+"));
  for (const std::string& identity : identities) {
    assert_int_equal(std::ranges::count(identities, identity), 1);
  }

  fs::rename(folder() / "rocm", folder() / "moved");
  setenv("FP8RT_HIPRTC", (folder() / "moved").c_str(), 1);
  assert_true(identity_for(":xnack+") == identities.back());
}

void an_architecture_that_hiprtc_does_not_know_is_an_error(void** /*state*/) {
  assert_status(Session({.offline_architecture = "gfx950"}).compile("fill"), FP8RT_UNAVAILABLE);
  assert_contains(error.message, "it does not compile for gfx950, which needs a newer ROCm");

  // As a GPU would name itself that is newer than fp8rt.
  unsetenv("FP8RT_HIPRTC");
  const auto compiler = jit::make_hiprtc({"gfx9999"}, {.compiler_path = hiprtc_file()});
  assert_false(compiler->load());
  assert_contains(compiler->describe(), "no usable hiprtc for gfx9999");
}

void an_offline_target_is_checked(void** /*state*/) {
  const auto refuses = [](const char* target, const char* reason) {
    const fp8rt_context_options options{.struct_size = sizeof options,
                                        .offline_architecture = target};
    fp8rt_context* context = nullptr;
    assert_status(fp8rt_context_create(&options, &context, &error), FP8RT_INVALID);
    assert_contains(error.message, target);
    assert_contains(error.message, reason);
  };
  refuses("gfx9", "gfx90a, gfx942, gfx950, gfx1200, gfx1201");
  refuses("gfx1201:xnack-", "takes no suffix");
  for (const char* target :
       {"gfx942:", "gfx942:xnack", "gfx942:xnack-:xnack+", "gfx942:xnack- -g"}) {
    refuses(target, "takes only :sramecc+");
  }
  const Session session({.offline_architecture = "gfx942:sramecc+:xnack-"});
  assert_string_equal(session.info().architecture, "gfx942");
  assert_int_equal(session.info().processors, 304);
}

void features_reach_the_code_and_the_cache(void** /*state*/) {
  assert_int_equal(compiles_for("gfx942:sramecc+:xnack-"), 1);
  assert_contains(read_file(cache_entries().at(0).path), "amdhsa--gfx942:sramecc+:xnack-");
  assert_int_equal(compiles_for("gfx942:sramecc+:xnack-"), 0);

  setenv("FP8RT_HIPRTC", "none", 1);
  assert_int_equal(compiles_for("gfx942:sramecc+:xnack-"), 0);
  for (const char* other : {"gfx942:sramecc+:xnack+", "gfx942", "gfx90a:sramecc+:xnack-"}) {
    assert_status(Session({.offline_architecture = other}).compile("fill"), FP8RT_UNAVAILABLE);
    assert_contains(error.message, "is not in the cache");
  }
}

void code_baked_without_features_serves_any(void** /*state*/) {
  assert_int_equal(compiles_for("gfx90a"), 1);
  setenv("FP8RT_HIPRTC", "none", 1);
  assert_int_equal(compiles_for("gfx90a:sramecc+:xnack-"), 0);
  assert_int_equal(compiles_for("gfx90a:xnack+"), 0);
}

void the_same_source_gives_the_same_code(void** /*state*/) {
  assert_true(compile_for_amd("gfx1200", {"fill"})[0].binary ==
              compile_for_amd("gfx1200", {"fill"})[0].binary);
}

void a_broken_copy_is_named_and_gives_way_to_the_next(void** /*state*/) {
  write_file(folder() / "libhiprtc.so.7", "not a library");
  for (const fs::path& place : {folder() / "missing", folder(), fs::path(FP8RT_LIBRARY)}) {
    setenv("FP8RT_HIPRTC", place.c_str(), 1);
    assert_status(Session({.offline_architecture = "gfx942"}).compile("fill"), FP8RT_UNAVAILABLE);
    assert_contains(error.message, "FP8RT_HIPRTC does not lead to a usable hiprtc");
    assert_contains(error.message, place.filename());
  }
  unsetenv("FP8RT_HIPRTC");
  const std::string path = concat(folder().string(), ':', hiprtc_file().string());
  const Session session({.offline_architecture = "gfx942", .compiler_path = path.c_str()});
  assert_ok(session.compile("fill"));
  assert_contains(session.log(FP8RT_LOG_INFO).at(0), hiprtc_file());
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      AMD_TEST(a_cached_kernel_does_not_load_the_compiler),
      AMD_TEST(places_are_searched_in_order),
      AMD_TEST(the_identity_covers_all_that_compiles),
      AMD_TEST(an_architecture_that_hiprtc_does_not_know_is_an_error),
      AMD_TEST(an_offline_target_is_checked),
      AMD_TEST(features_reach_the_code_and_the_cache),
      AMD_TEST(code_baked_without_features_serves_any),
      AMD_TEST(the_same_source_gives_the_same_code),
      AMD_TEST(a_broken_copy_is_named_and_gives_way_to_the_next),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
