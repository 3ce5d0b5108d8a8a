// Compiles the kernels for sm_90 and reads ptxas's report, since the mistakes that cost the most
// speed compile with only a note.
#include <algorithm>
#include <set>

#include "core/text.hpp"
#include "jit/nvrtc.hpp"
#include "sample.hpp"
#include "tuning_support.hpp"

namespace fp8rt::test {
namespace {

/// What is wrong with the kernel that the report is about, or "".
std::string flaws_in(std::string_view report) {
  std::string flaws;
  bool has_frame_line = false;
  for (const std::string_view line : split(report, '\n')) {
    const auto has = [&](std::string_view part) {
      return line.find(part) != std::string_view::npos;
    };
    if (has("bytes stack frame")) {
      has_frame_line = true;
      if (!has(" 0 bytes stack frame")) flaws += "[stack frame]";
      if (!has(" 0 bytes spill stores, 0 bytes spill loads")) flaws += "[spill]";
    }
    if (has("setmaxnreg") && has("ignored")) flaws += "[ignored setmaxnreg]";
    // NVRTC 13 may add a wait where 12 serializes, to much the same effect.
    const bool added_wait = has(".wait") && has("is injected");
    if (added_wait || (has("wgmma") && has("serialized"))) flaws += "[serialized wgmma]";
  }
  return has_frame_line ? flaws : "[no report]";
}

/// test_mma_kernels.cpp compiles those, for every architecture.
std::vector<std::string> without_mma_sync(std::vector<std::string> lines) {
  std::erase_if(lines, [](const std::string& line) { return line.starts_with("matmul_sm80 "); });
  return lines;
}

void kernels_compile_without_flaws(void** /*state*/) {
  const Session session;
  const std::vector<std::string> all = without_mma_sync(session.kernels(FP8RT_SPACE_EXHAUSTIVE));
  const std::vector<std::string> chosen = sample_of(all);
  assert_false(chosen.empty());
  print_message("compiling %zu of %zu kernels\n", chosen.size(), all.size());

  std::string lines;
  for (const std::string& line : chosen) lines += line + '\n';
  assert_ok(session.compile(lines));
  assert_int_equal(session.log(FP8RT_LOG_DEBUG).size(), chosen.size());
  int flawed = 0;
  for (const std::string& report : session.log(FP8RT_LOG_DEBUG)) {
    const std::string flaws = flaws_in(report);
    if (flaws.empty()) continue;
    print_error("%s %s\n", flaws.c_str(), report.substr(0, report.find('\n')).c_str());
    ++flawed;
  }
  assert_int_equal(flawed, 0);
}

std::string flaws_of(std::string_view attributes, std::string_view body) {
  const std::string source =
      concat("extern \"C\" __global__ void ", attributes, " k(float* x, int n) {", body, "}");
  const auto compiler = jit::make_nvrtc({.capability = 90}, {});
  assert_true(compiler->load());
  return flaws_in(compiler->compile({"flawed", {{"k.cu", source}}}).report);
}

void the_check_notices_local_memory_and_an_ignored_setmaxnreg(void** /*state*/) {
  assert_string_equal(flaws_of("", "x[n] = 1;").c_str(), "");
  assert_contains(flaws_in(""), "[no report]");
  assert_contains(flaws_of("", R"(
    float a[64];
    for (int i = 0; i < n; ++i) a[i] = x[i];
    *x = a[n / 2];)"),
                  "[stack frame]");
  assert_contains(flaws_of("__launch_bounds__(1024, 2)", R"(
    float a[64] = {};
    for (int j = 0; j < n; ++j) {
      _Pragma("unroll") for (int i = 0; i < 64; ++i) a[i] = a[i] * x[j] + x[threadIdx.x + i * j];
    }
    _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = a[i];)"),
                  "[spill]");
  assert_contains(flaws_of("", R"(asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); *x = 1;)"),
                  "[ignored setmaxnreg]");
}

void the_check_notices_an_accumulator_touched_in_flight(void** /*state*/) {
  const std::string multiply = R"(
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %4,"
                 "1, 1, 1;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(1ULL * n));)";
  const std::string commit = R"(asm volatile("wgmma.commit_group.sync.aligned;");)";
  const auto flaws_around = [](const std::string& middle) {
    return flaws_of("", R"(float d[4] = {}; asm volatile("wgmma.fence.sync.aligned;");)" + middle +
                            R"(asm volatile("wgmma.wait_group.sync.aligned 0;");
                               *x = d[0] + d[1] + d[2] + d[3];)");
  };
  assert_string_equal(flaws_around(multiply + multiply + commit).c_str(), "");
  assert_contains(flaws_around(multiply + "d[0] *= *x;" + multiply + commit), "[serialized wgmma]");
  assert_contains(flaws_around(multiply + commit + "x[n] = d[0] * d[1];"), "[serialized wgmma]");
}

/// Of the first `count` instructions that add into a register, those whose other term lies in the
/// same register bank: both are even, or both odd.
int bank_conflicts_in(std::string_view binary, int count) {
  constexpr int kAdd = 0x221;
  constexpr int kMultiplyAdd = 0x223;
  int conflicts = 0;
  for (size_t first = 0; count > 0; first += 16) {
    const auto byte = [&](size_t index) { return static_cast<u8>(binary.at(first + index)); };
    const int opcode = byte(1) % 16 * 256 + byte(0);
    const u8 left = byte(3);
    const u8 right = byte(opcode == kAdd ? 4 : 8);
    if ((opcode != kAdd && opcode != kMultiplyAdd) || (byte(2) != left && byte(2) != right))
      continue;
    --count;
    if (left % 2 == right % 2) ++conflicts;
  }
  return conflicts;
}

/// Conflicts there cost the whole matmul 7 to 20%, and an edit anywhere in it can bring them.
void promoting_has_no_register_bank_conflicts(void** /*state*/) {
  const auto compiler = jit::make_nvrtc({.capability = 90}, {});
  assert_true(compiler->load());
  for (const char* sums : {"FP8RT_SUMS=1", "FP8RT_SUMS=2"}) {
    const jit::Program program{
        "matmul",
        jit::with_includes("sm90/matmul.cu", jit::embedded_files()),
        {sums, "FP8RT_LHS=16", "FP8RT_RHS=16", "FP8RT_ROWS=128", "FP8RT_COLS=256", "FP8RT_K=128",
         "FP8RT_SCHEDULE=0", "FP8RT_EPILOGUE=0", "FP8RT_OUT=3", "FP8RT_TRANSPOSED=0"}};
    assert_in_range(bank_conflicts_in(compiler->compile(program).binary, 128), 0, 8);
  }
}

bool has_jump_table(std::string_view binary) {
  return binary.find(".nv.constant2") != std::string_view::npos;
}

/// A `switch`, or a lookup of a run-time dtype's traits, can become one. It is read from memory in
/// every launch, which costs a short call 0.4 us.
void no_jump_table_stands_before_a_matmuls_stores(void** /*state*/) {
  const auto compiler = jit::make_nvrtc({.capability = 90}, {});
  assert_true(compiler->load());
  const auto binary_of = [&](const char* source, std::vector<std::string> options) {
    options.insert(options.end(), {"FP8RT_LHS=16", "FP8RT_RHS=16", "FP8RT_K=128", "FP8RT_SUMS=0"});
    return compiler->compile({"matmul", jit::with_includes(source, jit::embedded_files()), options})
        .binary;
  };
  assert_false(has_jump_table(
      binary_of("sm90/matmul.cu", {"FP8RT_ROWS=64", "FP8RT_COLS=128", "FP8RT_SCHEDULE=0",
                                   "FP8RT_EPILOGUE=1", "FP8RT_OUT=3", "FP8RT_TRANSPOSED=0"})));
  assert_false(has_jump_table(binary_of(
      "sm90/matmul_split.cu", {"FP8RT_ROWS=128", "FP8RT_COLS=16", "FP8RT_TRANSPOSED=1"})));
  const char* with_table = R"(extern "C" __global__ void k(float* x, int n) {
    asm volatile("{targets: .branchtargets one, two, three; brx.idx %0, targets;"
                 "one: st.f32 [%1], 1.0; two: st.f32 [%1+4], 2.0; three:}" ::"r"(n), "l"(x));
  })";
  assert_true(has_jump_table(compiler->compile({"table", {{"k.cu", with_table}}}).binary));
}

/// The oldest and the newest bracket what the portable kernels may assume of a GPU. Between
/// them, sm_89 alone converts to FP8 in hardware without Hopper's other features.
void other_architectures_compile_a_kernel_of_each_family(void** /*state*/) {
  for (const char* architecture : {"sm_80", "sm_89", "sm_120"}) {
    const Session session({.offline_architecture = architecture});
    std::set<std::string> families;
    std::string lines;
    for (const std::string& line : without_mma_sync(session.kernels(FP8RT_SPACE_DEFAULT))) {
      if (families.insert(line.substr(0, line.find(' '))).second) lines += line + '\n';
    }
    assert_ok(session.compile(lines));
    assert_true(!families.empty() && session.info().kernels_compiled == families.size());
  }
  for (const char* architecture : {"sm_86", "sm_87", "sm_100", "sm_103", "sm_110", "sm_121"}) {
    assert_ok(Session({.offline_architecture = architecture}).compile("fill"));
  }
}

/// As NVRTC 12.8 must for sm_121, whose own features the older GPU's code cannot have.
void a_gpu_that_is_newer_than_the_compiler_gets_its_familys_plain_code(void** /*state*/) {
  const auto compiler = jit::make_nvrtc({.capability = 129}, {});
  assert_true(compiler->load());
  const char* source = R"(extern "C" __global__ void k() {})";
  assert_contains(compiler->compile({"k", {{"k.cu", source}}}).report, "for 'sm_121'");
  assert_contains(failure_of([] { jit::make_nvrtc({.capability = 190}, {})->load(); }).what(),
                  "does not compile for sm_190");
}

void only_listed_kernels_can_be_named(void** /*state*/) {
  const Session session;
  const auto refuses = [&](const std::string& line, const std::string& reason) {
    assert_status(session.compile("fill\n" + line), FP8RT_INVALID);
    assert_contains(error.message, reason);
  };
  refuses("unknown", "must start with a family");
  refuses("copy_rows", "size is missing");
  refuses("copy_rows size=3", "size must be one of 1, 2, 4");
  refuses("copy_rows size=1;", "size must be one of 1, 2, 4");
  refuses("copy_rows size=1 size=1", "size is given twice");
  refuses("copy_rows size=1 -DX=1", "the options are size");
  refuses("copy_rows size", "option=value");
  assert_int_equal(session.info().kernels_compiled, 0);

  assert_ok(
      session.compile("cast_rows input=float16 format=e5m2 delayed=0\r\n \n"
                      "  cast_rows\tformat=e5m2  input=float16 delayed=0\n"));
  assert_int_equal(session.info().kernels_compiled, 1);
}

void an_offline_context_has_an_architecture_and_no_device(void** /*state*/) {
  const Session session({.offline_architecture = "sm_90a", .max_multiprocessors = 100});
  assert_string_equal(session.info().architecture, "sm_90");
  assert_int_equal(session.info().processors, 100);
  fp8rt_stream* stream = nullptr;
  assert_status(fp8rt_stream_create(session.context(), &stream, &error), FP8RT_INVALID);
  assert_contains(error.message, "offline");

  const fp8rt_context_options options{.struct_size = sizeof options,
                                      .offline_architecture = "sm_90 -G"};
  fp8rt_context* context = nullptr;
  assert_status(fp8rt_context_create(&options, &context, &error), FP8RT_INVALID);
  assert_contains(error.message, "sm_80, sm_86");
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(the_check_notices_local_memory_and_an_ignored_setmaxnreg),
      JIT_TEST(the_check_notices_an_accumulator_touched_in_flight),
      JIT_TEST(no_jump_table_stands_before_a_matmuls_stores),
      JIT_TEST(a_gpu_that_is_newer_than_the_compiler_gets_its_familys_plain_code),
      JIT_TEST(only_listed_kernels_can_be_named),
      JIT_TEST(an_offline_context_has_an_architecture_and_no_device),
      JIT_TEST(promoting_has_no_register_bank_conflicts),
      JIT_TEST(other_architectures_compile_a_kernel_of_each_family),
      JIT_TEST(kernels_compile_without_flaws),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
