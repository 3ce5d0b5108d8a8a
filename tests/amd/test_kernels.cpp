// Compiles the kernels for AMD's GPUs, and reads the machine code for what the lane model cannot
// see: scratch, and arithmetic that the compiler changed. FP8RT_TEST_ALL_KERNELS=1 compiles every
// one.
#include "../jit/pairs.hpp"
#include "core/text.hpp"
#include "machine_code.hpp"

namespace fp8rt::test {
namespace {

constexpr std::array kArchitectures{"gfx90a", "gfx942", "gfx950", "gfx1201"};

MachineCode compile_body(const char* architecture, const std::string& body) {
  return compile_source_for_amd(architecture, concat(R"(
    #include "common/convert.cuh"
    namespace fp8rt {
    extern "C" __global__ void __launch_bounds__(256) k(float* x, int n) {)",
                                                     body, "}}"));
}

void expect_no_scratch_or_warning(const char* architecture, int wave_size) {
  const std::vector<std::string> all =
      Session({.offline_architecture = architecture}).kernels(FP8RT_SPACE_DEFAULT);
  const std::vector<MachineCode> codes = compile_for_amd(architecture, sample_by_values(all));
  print_message("%s: compiled %zu of %zu kernels\n", architecture, codes.size(), all.size());
  assert_false(codes.empty());
  int flawed = 0;
  for (const MachineCode& code : codes) {
    assert_int_equal(code.wave_size, wave_size);
    if (code.scratch_bytes == 0 && code.report.empty()) continue;
    print_error("%s: %d bytes of scratch\n%s\n", code.line.c_str(), code.scratch_bytes,
                code.report.c_str());
    ++flawed;
  }
  assert_int_equal(flawed, 0);
}

void gfx90a_kernels_need_no_scratch(void** /*state*/) {
  expect_no_scratch_or_warning("gfx90a", 64);
}
void gfx942_kernels_need_no_scratch(void** /*state*/) {
  expect_no_scratch_or_warning("gfx942", 64);
}
void gfx950_kernels_need_no_scratch(void** /*state*/) {
  expect_no_scratch_or_warning("gfx950", 64);
}
void gfx1201_kernels_need_no_scratch(void** /*state*/) {
  expect_no_scratch_or_warning("gfx1201", 32);
}

void the_check_notices_scratch(void** /*state*/) {
  for (const char* architecture : {"gfx942", "gfx950"}) {
    const MachineCode code = compile_body(architecture, R"(
      float a[1000];
      for (int i = 0; i < n; ++i) a[i] = x[i];
      *x = a[threadIdx.x];)");
    assert_true(code.scratch_bytes >= 4000);
  }
}

void arithmetic_is_neither_contracted_nor_approximated_nor_flushed(void** /*state*/) {
  for (const char* architecture : kArchitectures) {
    const MachineCode sum = compile_body(architecture, R"(
      x += threadIdx.x;
      x[0] = x[1] * x[2] + x[3];
      x[4] = float_of(pack_pair<DType::float16>(x[5] * x[6], 0));)");
    assert_contains(sum.assembly, "_add_f32");
    assert_contains(sum.assembly, "v_cvt_f16_f32");
    assert_int_equal(sum.count("_fma") + sum.count("v_mac_f") + sum.count("v_mad_f"), 0);

    const MachineCode quotient = compile_body(architecture, "x[n] = x[0] / x[threadIdx.x];");
    assert_int_equal(quotient.count("v_div_fixup_f32"), 1);
    constexpr const char* kKeepsSubnormals = " 3\n";
    assert_contains(quotient.descriptor, concat("float_denorm_mode_32", kKeepsSubnormals));
    assert_contains(quotient.descriptor, concat("float_denorm_mode_16_64", kKeepsSubnormals));
  }
}

void each_chip_converts_its_own_formats_in_hardware(void** /*state*/) {
  for (const std::string_view architecture : kArchitectures) {
    const MachineCode code = compile_body(std::string(architecture).c_str(), R"(
      x += threadIdx.x;
      x[0] = round_pair<DType::e4m3fn>(x[2], x[3]);
      x[1] = round_pair<DType::e5m2fnuz>(x[4], x[5]);)");
    assert_int_equal(code.count("v_cvt_pk_fp8_f32"),
                     architecture == "gfx950" || architecture == "gfx1201");
    assert_int_equal(code.count("v_cvt_pk_bf8_f32"), architecture == "gfx942");
  }
}

}  // namespace
}  // namespace fp8rt::test

int main(int count, char** arguments) {
  using namespace fp8rt::test;
  if (count == 2) cmocka_set_test_filter(arguments[1]);
  const CMUnitTest tests[] = {
      AMD_TEST(the_check_notices_scratch),
      AMD_TEST(arithmetic_is_neither_contracted_nor_approximated_nor_flushed),
      AMD_TEST(each_chip_converts_its_own_formats_in_hardware),
      AMD_TEST(gfx90a_kernels_need_no_scratch),
      AMD_TEST(gfx942_kernels_need_no_scratch),
      AMD_TEST(gfx950_kernels_need_no_scratch),
      AMD_TEST(gfx1201_kernels_need_no_scratch),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
