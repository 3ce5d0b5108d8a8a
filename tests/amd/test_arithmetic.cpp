// Reads machine code for what the emulator cannot see: arithmetic that AMD's compiler changed.
#include <array>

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

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      AMD_TEST(arithmetic_is_neither_contracted_nor_approximated_nor_flushed),
      AMD_TEST(each_chip_converts_its_own_formats_in_hardware),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
