// The real libamdhip64, with any GPUs hidden from it.
#include <array>

#include "gpu/hip/library.hpp"
#include "machine_code.hpp"

namespace fp8rt::test {
namespace {

namespace hip = gpu::hip;

void it_loads_and_has_every_symbol(void** /*state*/) {
  const hip::Library& library = hip::library();
  assert_string_equal(library.folder.c_str(), hiprtc_file().parent_path().c_str());
#define CHECK_OWN(name, symbol, type) assert_non_null(library.name);
#define CHECK_SHARED(name, cuda, symbol, type) assert_non_null(library.name);
  FP8RT_HIP_FUNCTIONS(CHECK_OWN)
  FP8RT_RUNTIME_FUNCTIONS(CHECK_SHARED)
}

void it_reports_that_there_is_no_device(void** /*state*/) {
  const fp8rt_context_options options{.struct_size = sizeof options, .device = "hip"};
  fp8rt_context* context = nullptr;
  assert_status(fp8rt_context_create(&options, &context, &error), FP8RT_UNAVAILABLE);
  assert_contains(error.message, "device hip:0 is unavailable");
  assert_contains(error.message, "sees no GPU: hipErrorNoDevice");

  assert_ok(fp8rt_context_create(nullptr, &context, &error));
  fp8rt_context_info info{sizeof info};
  assert_ok(fp8rt_context_describe(context, &info, &error));
  assert_string_equal(info.device, "cpu");
  fp8rt_context_destroy(context);
}

void the_compiler_beside_it_is_found(void** /*state*/) {
  unsetenv("FP8RT_HIPRTC");
  std::array<char, 8192> text{};
  uint64_t size = 0;
  assert_ok(fp8rt_system_describe(nullptr, text.data(), text.size(), &size, &error));
  assert_contains(text.data(), "AMD runtime: the HIP runtime, ");
  assert_contains(text.data(), "AMD compiler: hiprtc 6 at " + hiprtc_file().string());
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  setenv("ROCR_VISIBLE_DEVICES", "-1", 1);
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  // Once it is loaded it is the one that fp8rt takes, whatever else the machine has.
  const fp8rt::jit::SharedLibrary runtime(ROCM_FOLDER "/lib/libamdhip64.so");
  if (!runtime.is_open()) {
    print_error("%s\n", runtime.failure().c_str());
    return 1;
  }
  const CMUnitTest tests[] = {
      AMD_TEST(it_loads_and_has_every_symbol),
      AMD_TEST(it_reports_that_there_is_no_device),
      AMD_TEST(the_compiler_beside_it_is_found),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
