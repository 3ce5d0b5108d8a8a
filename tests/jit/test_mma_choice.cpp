// How the matmul on mma.sync, MFMA and WMMA is chosen, pinned and tuned. All of it is offline.
#include <algorithm>
#include <cstdlib>
#include <map>

#include "gpu/hip/targets.hpp"
#include "gpu/tuning/key.hpp"
#include "tuning_support.hpp"

namespace fp8rt::test {
namespace {

constexpr std::array kArchitectures{"sm_80",  "sm_86",  "sm_89",  "sm_90",  "sm_100",
                                    "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1201"};

std::unique_ptr<Backend> open_for(const char* architecture) {
  return open_stubbed({.offline_architecture = architecture});
}

Matmul in_fnuz(Matmul step) {
  step.a.codes.dtype = step.b.codes.dtype = DType::e4m3fnuz;
  return step;
}

/// With each kind of sums, in the formats that no GPU has another kernel for.
std::array<Matmul, 3> kinds_of(i64 m, i64 n, i64 k) {
  Matmul fast = matmul_of(m, n, k);
  fast.fast_accum = true;
  return {in_fnuz(fast), in_fnuz(matmul_of(m, n, k)),
          in_fnuz(matmul_of(m, n, k, DType::float32, kLineScales, kSquareScales))};
}

std::string explain_pinned(Backend& backend, Matmul step, const std::string& line) {
  step.config = line;
  std::string text;
  const Error failure = failure_of([&] { text = explain(backend, step); });
  assert_true(failure.status() == FP8RT_OK || failure.status() == FP8RT_INVALID);
  return text + failure.what();
}

void each_gpu_takes_fp8_in_its_own_formats_and_widens_the_others(void** /*state*/) {
  const std::map<std::string, std::string> for_ocp{
      {"sm_80", "matmul_sm80 lhs=e4m3fn rhs=e4m3fn mma=fp16 widen=warp sums=direct"},
      {"sm_86", "mma=fp16"},
      {"sm_87", "mma=fp16"},
      {"sm_89", "mma=fp8 widen=none sums=promoted"},
      {"sm_90", "matmul_sm90"},
      {"sm_100", "mma=fp16"},
      {"sm_103", "mma=fp16"},
      {"sm_110", "mma=fp16"},
      {"sm_120", "mma=fp8"},
      {"sm_121", "mma=fp8"},
      {"gfx90a", "matmul_amd lhs=e4m3fn rhs=e4m3fn mma=fp16"},
      {"gfx942", "mma=fp16"},
      {"gfx950", "mma=fp8"},
      {"gfx1201", "mma=fp8"}};
  for (const auto& [architecture, expected] : for_ocp) {
    const auto backend = open_for(architecture.c_str());
    assert_contains(kernel_of(*backend, matmul_of(300, 300, 300)), expected);
    assert_contains(kernel_of(*backend, in_fnuz(matmul_of(300, 300, 300))),
                    architecture == "gfx942" ? "mma=fp8" : "mma=fp16");
    assert_contains(kernel_of(*backend, matmul_of(300, 300, 0)), "portable_matmul");
  }
}

void mx_takes_the_mma_family_on_every_gpu(void** /*state*/) {
  Matmul step = matmul_of(300, 300, 300, DType::bfloat16, kMxBlock, kMxBlock);
  for (const char* architecture : kArchitectures) {
    assert_contains(kernel_of(*open_for(architecture), step), "sums=mx");
  }
  const auto hopper = open_for("sm_90");
  assert_contains(kernel_of(*hopper, step), "mma=fp16");
  assert_contains(explain_pinned(*hopper, step, "tile=128x128x128"), "MXFP8 needs");
  step.a = {Matrix::dense(step.a.codes.address, DType::bfloat16, 300, 300)};
  assert_contains(kernel_of(*hopper, step), "widen=block sums=mx");
  assert_contains(explain_pinned(*hopper, step, "mma=wgmma tile=16x128"), "no MXFP8");
}

void a_very_long_sum_is_promoted_unless_it_may_be_fast(void** /*state*/) {
  Matmul step = matmul_of(300, 300, 1 << 20);
  assert_contains(kernel_of(*open_for("sm_80"), step), "sums=promoted");
  step.fast_accum = true;
  assert_contains(kernel_of(*open_for("sm_80"), step), "sums=direct");
  assert_contains(kernel_of(*open_for("sm_89"), step), "sums=direct");
}

void prepare_covers_every_m_with_few_listed_kernels(void** /*state*/) {
  for (const char* architecture : kArchitectures) {
    for (size_t kind = 0; kind < 3; ++kind) {
      fs::remove_all(cache_folder());
      const auto backend = open_for(architecture);
      prepare(*backend, kinds_of(16384, 4096, 4096).at(kind));
      const std::set<std::string> prepared = cached_kernels();
      std::set<std::string> used;
      for (i64 m = 1; m <= 16384; m += 1 + m / 16) {
        used.insert(kernel_of(*backend, kinds_of(m, 4096, 4096).at(kind)));
      }
      std::vector<std::string> listed = backend->list_kernels(Space::standard);
      std::ranges::sort(listed);
      assert_true(used.size() >= 3 && prepared.size() <= 12);
      assert_true(std::ranges::includes(prepared, used) && std::ranges::includes(listed, prepared));
    }
  }
}

void prepare_covers_every_batch_of_a_weight_gradient(void** /*state*/) {
  const auto backend = open_for("sm_80");
  Matmul step = matmul_of(1536, 4096, 100000);
  step.batch_is_k = true;
  prepare(*backend, step);
  for (const i64 batch : {0, 1, 4097, 65536, 65537, 99999}) {
    assert_true(cached_kernels().contains(kernel_of(*backend, matmul_of(1536, 4096, batch))));
  }
}

void a_limit_on_multiprocessors_bounds_the_grid(void** /*state*/) {
  const auto backend = open_stubbed({.offline_architecture = "gfx942", .max_multiprocessors = 7});
  assert_contains(explain(*backend, matmul_of(4096, 4096, 4096)), "grid 7,");
}

void every_line_of_a_space_can_be_pinned_and_names_a_listed_kernel(void** /*state*/) {
  for (const char* architecture : {"sm_90", "gfx942", "gfx950", "gfx1201"}) {
    const auto backend = open_for(architecture);
    const std::vector<std::string> kernels = backend->list_kernels(Space::exhaustive);
    const std::set<std::string> listed(kernels.begin(), kernels.end());
    for (const i64 m : {1, 203, 4099}) {
      for (Matmul step : kinds_of(m, 4093, 4091)) {
        const std::array<Step, 1> steps{step};
        const std::vector<std::string> likely = backend->configs(steps, Space::standard);
        const std::vector<std::string> all = backend->configs(steps, Space::exhaustive);
        const std::set<std::string> distinct(all.begin(), all.end());
        assert_true(likely.size() > 3 && likely.size() < all.size());
        assert_int_equal(distinct.size(), all.size());
        assert_contains(explain(*backend, step), likely.front() + " (heuristic)");
        for (const std::string& line : all) {
          assert_contains(explain_pinned(*backend, step, line), line + " (pinned)");
          step.config = line;
          assert_true(listed.contains(kernel_of(*backend, step)));
        }
      }
    }
  }
}

std::string lines_of(const char* architecture, Space space) {
  const std::array<Step, 1> steps{in_fnuz(matmul_of(4096, 4096, 4096))};
  std::string text;
  for (const std::string& line : open_for(architecture)->configs(steps, space)) text += line + '\n';
  return text;
}

void both_spaces_vary_each_amd_knob(void** /*state*/) {
  for (const Space space : {Space::standard, Space::exhaustive}) {
    for (const char* word : {"waves_per_eu=0", "waves_per_eu=1", "waves_per_eu=2", "kpack=1",
                             "kpack=2", "nonkdim=16", "nonkdim=32"}) {
      assert_contains(lines_of("gfx942", space), word);
    }
  }
  assert_contains(lines_of("gfx942", Space::exhaustive), "waves_per_eu=4");
  assert_contains(lines_of("gfx1201", Space::exhaustive), "waves_per_eu=8");
}

void a_pinned_line_gets_defaults_and_reaches_the_kernel(void** /*state*/) {
  const Matmul step = matmul_of(300, 300, 300);
  assert_contains(explain_pinned(*open_for("sm_90"), step, "mma=fp8 tile=128x128x128"),
                  "mma=fp8 tile=128x128x128 warps=2x4 split=1 stages=2 band=8 (pinned)");
  const auto amd = open_for("gfx942");
  assert_contains(explain_pinned(*amd, step, "tile=64x64x64 mma=fp16 matrix_instr_nonkdim=0"),
                  "waves_per_eu=0 kpack=2 matrix_instr_nonkdim=16 (pinned)");
  assert_contains(
      explain_pinned(*amd, step,
                     "mma=fp16 tile=64x64x64 waves_per_eu=8 kpack=1 matrix_instr_nonkdim=32"),
      "stages=2 waves_per_eu=8 kpack=1 matrix_instr_nonkdim=32 | grid 25, 256 threads");
}

void a_line_that_cannot_run_is_refused_with_the_reason(void** /*state*/) {
  const std::vector<std::array<const char*, 3>> cases{
      {"sm_80", "tile=128x128x128", "must at least name an instruction and a tile"},
      {"sm_80", "mma=fp4 tile=128x128x128", "mma is fp8 or fp16"},
      {"sm_80", "mma=fp8 tile=128x128x128", "no FP8 instruction"},
      {"gfx942", "mma=fp8 tile=64x64x64", "no FP8 instruction"},
      {"sm_89", "mma=fp8 tile=128x128x32", "K block"},
      {"sm_89", "mma=fp8 tile=96x128x128", "powers of two"},
      {"sm_89", "mma=fp8 tile=16x16x128 warps=2x1", "smaller than one instruction"},
      {"sm_89", "mma=fp8 tile=128x256x128", "registers"},
      {"sm_89", "mma=fp8 tile=64x64x64 split=8", "512 threads"},
      {"sm_89", "mma=fp8 tile=64x64x64 split=3", "split is 1, 2, 4 or 8"},
      {"sm_89", "mma=fp8 tile=64x64x64 stages=1", "at least 2 stages"},
      {"sm_89", "mma=fp16 tile=64x64x64 stages=3", "1 or 2 stages"},
      {"gfx1201", "mma=fp16 tile=64x64x64 kpack=2", "kpack is 1"},
      {"sm_89", "mma=fp8 widen=warp tile=64x64x64", "widen is none with mma=fp8"},
      {"gfx942", "mma=fp16 widen=warp tile=64x64x64", "NVIDIA"},
      {"sm_89", "mma=fp8 tile=64x64x64 kpack=2", "the names are"},
      {"sm_90", "mma=fp8 tile=128x128x128 stages=4", "99 KiB"},
      {"gfx950", "mma=fp8 tile=256x128x128", "64 KiB"},
      {"gfx950", "mma=fp8 tile=64x64x64 stages=3", "1 or 2 stages"},
      {"gfx950", "mma=fp8 tile=64x64x64 kpack=2", "kpack is 1"},
      {"gfx950", "mma=fp8 tile=64x64x64 waves_per_eu=3", "0, 1, 2, 4 or 8"},
      {"gfx1201", "mma=fp8 tile=64x64x64 matrix_instr_nonkdim=32", "16 on gfx12"}};
  const Matmul step = matmul_of(300, 300, 300);
  for (const auto& [architecture, line, reason] : cases) {
    assert_contains(explain_pinned(*open_for(architecture), step, line), reason);
  }
  const auto hopper = open_for("sm_90");
  assert_contains(explain_pinned(*hopper, in_fnuz(step), "tile=128x128x128"), "mma=fp16");
  assert_contains(explain_pinned(*hopper, with_fused_output(step), "mma=fp8 tile=64x64x64"),
                  "FP8 output");
  assert_contains(explain_pinned(*hopper, matmul_of(3, 3, 0), "mma=fp8 tile=64x64x64"), "K is 0");
}

void store_winner(const Matmul& step, const gpu::Traits& of, const std::string& line) {
  jit::Cache({}).store(
      jit::Part::tuning,
      {{concat(gpu::tuning::Key::of(step, of)), of.name, "matmul tuning 1"}, "", line});
}

void a_winner_is_used_and_prepared_if_it_is_for_the_right_kernel(void** /*state*/) {
  const std::string line =
      "mma=fp8 tile=64x128x64 warps=2x2 split=1 stages=2 band=4 waves_per_eu=2 kpack=1 "
      "matrix_instr_nonkdim=32";
  const Matmul small = in_fnuz(matmul_of(500, 4096, 4096));
  store_winner(small, gpu::hip::typical_traits("gfx942"), line);
  const auto amd = open_for("gfx942");
  prepare(*amd, in_fnuz(matmul_of(2000, 4096, 4096)));
  assert_contains(explain(*amd, small), line + " (tuned)");
  assert_true(cached_kernels().contains(kernel_of(*amd, small)));

  const Matmul ocp = matmul_of(500, 4096, 4096);
  for (const auto& [step, stray] : {std::pair{ocp, "mma=fp8 tile=64x64x64"},
                                    {small, "mma=fp8 tile=64x64x64"},
                                    {small, "tile=128x128x128"}}) {
    store_winner(step, traits(), stray);
    assert_contains(explain(*open_for("sm_90"), step), "(heuristic)");
    assert_string_equal(failure_of([&] { prepare(*open_for("sm_90"), step); }).what(), "");
  }
}

void the_environment_selects_an_older_path_with_winners_of_its_own(void** /*state*/) {
  const Matmul step = matmul_of(500, 4096, 4096);
  store_winner(step, traits(), "tile=128x128x128");
  setenv("FP8RT_MMA", "fp8", 1);
  assert_contains(kernel_of(*open_for("sm_90"), step), "mma=fp8");
  assert_contains(kernel_of(*open_for("sm_80"), step), "mma=fp16");
  assert_contains(open_for("sm_90")->info().name, "FP8RT_MMA=fp8");
  assert_false(open_for("sm_90")->fuses(with_fused_output(step)));
  setenv("FP8RT_MMA", "fp16", 1);
  assert_contains(kernel_of(*open_for("sm_90"), step), "mma=fp16");
  assert_contains(kernel_of(*open_for("gfx950"), step), "mma=fp16");
  setenv("FP8RT_MMA", "wgmma", 1);
  assert_contains(failure_of([] { open_for("sm_90"); }).what(), "must be fp8, fp16 or cublaslt");
  unsetenv("FP8RT_MMA");
  assert_contains(explain(*open_for("sm_90"), step), "(tuned)");
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(each_gpu_takes_fp8_in_its_own_formats_and_widens_the_others),
      JIT_TEST(mx_takes_the_mma_family_on_every_gpu),
      JIT_TEST(a_very_long_sum_is_promoted_unless_it_may_be_fast),
      JIT_TEST(prepare_covers_every_m_with_few_listed_kernels),
      JIT_TEST(prepare_covers_every_batch_of_a_weight_gradient),
      JIT_TEST(a_limit_on_multiprocessors_bounds_the_grid),
      JIT_TEST(every_line_of_a_space_can_be_pinned_and_names_a_listed_kernel),
      JIT_TEST(both_spaces_vary_each_amd_knob),
      JIT_TEST(a_pinned_line_gets_defaults_and_reaches_the_kernel),
      JIT_TEST(a_line_that_cannot_run_is_refused_with_the_reason),
      JIT_TEST(a_winner_is_used_and_prepared_if_it_is_for_the_right_kernel),
      JIT_TEST(the_environment_selects_an_older_path_with_winners_of_its_own),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
