// The model notices each kind of mistake that it is there for. A fault ends a process's use of the
// GPU, so each case has a child of its own, and the parent never starts HIP.
#include <fcntl.h>
#include <unistd.h>

#include "support.hpp"

namespace fp8rt::test {
namespace {

/// What the model printed, and then fp8rt's error.
std::string outcome_of(const std::string& body, const gpu::Geometry& geometry) {
  const fs::path log = folder() / "log";
  write_file(log, "");
  assert_true(in_child([&] {
    dup2(open(log.c_str(), O_WRONLY), STDERR_FILENO);
    return std::fputs(TestKernel(body).failure(geometry).c_str(), stderr) >= 0;
  }));
  return read_file(log);
}

void an_access_past_an_allocation_is_fatal(void** /*state*/) {
  assert_string_equal(outcome_of("out[960 + thread] = 1;", {.threads = 64}).c_str(), "");
  const std::string outcome = outcome_of("out[961 + thread] = 1;", {.threads = 64});
  assert_contains(outcome, "fp8rt_test, block 0, thread 63: an access is outside memory");
  assert_contains(outcome, "hipErrorIllegalAddress");
  assert_contains(outcome, "This error is fatal");
}

void lds_has_its_limits(void** /*state*/) {
  const std::string body = "extern __shared__ u32 words[]; words[thread] = 0;";
  assert_contains(outcome_of(body, {.threads = 64, .shared_bytes = 252}), "past its dynamic LDS");
  assert_contains(
      outcome_of("__shared__ u32 one; one = 1;" + body, {.threads = 64, .shared_bytes = 65536}),
      "hipErrorInvalidValue");
}

void blocks_wait_for_each_other_only_in_a_cooperative_grid_that_fits(void** /*state*/) {
  const std::string spin = R"(
    if (blockIdx.x == 0) out[0] = 0;
    __scoped_atomic_fetch_add(&out[0], 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
    while (out[0] != 2) __builtin_amdgcn_s_sleep(1);)";
  assert_contains(outcome_of(spin, {.grid = {2, 1, 1}, .threads = 1}), "never happens");
  assert_contains(outcome_of("", {.grid = {5, 1, 1}, .threads = 64, .cooperative = true}),
                  "hipErrorCooperativeLaunchTooLarge");
}

void a_matrix_instruction_needs_its_whole_wave(void** /*state*/) {
  assert_contains(outcome_of(R"(
    using Sums = float __attribute__((vector_size(16)));
    if (thread != 5) __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(0L, 0L, Sums{}, 0, 0, 0);)",
                             {.threads = 64}),
                  "only part of a wave");
}

void fresh_lds_is_poison_and_waves_run_in_both_orders(void** /*state*/) {
  assert_true(in_child([] {
    const std::vector<u32> out = TestKernel(R"(
      __shared__ u32 word;
      if (thread == 0) word = 1;
      if (thread == 64) out[blockIdx.x] = word;)")
                                     .run({.grid = {2, 1, 1}, .threads = 128});
    return std::min(out[0], out[1]) == 1 && std::max(out[0], out[1]) == 0xFFFFFFFF;
  }));
}

void a_gpu_without_a_matmul_is_refused(void** /*state*/) {
  assert_true(in_child([] {
    model_gpus("gfx1100");
    fp8rt_context* context = nullptr;
    return fp8rt_context_create(nullptr, &context, &error) == FP8RT_UNAVAILABLE &&
           std::string_view(error.message).find("it is a gfx1100") != std::string_view::npos;
  }));
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  model_gpus("gfx942");
  const CMUnitTest tests[] = {
      JIT_TEST(an_access_past_an_allocation_is_fatal),
      JIT_TEST(lds_has_its_limits),
      JIT_TEST(blocks_wait_for_each_other_only_in_a_cooperative_grid_that_fits),
      JIT_TEST(a_matrix_instruction_needs_its_whole_wave),
      JIT_TEST(fresh_lds_is_poison_and_waves_run_in_both_orders),
      JIT_TEST(a_gpu_without_a_matmul_is_refused),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
