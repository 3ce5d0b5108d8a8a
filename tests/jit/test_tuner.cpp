// Whole searches, from the back end down to a stand-in driver and a played GPU.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "gpu/cuda/driver.hpp"
#include "gpu/matmul/choice.hpp"
#include "gpu/tuning/matmul_data.hpp"
#include "gpu/tuning/tuner.hpp"
#include "played_gpu.hpp"
#include "tuning_support.hpp"

namespace fp8rt::test {
namespace {

using portable::MatmulParams;

FakeCuda* cuda = nullptr;
std::unique_ptr<PlayedGpu> played;

int set_up_gpu(void** state) {
  played = std::make_unique<PlayedGpu>();
  cuda->device = played.get();
  cuda->sticky_error = CUDA_SUCCESS;
  cuda->live_objects = 0;
  cuda->launches.clear();
  cuda->tensor_map_addresses.clear();
  return set_up(state);
}

/// Whatever a search ended in, it left nothing behind.
int tear_down_gpu(void** state) {
  const bool is_clean = cuda->allocations.empty() && cuda->captures.empty() &&
                        cuda->live_objects == 0 && cuda->ruined_captures == 0;
  return tear_down(state) == 0 && is_clean ? 0 : 1;
}

#define TUNER_TEST(name) cmocka_unit_test_setup_teardown(name, set_up_gpu, tear_down_gpu)

Matmul ragged(DType out = DType::bfloat16) { return matmul_of(3, 37, 150, out); }

std::unique_ptr<Backend> open_gpu(std::set<std::string> broken = {},
                                  const Settings& settings = {}) {
  const std::shared_ptr<gpu::Driver> driver = gpu::cuda::open_driver(0, Log());
  return std::make_unique<gpu::GpuBackend>(
      driver, driver->device(), std::make_unique<StubCompiler>(std::move(broken)), settings);
}

/// The distinct kernels of a default search, in the order that it tries them.
std::vector<std::string> kernels_tried(Matmul step) {
  const auto backend = open_gpu();
  std::vector<std::string> kernels;
  for (const std::string& line : backend->configs(std::array<Step, 1>{step}, Space::standard)) {
    step.config = line;
    const std::string kernel = kernel_of(*backend, step);
    if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(kernel);
  }
  assert_true(kernels.size() >= 2);
  return kernels;
}

/// One call of `tune`, and all that its callback heard.
struct Search {
  using Cancel = std::function<bool(const Search&)>;

  Search(Backend& backend, const std::vector<Step>& steps, const Cancel& cancel = {}) {
    Tuning tuning{.progress = [&](const fp8rt_tune_progress& step) {
      assert_int_equal(step.done, ++done);
      total = step.total;
      if (*step.config == '\0') ++compiles;
      if (*step.config != '\0') ++tried;
      failures += step.failure;
      return cancel && cancel(*this);
    }};
    const Error failure = failure_of([&] { backend.tune(steps, tuning); });
    status = failure.status();
    message = failure.what();
    result = tuning.result;
  }

  i64 done = 0;
  i64 total = 0;
  int compiles = 0;
  int tried = 0;
  std::string failures;
  fp8rt_status status = FP8RT_OK;
  std::string message;
  fp8rt_tune_result result{};
};

std::vector<std::string> stored() {
  std::vector<std::string> results;
  for (const Entry& entry : cache_entries()) {
    if (entry.is_tuning) results.push_back(entry.contents);
  }
  return results;
}

bool is_near(double seconds, double expected) { return std::abs(seconds / expected - 1) < 1e-4; }

void the_winner_is_used_at_once_and_by_later_contexts(void** /*state*/) {
  const std::string quickest = kernels_tried(ragged()).back();
  played->roles[quickest].seconds = 15e-6;
  const auto backend = open_gpu();
  const Search search(*backend, {ragged()});
  assert_string_equal(search.message.c_str(), "");
  assert_true(search.done == search.total && search.result.timed == search.tried);
  assert_int_equal(search.tried,
                   backend->configs(std::array<Step, 1>{ragged()}, Space::standard).size());
  assert_int_equal(search.compiles, backend->info().kernels_compiled);
  assert_true(is_near(search.result.default_seconds, PlayedGpu::kUsualSeconds));
  assert_true(is_near(search.result.best_seconds, 15e-6));

  assert_int_equal(stored().size(), 1);
  assert_true(kernel_of(*backend, ragged()) == quickest);
  assert_true(explain(*open_gpu(), ragged()) == explain(*backend, ragged()));
  assert_contains(explain(*backend, ragged()), "(tuned)");
  assert_contains(explain(*open_gpu({}, {.ignore_tuning = true}), ragged()), "(heuristic)");
}

void a_quick_kernel_that_is_wrong_or_does_not_run_is_rejected(void** /*state*/) {
  const std::vector<std::string> kernels = kernels_tried(ragged());
  const auto expect_rejection = [&](Backend& backend, const char* reason) {
    const Search search(backend, {ragged()});
    assert_true(search.status == FP8RT_OK && search.result.rejected > 0);
    assert_int_equal(search.result.timed + search.result.rejected, search.tried);
    assert_contains(search.failures, reason);
    assert_true(kernel_of(backend, ragged()) == kernels.front());
  };
  PlayedGpu::Role& quick = played->roles[kernels.back()];
  quick.seconds = 1e-6;
  expect_rejection(*open_gpu({kernels.back()}), "it does not compile or load: the stub refuses");
  quick.flaw = [](MatmulParams& params) { --params.out.cols; };
  expect_rejection(*open_gpu(), ", 36] is nan");
  quick.launch = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  expect_rejection(*open_gpu(), "it does not launch");
}

void a_cancelled_search_never_stores_a_worse_winner(void** /*state*/) {
  const std::vector<std::string> kernels = kernels_tried(ragged());
  played->roles[kernels.back()].seconds = 15e-6;
  const auto after = [](int tried) {
    return [=](const Search& search) { return search.tried == tried; };
  };

  const Search compiling(*open_gpu(), {ragged()}, after(0));
  assert_true(compiling.status == FP8RT_CANCELLED && compiling.done == 1 && stored().empty());

  const auto earlier = open_gpu();
  assert_int_equal(Search(*earlier, {ragged()}, after(1)).status, FP8RT_CANCELLED);
  assert_true(stored().size() == 1 && kernel_of(*earlier, ragged()) == kernels.front());

  // `earlier` has read the folder already, but must still beat what another context stores now.
  assert_int_equal(Search(*open_gpu(), {ragged()}).status, FP8RT_OK);
  for (const int tried : {1, 2, 3}) {
    assert_int_equal(Search(*earlier, {ragged()}, after(tried)).result.timed, tried);
    assert_true(kernel_of(*open_gpu(), ragged()) == kernels.back());
  }
}

void each_key_of_a_plan_is_searched_once(void** /*state*/) {
  const auto backend = open_gpu();
  const Matmul fused = with_fused_output(ragged());
  const Search search(*backend, {fused, Fill{}, ragged(), ragged(DType::float32),
                                 matmul_of(4, 37, 150), matmul_of(3, 37, 0)});
  assert_true(search.status == FP8RT_OK && search.done == search.total && stored().size() == 2);
  assert_true(is_near(search.result.best_seconds, 2 * PlayedGpu::kUsualSeconds));
  assert_contains(explain(*backend, fused), "(tuned)");

  const std::string kernel = kernel_of(*backend, fused);
  assert_int_equal(std::ranges::count(cache_entries(), kernel, &Entry::contents), 1);
}

void what_cannot_work_is_counted_and_not_compiled(void** /*state*/) {
  const auto backend = open_gpu();
  const std::array<Step, 1> steps{matmul_of(4096, 4096, 4096)};
  i64 total = 0;
  Tuning tuning{Space::exhaustive, [&](const fp8rt_tune_progress& step) {
                  total = step.total;
                  return true;
                }};
  assert_int_equal(failure_of([&] { backend->tune(steps, tuning); }).status(), FP8RT_CANCELLED);

  const gpu::Traits traits = gpu::cuda::open_driver(0, Log())->device().traits;
  const auto problem = gpu::matmul::Problem::of(std::get<Matmul>(steps[0]));
  const auto found = gpu::matmul::HopperConfig::candidates(problem, traits, Space::exhaustive);
  using Kind = gpu::matmul::Obstacle::Kind;
  const auto dropped = [&](Kind kind) {
    return std::ranges::count(found.dropped, kind, &gpu::matmul::Obstacle::kind);
  };
  const fp8rt_tune_result& result = tuning.result;
  assert_true(result.dropped_k_block > 0 && result.dropped_k_block == dropped(Kind::k_block));
  assert_int_equal(result.dropped_transfer, dropped(Kind::transfer));
  assert_int_equal(result.dropped_shared_memory, dropped(Kind::shared_memory));
  assert_int_equal(result.dropped_registers, dropped(Kind::registers));
  assert_int_equal(result.dropped_unsuited, dropped(Kind::unsuited));
  assert_in_range(total, found.valid.size() + 1, 2 * found.valid.size());
}

void a_search_that_cannot_go_on_says_why_and_stores_nothing(void** /*state*/) {
  const Search unchecked(*open_gpu({"compare"}), {ragged()});
  assert_int_equal(unchecked.status, FP8RT_COMPILE_FAILED);

  const Search huge(*open_gpu(), {matmul_of(1 << 20, 16, 4096)});
  assert_int_equal(huge.status, FP8RT_OUT_OF_MEMORY);
  assert_contains(huge.message, "the tuner's own operands");

  const auto backend = open_gpu();
  played->roles[kernels_tried(ragged()).back()].flaw = [](MatmulParams& /*params*/) {
    cuda->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
  };
  const Search crashed(*backend, {ragged()});
  assert_int_equal(crashed.status, FP8RT_DEVICE_FAILED);
  assert_contains(crashed.message, "(checking \"");
  assert_true(stored().empty());
  cuda->sticky_error = CUDA_SUCCESS;
  cuda->live_objects = 1;  // A lost device frees nothing. This is the pool of `backend`.
}

/// A problem's trials, without a search.
struct Bench {
  Bench(Backend& backend, gpu::matmul::AnyMatmul step)
      : trials(gpu::tuning::make_trials({backend, driver->device().traits, library},
                                        gpu::tuning::make_matmul_workload(backend, step))) {}

  std::shared_ptr<gpu::Driver> driver = gpu::cuda::open_driver(0, Log());
  jit::Builder builder{std::make_unique<StubCompiler>(), "sm_90", {}};
  gpu::KernelLibrary library{builder, driver.get()};
  std::unique_ptr<gpu::tuning::Trials> trials;
};

/// The first configuration's check, as a right kernel and as one with each of `flaws`.
template <class MatmulStep>
void expect_check_to_notice(const MatmulStep& step,
                            const std::vector<void (*)(MatmulParams&)>& flaws) {
  const auto backend = open_gpu();
  const Bench bench(*backend, step);
  const std::string line = backend->configs(std::array<Step, 1>{step}, Space::standard).at(0);
  assert_true(played->typical_answer > 0.5 && played->typical_answer < 2);

  PlayedGpu::Role& role = played->roles[kernel_of(*backend, step)];
  for (const auto flaw : flaws) {
    role.flaw = flaw;
    assert_contains(bench.trials->check(line).failure, "its answer is wrong");
    role.flaw = nullptr;
    const gpu::tuning::Check check = bench.trials->check(line);
    assert_string_equal(check.failure.c_str(), "");
    assert_true(is_near(check.seconds, role.seconds));
  }
}

void skip_last_row(MatmulParams& params) { --params.out.rows; }
void skip_last_of_k(MatmulParams& params) { --params.a.codes.cols; }
void skip_bias(MatmulParams& params) { params.bias.rows = 0; }
void overwrite(MatmulParams& params) { params.epilogue.residual = {}; }
void repeat_a_scale(MatmulParams& params) { params.a.scales.row_stride = 0; }
void repeat_b_scale_along_k(MatmulParams& params) { params.b.scales.col_stride = 0; }

void the_check_notices_small_mistakes_in_every_kind_of_problem(void** /*state*/) {
  for (const DType out : {DType::bfloat16, DType::float16, DType::float32}) {
    Matmul step = matmul_of(3, 270, 70, out, kRowScales, kRowScales);
    step.fast_accum = true;
    step.a.codes.dtype = DType::e5m2;
    expect_check_to_notice(step, {skip_last_row, skip_last_of_k, repeat_a_scale});
    step.accumulate = true;
    step.bias = step.out.row_range(0, 1);
    expect_check_to_notice(step, {skip_last_row, skip_bias, overwrite});
  }
  expect_check_to_notice(matmul_of(5, 20, 300, DType::bfloat16, kLineScales, kSquareScales),
                         {repeat_a_scale, repeat_b_scale_along_k});
  expect_check_to_notice(matmul_of(1, 1, 1), {skip_last_row, skip_last_of_k});
}

void the_check_follows_any_layout(void** /*state*/) {
  constexpr std::array<std::pair<i64, i64>, 4> kStrides{{{1, 7}, {41, 2}, {-23, 1}, {-1, -5}}};
  for (const auto& [row_stride, col_stride] : kStrides) {
    Matmul step = matmul_of(5, 20, 70, DType::bfloat16, kRowScales, kRowScales);
    step.accumulate = true;
    step.out = {step.out.address + 2, step.out.dtype, 5, 20, row_stride, col_stride};
    step.a.scales.row_stride = row_stride;
    step.b.codes = Matrix::dense(step.b.codes.address, DType::e4m3fn, 70, 20).transposed();
    expect_check_to_notice(step, {skip_last_row, overwrite, repeat_a_scale});
  }
}

void the_check_covers_every_group(void** /*state*/) {
  for (const Ragged ragged : {Ragged::rows, Ragged::k, Ragged::none}) {
    GroupedMatmul step =
        grouped_of(ragged, 3, ragged == Ragged::k ? 300 : 30, 9, 20, kLineScales, kLineScales);
    expect_check_to_notice(step, {skip_last_row, skip_last_of_k, repeat_a_scale});
    if (ragged == Ragged::rows) continue;
    Matrix& out = step.product.out;
    out = Matrix::dense(out.address, out.dtype, out.cols, out.rows)
              .stacked(out.matrices)
              .transposed();
    step.product.accumulate = true;
    expect_check_to_notice(step, {skip_last_row, overwrite});
  }
}

void timed_calls_take_turns_through_more_than_150_mb(void** /*state*/) {
  const auto backend = open_gpu();
  const gpu::tuning::MatmulData data(*backend, matmul_of(16, 4096, 4096));
  assert_true(data.copies() * (16 + 4096) * 4096 > 150'000'000);
  for (i64 copy = 1; copy < data.copies(); ++copy) {
    assert_true(data.product(copy - 1).a.codes.extent().end <= data.product(copy).a.codes.address);
    assert_true(data.product(copy - 1).b.codes.extent().end <= data.product(copy).b.codes.address);
  }

  played->roles[kernel_of(*backend, ragged())].seconds = 5e-6;  // A whole turn is under 10 ms.
  const Search search(*backend, {ragged()}, [](const Search& so_far) { return so_far.tried == 1; });
  const auto operands =
      static_cast<size_t>(2 * gpu::tuning::MatmulData(*backend, ragged()).copies());
  assert_true(search.result.timed == 1 && cuda->tensor_map_addresses.size() >= operands);
}

void slow_calls_are_repeated_less_often_and_timed_as_well(void** /*state*/) {
  const std::vector<std::string> kernels = kernels_tried(ragged());
  const auto launches_at = [&](double seconds) {
    for (const std::string& kernel : kernels) played->roles[kernel].seconds = seconds;
    played->roles[kernels.back()].seconds = 0.9 * seconds;
    cuda->launches.clear();
    const Search search(*open_gpu(), {ragged()});
    assert_true(is_near(search.result.default_seconds, seconds));
    assert_true(is_near(search.result.best_seconds, 0.9 * seconds));
    return cuda->launches.size();
  };
  launches_at(5e-6);  // Every later search also times the winner that this one stores.
  const size_t usual = launches_at(5e-6);
  assert_true(launches_at(10e-6) == usual);
  assert_true(launches_at(1e-3) < usual / 10);
  assert_true(launches_at(1) < usual / 10);
}

void the_quickest_candidate_sets_the_length_of_a_replay(void** /*state*/) {
  const auto backend = open_gpu();
  const Matmul step = ragged();
  const std::string line = backend->configs(std::array<Step, 1>{step}, Space::standard).at(0);
  const auto launches_after = [&](const std::vector<double>& earlier_seconds) {
    const Bench bench(*backend, step);
    for (const double seconds : earlier_seconds) {
      played->roles[kernel_of(*backend, step)].seconds = seconds;
      bench.trials->time({&line, 1});
    }
    cuda->launches.clear();
    bench.trials->time({&line, 1});
    return cuda->launches.size();
  };
  assert_int_equal(launches_after({1}), 2);
  assert_int_equal(launches_after({1.1e-3}), 9);
  assert_true(launches_after({5e-6}) > 100);
  assert_int_equal(launches_after({5e-6, 1}), launches_after({5e-6}));
  assert_int_equal(launches_after({1, 5e-6}), launches_after({5e-6}));
}

void even_the_first_replay_of_a_slow_call_is_short(void** /*state*/) {
  const auto backend = open_gpu();
  const Matmul step = ragged();
  const std::string line = backend->configs(std::array<Step, 1>{step}, Space::standard).at(0);
  const Bench bench(*backend, step);
  played->roles[kernel_of(*backend, step)].seconds = 1;
  cuda->launches.clear();
  assert_true(is_near(bench.trials->time({&line, 1}).at(0), 1));
  assert_true(cuda->launches.size() < 20);
}

void short_replays_are_queued_at_once_and_long_ones_singly(void** /*state*/) {
  const auto backend = open_gpu();
  const Matmul step = ragged();
  const std::vector lines(10, backend->configs(std::array<Step, 1>{step}, Space::standard).at(0));
  const auto most_queued_at = [&](double pace) {
    played->roles[kernel_of(*backend, step)].seconds = pace;
    const Bench bench(*backend, step);
    cuda->most_queued_replays = 0;
    const std::vector<double> timed = bench.trials->time(lines);
    assert_int_equal(timed.size(), lines.size());
    for (const double seconds : timed) assert_true(is_near(seconds, pace));
    return cuda->most_queued_replays;
  };
  assert_int_equal(most_queued_at(5e-6), 11);
  assert_int_equal(most_queued_at(1e-3), 1);
}

void narrow_slices_are_copied_without_their_gaps(void** /*state*/) {
  Matmul step = matmul_of(16, 512, 512, DType::bfloat16, kLineScales, kSquareScales);
  step.a.codes.row_stride = step.a.scales.col_stride = 1 << 22;
  step.a.scales.row_stride = 1;
  const auto backend = open_gpu();
  const gpu::tuning::MatmulData data(*backend, step);
  const Quantized a = data.product(0).a;
  assert_true(a.codes.row_stride == 512 && a.scales.row_stride == 1 && a.scales.col_stride == 16);
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  void* library = dlopen(FAKE_CUDA_LIBRARY, RTLD_NOW);
  if (library == nullptr) return 1;
  cuda = reinterpret_cast<decltype(&fake_cuda)>(dlsym(library, "fake_cuda"))();
  const CMUnitTest tests[] = {
      TUNER_TEST(the_winner_is_used_at_once_and_by_later_contexts),
      TUNER_TEST(a_quick_kernel_that_is_wrong_or_does_not_run_is_rejected),
      TUNER_TEST(a_cancelled_search_never_stores_a_worse_winner),
      TUNER_TEST(each_key_of_a_plan_is_searched_once),
      TUNER_TEST(what_cannot_work_is_counted_and_not_compiled),
      TUNER_TEST(a_search_that_cannot_go_on_says_why_and_stores_nothing),
      TUNER_TEST(the_check_notices_small_mistakes_in_every_kind_of_problem),
      TUNER_TEST(the_check_follows_any_layout),
      TUNER_TEST(the_check_covers_every_group),
      TUNER_TEST(timed_calls_take_turns_through_more_than_150_mb),
      TUNER_TEST(slow_calls_are_repeated_less_often_and_timed_as_well),
      TUNER_TEST(the_quickest_candidate_sets_the_length_of_a_replay),
      TUNER_TEST(even_the_first_replay_of_a_slow_call_is_short),
      TUNER_TEST(short_replays_are_queued_at_once_and_long_ones_singly),
      TUNER_TEST(narrow_slices_are_copied_without_their_gaps),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
