// How the tuner picks a winner from times, and judges an answer from error_sums.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "gpu/tuning/matmul_data.hpp"
#include "gpu/tuning/search.hpp"
#include "tuning_support.hpp"

namespace fp8rt::test {
namespace {

using namespace gpu::tuning;

/// Candidate i is named "i" and takes `seconds[i]`, or is wrong if that is 0.
struct Race final : Trials {
  explicit Race(std::vector<double> times, size_t baselines = 1)
      : seconds(std::move(times)), space{.baselines = baselines} {
    for (size_t index = 0; index < seconds.size(); ++index) {
      space.candidates.push_back({concat(index)});
    }
  }

  Check check(const std::string& line) override {
    checked.insert(line);
    const double took = seconds.at(std::stoul(line));
    return {took == 0 ? "wrong" : "", took + launch_delay};
  }

  std::vector<double> time(std::span<const std::string> lines) override {
    std::vector<double> measured;
    for (const std::string& line : lines) {
      assert_true(checked.contains(line));
      ++timings[line];
      slowdown *= drift;
      if (lines.size() > 2 && measured.size() == lines.size() / 2 + 1) slowdown *= jump;
      measured.push_back(seconds.at(std::stoul(line)) * slowdown);
    }
    return measured;
  }

  /// The winner's index, or -1.
  int run(i64 cancel_at = 0) {
    const Tuning tuning{.progress = [&](const fp8rt_tune_progress& step) {
      heard.push_back(
          concat(step.done, '/', step.total, ' ', step.config, ' ', step.failure, step.seconds));
      return step.done == cancel_at;
    }};
    Progress progress(tuning, std::ssize(seconds));
    const std::optional<size_t> winner = search(space, *this, progress, result);
    return winner ? static_cast<int>(*winner) : -1;
  }

  std::vector<double> seconds;
  SearchSpace space;
  double drift = 1;  ///< How much slower each timing is than the one before.
  double jump = 1;   ///< The same, once, just after the middle of a round.
  double slowdown = 1;
  double launch_delay = 0;
  std::set<std::string> checked;
  std::map<std::string, int> timings;
  std::vector<std::string> heard;
  fp8rt_tune_result result{};
};

void the_quickest_right_answer_wins(void** /*state*/) {
  Race race({10, 0, 8, 1, 9});
  race.space.candidates[3].failure = "broken";
  assert_int_equal(race.run(), 2);
  assert_true(race.result.timed == 3 && race.result.rejected == 2);
  assert_true(race.result.default_seconds == 10 && race.result.best_seconds == 8);
  assert_false(race.timings.contains("1") || race.checked.contains("3"));
  const std::vector<std::string> expected{"1/5 0 10", "2/5 1 wrong0", "3/5 2 8", "4/5 3 broken0",
                                          "5/5 4 9"};
  assert_true(race.heard == expected);
}

void a_baseline_stays_unless_it_is_beaten_by_one_percent(void** /*state*/) {
  assert_int_equal(Race({100, 99.1}).run(), 0);
  assert_int_equal(Race({100, 98.9}).run(), 1);
  assert_int_equal(Race({100, 90, 89.5}, 2).run(), 1);
  assert_int_equal(Race({100, 90, 88}, 2).run(), 2);
  assert_int_equal(Race({100, 105, 99.5}, 2).run(), 0);
}

/// In the first round the best one, which comes last, looks slower than the heuristic's choice.
void a_drifting_clock_does_not_choose_the_winner(void** /*state*/) {
  std::vector<double> seconds(12, 103);
  seconds.front() = 100;
  seconds.back() = 97;
  Race slowing(seconds);
  slowing.drift = 1.003;
  assert_int_equal(slowing.run(), 11);

  Race quickening(std::vector<double>(12, 100));
  quickening.drift = 0.997;
  assert_int_equal(quickening.run(), 0);

  Race throttled({100, 98});
  throttled.jump = 1.2;
  assert_int_equal(throttled.run(), 1);
  assert_true(std::abs(throttled.result.best_seconds / throttled.result.default_seconds - 0.98) <
              1e-9);
}

void only_a_few_candidates_are_timed_at_length(void** /*state*/) {
  std::vector<double> seconds{200};
  for (int index = 1; index < 100; ++index) seconds.push_back(110 - index * 0.1);
  Race race(seconds);
  assert_int_equal(race.run(), 99);
  const auto is_finalist = [](const auto& timing) { return timing.second > 4; };
  assert_int_equal(std::ranges::count_if(race.timings, is_finalist), 5);
  assert_int_equal(race.timings["0"], race.timings["99"]);
  assert_int_equal(race.timings["1"], 2);
}

void only_a_hopeless_check_spares_a_candidate_its_timing(void** /*state*/) {
  Race large({10e-3, 100e-3, 14e-3});
  assert_int_equal(large.run(), 0);
  assert_true(!large.timings.contains("1") && large.timings.contains("2"));
  assert_true(large.result.timed == 3 && large.heard[1] == "2/3 1 0.1");

  Race small({10e-6, 8e-6});
  small.launch_delay = 1e-3;
  assert_int_equal(small.run(), 1);
}

void a_cancelled_search_keeps_the_best_so_far(void** /*state*/) {
  Race race({10, 8, 9, 1});
  assert_int_equal(race.run(3), 1);
  assert_true(race.heard.size() == 3 && race.result.timed == 3 && race.result.best_seconds == 8);
}

void a_search_cancelled_before_the_stored_winner_has_none(void** /*state*/) {
  assert_int_equal(Race({10, 5, 9}, 2).run(1), -1);
  assert_int_equal(Race({10, 5, 9}, 2).run(2), 1);
  assert_int_equal(Race({0, 5}).run(1), -1);
}

void a_wrong_baseline_loses_and_a_wrong_space_is_an_error(void** /*state*/) {
  Race race({0, 0, 20}, 2);
  assert_int_equal(race.run(), 2);
  assert_true(race.result.default_seconds == 0);

  const Error failure = failure_of([] { Race({0, 0}).run(); });
  assert_int_equal(failure.status(), FP8RT_INTERNAL);
  assert_contains(failure.what(), "all 2 configurations were rejected");
}

constexpr gpu::matmul::Problem kLarge{.m = 4096, .n = 4096, .k = 4096};

/// Of an answer whose elements are about 1, and err by `typical` but for one.
std::string mismatch_of(const gpu::matmul::Problem& problem, float typical, float worst) {
  const i64 half = problem.m * problem.n / 2;
  const auto count = static_cast<float>(half);
  const std::array<portable::ErrorSum, 2> error_sums{
      {{half, count * typical * typical, count, {typical}},
       {half, count * typical * typical + worst * worst, count, {worst, 2, 1, 70, 9}}}};
  return describe_mismatch(error_sums, problem);
}

void an_answer_is_judged_as_a_whole_and_by_its_worst_element(void** /*state*/) {
  assert_string_equal(mismatch_of(kLarge, 5e-4F, 1e-2F).c_str(), "");
  assert_contains(mismatch_of(kLarge, 2e-3F, 1e-2F), "its answer is wrong");
  assert_contains(mismatch_of(kLarge, 0, 0.05F), "out[70, 9] is 2 in place of 1");
  assert_contains(mismatch_of(kLarge, 0, std::numeric_limits<float>::infinity()), "out[70, 9]");
}

void fast_accumulation_may_err_more_but_not_lose_a_step_of_k(void** /*state*/) {
  gpu::matmul::Problem fast = kLarge;
  fast.fast_accum = true;
  for (const float k : {4096.0F, 16384.0F}) {
    fast.k = static_cast<i64>(k);
    assert_string_equal(mismatch_of(fast, 2.6e-3F * k / 4096, 0.05F).c_str(), "");
    assert_contains(mismatch_of(fast, std::sqrt(32 / k), 0.05F), "its answer is wrong");
  }
}

void a_check_that_missed_elements_is_an_error(void** /*state*/) {
  const std::array<portable::ErrorSum, 1> error_sums{{{.compared = 5}}};
  assert_contains(failure_of([&] { describe_mismatch(error_sums, kLarge); }).what(),
                  "compared 5 of 16777216");
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      cmocka_unit_test(the_quickest_right_answer_wins),
      cmocka_unit_test(a_baseline_stays_unless_it_is_beaten_by_one_percent),
      cmocka_unit_test(a_drifting_clock_does_not_choose_the_winner),
      cmocka_unit_test(only_a_few_candidates_are_timed_at_length),
      cmocka_unit_test(only_a_hopeless_check_spares_a_candidate_its_timing),
      cmocka_unit_test(a_cancelled_search_keeps_the_best_so_far),
      cmocka_unit_test(a_search_cancelled_before_the_stored_winner_has_none),
      cmocka_unit_test(a_wrong_baseline_loses_and_a_wrong_space_is_an_error),
      cmocka_unit_test(an_answer_is_judged_as_a_whole_and_by_its_worst_element),
      cmocka_unit_test(fast_accumulation_may_err_more_but_not_lose_a_step_of_k),
      cmocka_unit_test(a_check_that_missed_elements_is_an_error),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
