#include "gpu/tuning/search.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <span>

#include "core/error.hpp"

namespace fp8rt::gpu::tuning {
namespace {

constexpr double kNoise = 0.01;

/// The clock drifts under load, by more than good candidates differ. So the first round only
/// narrows the space, and these time what is left of it side by side.
struct Round {
  size_t finalists;
  int passes;  ///< Each is there and back: A B C C B A.
};
constexpr std::array kRounds{Round{16, 1}, Round{4, 12}};

/// A GPU that throttles loses up to a quarter of its clock, so a winner never looks this many times
/// slower than the leader.
constexpr double kHopeless = 1.5;
/// More than a first launch, or a host that is called away, adds to a single call.
constexpr double kDelaySeconds = 2e-3;

struct Timing {
  size_t index;
  double seconds;
};

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

/// On a large problem the worst candidates would take most of the search, so a check that was
/// hopelessly slow counts as the timing too.
double first_timing(const std::string& line, const Check& check, double leader, Trials& trials) {
  if (check.seconds > kHopeless * leader + kDelaySeconds) return check.seconds;
  // A disturbance only ever adds time.
  return std::ranges::min(trials.time(std::array{line, line}));
}

/// Keeps the baselines and the quickest of the others, in their order.
void narrow(std::vector<Timing>& timings, size_t baselines, size_t finalists) {
  std::ranges::stable_sort(timings, {}, &Timing::seconds);
  std::vector<Timing> kept;
  for (const Timing& timing : timings) {
    if (timing.index >= baselines) {
      if (finalists == 0 || timing.seconds > kHopeless * timings.front().seconds) continue;
      --finalists;
    }
    kept.push_back(timing);
  }
  std::ranges::sort(kept, {}, &Timing::index);
  timings = std::move(kept);
}

void time_side_by_side(std::vector<Timing>& timings, const SearchSpace& space, int passes,
                       Trials& trials) {
  const size_t count = timings.size();
  std::vector<size_t> places;
  for (int pass = 0; pass < passes; ++pass) {
    for (size_t turn = 0; turn < 2 * count; ++turn) {
      places.push_back(std::min(turn, 2 * count - 1 - turn));
    }
  }
  std::vector<std::string> lines;
  lines.reserve(places.size());
  for (const size_t place : places) lines.push_back(space.candidates[timings[place].index].line);

  const std::vector<double> seconds = trials.time(lines);
  // The clock moves in steps, and plain medians could fall on either side of one. So times are
  // taken as shares of their pass.
  std::vector<double> pass_seconds;
  std::vector<std::vector<double>> shares(count);
  for (size_t first = 0; first < seconds.size(); first += 2 * count) {
    const auto pass = std::span(seconds).subspan(first, 2 * count);
    pass_seconds.push_back(std::accumulate(pass.begin(), pass.end(), 0.0));
    for (size_t place = 0; place < count; ++place) {
      shares[place].push_back((pass[place] + pass[2 * count - 1 - place]) / 2 /
                              pass_seconds.back());
    }
  }
  for (size_t place = 0; place < count; ++place) {
    timings[place].seconds = median(shares[place]) * median(pass_seconds);
  }
}

Timing winner_of(const std::vector<Timing>& timings, size_t baselines) {
  return std::ranges::min(timings, {}, [&](const Timing& timing) {
    return timing.seconds * (timing.index < baselines ? 1 : 1 + kNoise);
  });
}

}  // namespace

void Progress::step(const std::string& line, const std::string& failure, double seconds) {
  ++done_;
  if (cancelled_ || !tuning_.progress) return;
  cancelled_ = tuning_.progress({.done = done_,
                                 .total = total_,
                                 .config = line.c_str(),
                                 .failure = failure.c_str(),
                                 .seconds = seconds});
}

std::optional<size_t> search(const SearchSpace& space, Trials& trials, Progress& progress,
                             fp8rt_tune_result& result) {
  std::vector<Timing> timings;
  std::string first_failure;
  double leader = std::numeric_limits<double>::infinity();
  size_t tried = 0;
  for (; tried < space.candidates.size() && !progress.cancelled(); ++tried) {
    const Candidate& candidate = space.candidates[tried];
    const Check check =
        candidate.failure.empty() ? trials.check(candidate.line) : Check{candidate.failure};
    if (tried == 0) first_failure = check.failure;
    double seconds = 0;
    if (check.failure.empty()) {
      seconds = first_timing(candidate.line, check, leader, trials);
      leader = std::min(leader, seconds);
      timings.push_back({tried, seconds});
    }
    ++(check.failure.empty() ? result.timed : result.rejected);
    progress.step(candidate.line, check.failure, seconds);
  }
  if (timings.empty()) {
    if (progress.cancelled()) return std::nullopt;
    fail(FP8RT_INTERNAL, "all ", tried, " configurations were rejected; the heuristic's, \"",
         space.candidates.front().line, "\", because ", first_failure);
  }

  // These are short, and a cancelled search needs them as much as a whole one.
  for (const Round& round : kRounds) {
    narrow(timings, space.baselines, round.finalists);
    time_side_by_side(timings, space, round.passes, trials);
  }
  const Timing winner = winner_of(timings, space.baselines);
  if (timings.front().index == 0) result.default_seconds += timings.front().seconds;
  result.best_seconds += winner.seconds;
  return tried >= space.baselines ? std::optional(winner.index) : std::nullopt;
}

}  // namespace fp8rt::gpu::tuning
