// The matmul's machine code has the matrix instructions, and follows each knob of a pinned line.
#include "../jit/tuning_support.hpp"
#include "machine_code.hpp"

namespace fp8rt::test {
namespace {

struct Case {
  DType a;
  DType b;
  std::string config;  ///< Empty for the heuristic's.
  Block block{};
};

std::vector<MachineCode> compile(const char* architecture, const std::vector<Case>& cases) {
  const auto backend = open_stubbed({.offline_architecture = architecture});
  std::vector<std::string> lines;
  for (const Case& each : cases) {
    Matmul step = matmul_of(4096, 4096, 4096);
    step.a.codes.dtype = each.a;
    step.b.codes.dtype = each.b;
    step.a.block = step.b.block = each.block;
    step.config = each.config;
    lines.push_back(kernel_of(*backend, step));
  }
  return compile_for_amd(architecture, lines);
}

/// The heuristic's kernels for an OCP pair and for a fnuz one. The instruction takes b first.
void expect_instructions(const char* architecture, const char* for_ocp, const char* for_fnuz) {
  const std::vector<MachineCode> codes =
      compile(architecture, {{DType::e5m2, DType::e4m3fn}, {DType::e4m3fnuz, DType::e4m3fnuz}});
  assert_true(codes[0].count(for_ocp) > 0 && codes[1].count(for_fnuz) > 0);
  for (const MachineCode& code : codes) {
    assert_int_equal(code.scratch_bytes, 0);
    assert_in_range(code.shared_bytes, 1, 64 * 1024);
  }
}

void gfx90a_widens_and_takes_bfloat16_for_e5m2(void** /*state*/) {
  expect_instructions("gfx90a", "v_mfma_f32_16x16x16bf16_1k", "v_mfma_f32_16x16x16f16");
}
void gfx942_multiplies_fnuz_codes(void** /*state*/) {
  expect_instructions("gfx942", "v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x32_fp8_fp8");
}
void gfx950_multiplies_ocp_codes(void** /*state*/) {
  expect_instructions("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "v_mfma_f32_16x16x16_f16");
}

/// A wave's 64x32x128 of each step takes the scaled instruction alone, whatever the scales.
void gfx950_runs_at_full_rate(void** /*state*/) {
  const auto pinned = [](const char* rest, Block block) {
    return Case{DType::e5m2, DType::e4m3fn, concat("mma=fp8 stages=1 tile=128x128x", rest), block};
  };
  const std::vector<MachineCode> codes =
      compile("gfx950", {pinned("128", kMxBlock), pinned("128", kLineScales),
                         pinned("128 matrix_instr_nonkdim=32", kMxBlock)});
  for (const MachineCode& code : std::span(codes).first(2)) {
    assert_true(code.count("v_mfma_scale_f32_16x16x128_f8f6f4") == 8 && code.count("v_mfma") == 8);
    // Only the second operand, which is a, is e5m2.
    assert_true(code.count("blgp:1") == 8 && code.count("cbsz") == 0);
  }
  assert_true(codes[2].count("v_mfma_scale_f32_32x32x64_f8f6f4") == 4 &&
              codes[2].count("v_mfma") == 4);
  for (const MachineCode& code : codes) assert_int_equal(code.scratch_bytes, 0);
}

void gfx1201_multiplies_ocp_codes(void** /*state*/) {
  expect_instructions("gfx1201", "v_wmma_f32_16x16x16_fp8_bf8", "v_wmma_f32_16x16x16_f16");
}

/// One kernel for gfx942, with each of two values of a knob.
std::vector<MachineCode> compile_both(const char* knob, int first, int second) {
  const auto with = [&](int value) {
    return Case{DType::e4m3fnuz, DType::e4m3fnuz,
                concat("mma=fp8 tile=128x128x128 stages=1 ", knob, '=', value)};
  };
  return compile("gfx942", {with(first), with(second)});
}

void matrix_instr_nonkdim_picks_the_instruction(void** /*state*/) {
  const std::vector<MachineCode> codes = compile_both("matrix_instr_nonkdim", 16, 32);
  // A wave's 64x32x128 of each step.
  assert_true(codes[0].count("v_mfma_f32_16x16x32_fp8_fp8") == 32 &&
              codes[0].count("v_mfma") == 32);
  assert_true(codes[1].count("v_mfma_f32_32x32x16_fp8_fp8") == 16 &&
              codes[1].count("v_mfma") == 16);
}

void kpack_sets_the_width_of_lds_reads(void** /*state*/) {
  const std::vector<MachineCode> codes = compile_both("kpack", 1, 2);
  // Each lane reads 192 bytes in a step, and the code that stores is the same in both.
  assert_int_equal(codes[1].count("ds_read_b128") - codes[0].count("ds_read_b128"), 192 / 16);
  assert_int_equal(codes[0].count("v_mfma"), codes[1].count("v_mfma"));
}

void waves_per_eu_limits_the_registers(void** /*state*/) {
  const std::vector<MachineCode> codes = compile_both("warps=2x2 waves_per_eu", 1, 2);
  // A wave that has a SIMD to itself may use its second 256 registers, the accumulators.
  assert_true(codes[0].count("v_accvgpr") > 0 && codes[1].count("v_accvgpr") == 0);
  assert_true(codes[1].registers <= 256 && codes[1].registers < codes[0].registers);
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      AMD_TEST(gfx90a_widens_and_takes_bfloat16_for_e5m2),
      AMD_TEST(gfx942_multiplies_fnuz_codes),
      AMD_TEST(gfx950_multiplies_ocp_codes),
      AMD_TEST(gfx950_runs_at_full_rate),
      AMD_TEST(gfx1201_multiplies_ocp_codes),
      AMD_TEST(matrix_instr_nonkdim_picks_the_instruction),
      AMD_TEST(kpack_sets_the_width_of_lds_reads),
      AMD_TEST(waves_per_eu_limits_the_registers),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
