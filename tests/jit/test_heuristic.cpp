// What the heuristic and the search spaces promise, whatever their constants. All of it is offline.
#include <algorithm>
#include <cmath>
#include <random>
#include <thread>

#include "gpu/matmul/choice.hpp"
#include "gpu/memo.hpp"
#include "tuning_support.hpp"

namespace fp8rt::test {
namespace {

using namespace gpu;
using Config = matmul::HopperConfig;
using matmul::Problem;

struct Scaling {
  Block a;
  Block b;
  bool fast_accum = false;
};
constexpr std::array<Scaling, 5> kScalings{{{{}, {}},
                                            {{}, {}, true},
                                            {kRowScales, kRowScales},
                                            {kLineScales, kSquareScales},
                                            {kLineScales, kLineScales}}};

Matmul scaled(const Scaling& scaling, i64 m, i64 n, i64 k, DType out = DType::bfloat16) {
  Matmul step = matmul_of(m, n, k, out, scaling.a, scaling.b);
  step.fast_accum = scaling.fast_accum;
  return step;
}

Matmul by_columns(Matmul step) {
  step.out = Matrix::dense(step.out.address, step.out.dtype, step.n(), step.m()).transposed();
  return step;
}

class Sizes {
 public:
  i64 up_to(double most) { return std::llround(std::pow(most, share_(generator_))); }

 private:
  std::mt19937 generator_{7};  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::uniform_real_distribution<> share_;
};

std::set<std::string> kernels_for_every_m(Backend& backend,
                                          const std::function<Matmul(i64)>& step_of) {
  std::set<std::string> kernels;
  for (i64 m = 1; m <= 16384; ++m) kernels.insert(kernel_of(backend, step_of(m)));
  return kernels;
}

void every_m_needs_at_most_two_dozen_kernels(void** /*state*/) {
  const auto backend = open_stubbed();
  for (const Scaling& scaling : kScalings) {
    for (const auto& [n, k] : {std::pair{4096, 4096}, {777, 15000}, {28672, 520}}) {
      const auto kernels =
          kernels_for_every_m(*backend, [&](i64 m) { return scaled(scaling, m, n, k); });
      assert_in_range(kernels.size(), 2, 24);
    }
  }
}

void prepare_covers_every_m_of_any_output(void** /*state*/) {
  const auto plain = [](i64 m) { return matmul_of(m, 1536, 4096); };
  const std::array<std::function<Matmul(i64)>, 4> layouts{
      plain, [&](i64 m) { return with_fused_output(plain(m)); },
      [&](i64 m) { return by_columns(plain(m)); },
      [&](i64 m) {
        Matmul step = plain(m);
        step.out.row_stride *= 2;
        step.out.col_stride = 2;
        return step;
      }};
  for (const auto& step_of : layouts) {
    fs::remove_all(cache_folder());
    const auto backend = open_stubbed();
    prepare(*backend, step_of(16384));
    assert_true(std::ranges::includes(cached_kernels(), kernels_for_every_m(*backend, step_of)));
  }
}

void prepare_covers_every_batch_of_a_weight_gradient(void** /*state*/) {
  const auto step_of = [](i64 batch) {
    Matmul step = matmul_of(1536, 4096, batch);
    step.batch_is_k = true;
    return step;
  };
  const auto backend = open_stubbed();
  prepare(*backend, step_of(5000));
  std::set<std::string> used;
  for (i64 batch = 0; batch <= 5000; ++batch) used.insert(kernel_of(*backend, step_of(batch)));
  assert_true(std::ranges::includes(cached_kernels(), used));
}

void any_problem_gets_a_choice_that_can_run_and_can_fuse(void** /*state*/) {
  Sizes sizes;
  for (int i = 0; i < 1000; ++i) {
    const Scaling& scaling = kScalings.at(static_cast<size_t>(i) % kScalings.size());
    Matmul step =
        scaled(scaling, sizes.up_to(1e6), sizes.up_to(1e6), sizes.up_to(1e6), DType::float32);
    if (i % 3 == 0) step = by_columns(step);
    if (i % 4 == 0) step.bias = Matrix::dense(step.out.address, DType::float32, 1, step.n());
    const Config choice = Config::choose(Problem::of(step), traits());
    const auto stopped = matmul::Choice(choice).obstacle_as_winner(step, traits());
    const std::string problem = concat(step.out, " by ", step.k(), ", ", choice, ": ");
    assert_contains(problem + (stopped ? stopped->reason : "runs"), ": runs");
  }
}

void a_limit_on_multiprocessors_bounds_the_grid(void** /*state*/) {
  Sizes sizes;
  for (const int limit : {1, 2, 7, 64, 131}) {
    const auto backend = open_stubbed({.max_multiprocessors = limit});
    for (int i = 0; i < 100; ++i) {
      const std::string text =
          explain(*backend, matmul_of(sizes.up_to(500), sizes.up_to(1e5), sizes.up_to(2e4)));
      assert_in_range(std::stoi(text.substr(text.find("grid ") + 5)), 1, limit);
    }
  }
}

void the_spaces_start_with_the_choice_and_name_listed_kernels(void** /*state*/) {
  const auto backend = open_stubbed();
  for (const Space space : {Space::standard, Space::exhaustive}) {
    const std::vector<std::string> lines = backend->list_kernels(space);
    const std::set<std::string> listed(lines.begin(), lines.end());
    for (const Scaling& scaling : kScalings) {
      for (const i64 m : {1, 203, 4099}) {
        const Problem problem = Problem::of(scaled(scaling, m, 4093, 4091));
        const std::vector<Config> valid = Config::candidates(problem, traits(), space).valid;
        assert_true(valid.front() == Config::choose(problem, traits()));
        assert_true(valid.size() >= (space == Space::exhaustive ? 100 : 10));
        for (const Config& config : valid) {
          assert_true(Config::parse(concat(config), traits()) == config);
          assert_true(listed.contains(concat(config.kernel(problem))));
        }
      }
    }
  }
}

void prepare_covers_any_rows_in_groups_with_five_kernels(void** /*state*/) {
  for (const Ragged ragged : {Ragged::rows, Ragged::k, Ragged::none}) {
    fs::remove_all(cache_folder());
    const auto backend = open_stubbed();
    const auto step_of = [&](i64 rows) {
      return grouped_of(ragged, 16, rows, 1536, 2048, kLineScales, kLineScales);
    };
    prepare(*backend, step_of(50000));
    const std::set<std::string> prepared = cached_kernels();
    assert_in_range(prepared.size(), 2, 5);
    for (i64 rows = 1; rows <= 50000; rows += 1 + rows / 8)
      assert_true(prepared.contains(kernel_of(*backend, step_of(rows))));
  }
}

void any_groups_get_a_listed_kernel_within_the_multiprocessors(void** /*state*/) {
  Sizes sizes;
  for (const int limit : {1, 7, 132}) {
    const auto backend = open_stubbed({.max_multiprocessors = limit});
    const std::vector<std::string> listed = backend->list_kernels(Space::standard);
    for (size_t i = 0; i < 150; ++i) {
      const Scaling& scaling = kScalings.at(i % kScalings.size());
      GroupedMatmul step =
          grouped_of(static_cast<Ragged>(i % 3), sizes.up_to(2e3), sizes.up_to(1e5),
                     sizes.up_to(3e4), sizes.up_to(3e4), scaling.a, scaling.b);
      step.product.accumulate = i % 4 == 0;
      step.product.fast_accum = scaling.fast_accum;
      const std::string text = explain(*backend, step);
      assert_in_range(std::stoi(text.substr(text.find("grid ") + 5)), 1, limit);
      assert_int_equal(std::ranges::count(listed, kernel_of(*backend, step)), 1);
    }
  }
}

void the_expected_rows_choose_the_tile(void** /*state*/) {
  const auto backend = open_stubbed();
  GroupedMatmul step = grouped_of(Ragged::rows, 64, 65536, 2048, 2048, kLineScales, kSquareScales);
  assert_true(explain(*backend, step).find("tile=64x") == std::string::npos);
  step.groups.expected_rows = 64;
  assert_contains(explain(*backend, step), "tile=64x");
}

void groups_refuse_what_their_kernel_lacks(void** /*state*/) {
  const auto backend = open_stubbed();
  GroupedMatmul step = grouped_of(Ragged::rows, 4, 100, 4096, 4096);
  for (const char* words : {"x128 split=2", "x128 swap=1", "x128 schedule=split", "x64"}) {
    step.product.config = concat("tile=128x128", words);
    assert_contains(failure_of([&] { explain(*backend, step); }).what(), "groups need");
  }
}

void a_tile_that_would_not_assemble_is_refused(void** /*state*/) {
  const auto backend = open_stubbed();
  Matmul step = scaled({{}, {}, true}, 4096, 4096, 4096);
  step.config = "tile=192x192x128";
  assert_contains(explain(*backend, step), "(pinned)");
  step.config = "tile=192x208x128";
  assert_contains(failure_of([&] { explain(*backend, step); }).what(), "registers");
  step.config = "tile=128x208x128";
  assert_contains(explain(*backend, step), "(pinned)");
  step.fast_accum = false;
  assert_contains(failure_of([&] { explain(*backend, step); }).what(), "halves");
}

void a_call_from_a_destructor_does_not_use_a_memo_that_is_gone(void** /*state*/) {
  static int computed = 0;
  static const auto kAsk = [] { gpu::remembered(1, 1, [] { return ++computed; }); };
  struct AsksLast {
    ~AsksLast() { kAsk(); }
  };
  std::thread([] {
    thread_local const AsksLast kOutlivesTheMemo;
    kAsk();
    kAsk();
  }).join();
  assert_int_equal(computed, 2);
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      JIT_TEST(every_m_needs_at_most_two_dozen_kernels),
      JIT_TEST(prepare_covers_every_m_of_any_output),
      JIT_TEST(prepare_covers_every_batch_of_a_weight_gradient),
      JIT_TEST(any_problem_gets_a_choice_that_can_run_and_can_fuse),
      JIT_TEST(a_limit_on_multiprocessors_bounds_the_grid),
      JIT_TEST(the_spaces_start_with_the_choice_and_name_listed_kernels),
      JIT_TEST(prepare_covers_any_rows_in_groups_with_five_kernels),
      JIT_TEST(any_groups_get_a_listed_kernel_within_the_multiprocessors),
      JIT_TEST(the_expected_rows_choose_the_tile),
      JIT_TEST(groups_refuse_what_their_kernel_lacks),
      JIT_TEST(a_tile_that_would_not_assemble_is_refused),
      JIT_TEST(a_call_from_a_destructor_does_not_use_a_memo_that_is_gone),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
