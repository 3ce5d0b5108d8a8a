// Compiles the mma.sync matmul for each NVIDIA architecture, and reads ptxas's report and the
// disassembly.
#include <algorithm>
#include <cstdlib>

#include "core/text.hpp"
#include "jit/record.hpp"
#include "sample.hpp"
#include "support.hpp"

namespace fp8rt::test {
namespace {

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string disassembly_of(const Entry& entry) {
  const std::string binary = folder() / "kernel.cubin";
  const std::string listing = folder() / "kernel.txt";
  write_file(binary, jit::decode(read_file(entry.path)).record.payload);
  const std::string command = concat("'" NVDISASM_PROGRAM "' -c '", binary, "' > '", listing, "'");
  // NOLINTNEXTLINE(bugprone-command-processor): the words are the test's own.
  assert_int_equal(std::system(command.c_str()), 0);
  return read_file(listing);
}

std::string instruction_of(const std::string& line, std::string_view architecture) {
  if (has(line, "lhs=bfloat16")) return "HMMA.16816.F32.BF16 ";
  if (has(line, "mma=fp16")) return "HMMA.16816.F32 ";
  const bool is_block_scaled = architecture.starts_with("sm_12");
  return concat(is_block_scaled ? "QMMA.SF" : "QMMA", ".16832.F32.",
                has(line, "lhs=e5m2") ? "E5M2." : "E4M3.", has(line, "rhs=e5m2") ? "E5M2" : "E4M3",
                is_block_scaled ? ".E8 " : " ");
}

void check_lines(const char* architecture, const std::vector<std::string>& chosen) {
  const Session session({.offline_architecture = architecture});
  std::string lines;
  for (const std::string& line : chosen) lines += line + '\n';
  assert_ok(session.compile(lines));

  assert_int_equal(session.log(FP8RT_LOG_DEBUG).size(), chosen.size());
  int spilling = 0;
  for (const std::string& report : session.log(FP8RT_LOG_DEBUG)) {
    if (has(report, " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")) continue;
    print_error("%s\n", report.c_str());
    ++spilling;
  }
  assert_int_equal(spilling, 0);

  const std::vector<Entry> entries = cache_entries();
  assert_int_equal(entries.size(), chosen.size());
  for (const Entry& entry : entries) {
    const std::string code = disassembly_of(entry);
    for (const std::string& wanted :
         {instruction_of(entry.contents, architecture), std::string("LDSM.16.M88.4"),
          std::string(has(entry.contents, "widen=block") ? "STS.128" : "LDGSTS")}) {
      assert_contains(concat(entry.contents, has(code, wanted) ? " has " : " lacks ", wanted),
                      " has ");
    }
    // No part of it falls back to a slower instruction.
    if (has(code, "QMMA")) assert_false(has(code, "HMMA"));
    if (has(code, "QMMA.SF")) assert_false(has(code, "QMMA.16832"));
  }
}

void check_kernels(const char* architecture, fp8rt_space space, bool has_fp8) {
  std::vector<std::string> all = Session({.offline_architecture = architecture}).kernels(space);
  std::erase_if(all, [](const std::string& line) { return !line.starts_with("matmul_sm80 "); });
  const std::vector<std::string> chosen = sample_of(all);
  print_message("%s: compiling %zu of %zu kernels\n", architecture, chosen.size(), all.size());
  const auto any_has = [&](std::string_view word) {
    return std::ranges::any_of(chosen, [&](const std::string& line) { return has(line, word); });
  };
  assert_true(any_has("mma=fp16") && any_has("mma=fp8") == has_fp8);
  check_lines(architecture, chosen);
}

/// The largest tile, which has the fewest registers to spare, with each kind of sums.
void check_full_rate(const char* architecture, const std::vector<const char*>& kinds) {
  std::vector<std::string> lines;
  lines.reserve(kinds.size());
  for (const char* sums : kinds) {
    lines.push_back(
        concat("matmul_sm80 lhs=e5m2 rhs=e4m3fn mma=fp8 widen=none sums=", sums,
               " rows=128 cols=128 k=128 warps_down=2 warps_across=4 split=1 stages=3"));
  }
  check_lines(architecture, lines);
}

void sm_120_is_block_scaled(void** /*state*/) { check_full_rate("sm_120", {"promoted", "mx"}); }
void sm_121_is_block_scaled(void** /*state*/) { check_full_rate("sm_121", {"direct", "mx"}); }

void sm_80_widens(void** /*state*/) { check_kernels("sm_80", FP8RT_SPACE_DEFAULT, false); }
void sm_86_widens(void** /*state*/) { check_kernels("sm_86", FP8RT_SPACE_DEFAULT, false); }
void sm_89_has_fp8(void** /*state*/) { check_kernels("sm_89", FP8RT_SPACE_EXHAUSTIVE, true); }
void sm_90_widens_fnuz(void** /*state*/) { check_kernels("sm_90", FP8RT_SPACE_DEFAULT, false); }
void sm_100_widens(void** /*state*/) { check_kernels("sm_100", FP8RT_SPACE_DEFAULT, false); }
void sm_120_has_fp8(void** /*state*/) { check_kernels("sm_120", FP8RT_SPACE_DEFAULT, true); }

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(sm_80_widens),           JIT_TEST(sm_86_widens),           JIT_TEST(sm_89_has_fp8),
      JIT_TEST(sm_90_widens_fnuz),      JIT_TEST(sm_100_widens),          JIT_TEST(sm_120_has_fp8),
      JIT_TEST(sm_120_is_block_scaled), JIT_TEST(sm_121_is_block_scaled),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
