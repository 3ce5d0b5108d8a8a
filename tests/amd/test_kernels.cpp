// The kernels that the tuner may choose compile for AMD's GPUs without scratch or a warning.
#include <set>

#include "../jit/sample.hpp"
#include "core/text.hpp"
#include "gpu/hip/targets.hpp"
#include "machine_code.hpp"

namespace fp8rt::test {
namespace {

const char* architecture = nullptr;

void the_check_notices_scratch(void** /*state*/) {
  const MachineCode code = compile_source_for_amd(architecture, R"(
    #include "common/intrinsics.cuh"
    extern "C" __global__ void k(float* x, int n) {
      float a[1000];
      for (int i = 0; i < n; ++i) a[i] = x[i];
      *x = a[threadIdx.x];
    })");
  assert_true(code.scratch_bytes >= 4000);
}

/// gfx90a has gfx942's waves, registers and compiler. So unless more is asked for, it takes only
/// one kernel of each portable family.
std::vector<std::string> without_repeats(std::vector<std::string> sample) {
  if (std::string_view(architecture) != "gfx90a") return sample;
  if (!environment("FP8RT_TEST_KERNELS").empty()) return sample;
  std::set<std::string> families;
  std::vector<std::string> kept;
  for (const std::string& line : sample) {
    const std::string family = line.substr(0, line.find(' '));
    if (family == "matmul_amd" || families.insert(family).second) kept.push_back(line);
  }
  return kept;
}

void kernels_need_no_scratch(void** /*state*/) {
  const std::vector<std::string> all =
      Session({.offline_architecture = architecture}).kernels(FP8RT_SPACE_EXHAUSTIVE);
  const std::vector<MachineCode> codes =
      compile_for_amd(architecture, without_repeats(sample_of(all)));
  print_message("%s: compiled %zu of %zu kernels\n", architecture, codes.size(), all.size());
  assert_false(codes.empty());
  int flawed = 0;
  for (const MachineCode& code : codes) {
    assert_int_equal(code.wave_size, gpu::hip::typical_traits(architecture).warp_size);
    if (code.scratch_bytes == 0 && code.report.empty()) continue;
    print_error("%s: %d bytes of scratch\n%s\n", code.line.c_str(), code.scratch_bytes,
                code.report.c_str());
    ++flawed;
  }
  assert_int_equal(flawed, 0);
}

}  // namespace
}  // namespace fp8rt::test

int main(int count, char** arguments) {
  using namespace fp8rt::test;
  if (count != 2) {
    print_error("Usage: %s ARCHITECTURE\n", arguments[0]);
    return 2;
  }
  architecture = arguments[1];
  const CMUnitTest tests[] = {
      AMD_TEST(the_check_notices_scratch),
      AMD_TEST(kernels_need_no_scratch),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
