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
/// narrows the field, and these time what is left of it side by side.
struct Round {
  size_t challengers;
  int passes;  ///< Each is there and back: A B C C B A.
};
constexpr std::array kRounds{Round{16, 1}, Round{4, 12}};

/// A GPU that throttles loses up to a quarter of its clock, so a winner never looks this many times
/// slower than the leader.
constexpr double kHopeless = 1.5;
/// More than a first launch, or a host that is called away, adds to a single call.
constexpr double kDelaySeconds = 2e-3;

struct Standing {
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

/// Keeps the incumbents and the quickest of the others, in their order.
void narrow(std::vector<Standing>& standings, size_t incumbents, size_t challengers) {
  std::ranges::stable_sort(standings, {}, &Standing::seconds);
  std::vector<Standing> kept;
  for (const Standing& standing : standings) {
    if (standing.index >= incumbents) {
      if (challengers == 0 || standing.seconds > kHopeless * standings.front().seconds) continue;
      --challengers;
    }
    kept.push_back(standing);
  }
  std::ranges::sort(kept, {}, &Standing::index);
  standings = std::move(kept);
}

void time_side_by_side(std::vector<Standing>& standings, const Field& field, int passes,
                       Trials& trials) {
  const size_t count = standings.size();
  std::vector<size_t> places;
  for (int pass = 0; pass < passes; ++pass) {
    for (size_t turn = 0; turn < 2 * count; ++turn) {
      places.push_back(std::min(turn, 2 * count - 1 - turn));
    }
  }
  std::vector<std::string> lines;
  lines.reserve(places.size());
  for (const size_t place : places) lines.push_back(field.candidates[standings[place].index].line);

  const std::vector<double> seconds = trials.time(lines);
  // The clock moves in steps, and plain medians could fall on either side of one. So times are
  // taken as shares of their pass.
  std::vector<double> paces;
  std::vector<std::vector<double>> shares(count);
  for (size_t first = 0; first < seconds.size(); first += 2 * count) {
    const auto pass = std::span(seconds).subspan(first, 2 * count);
    paces.push_back(std::accumulate(pass.begin(), pass.end(), 0.0));
    for (size_t place = 0; place < count; ++place) {
      shares[place].push_back((pass[place] + pass[2 * count - 1 - place]) / 2 / paces.back());
    }
  }
  for (size_t place = 0; place < count; ++place) {
    standings[place].seconds = median(shares[place]) * median(paces);
  }
}

Standing winner_of(const std::vector<Standing>& standings, size_t incumbents) {
  return std::ranges::min(standings, {}, [&](const Standing& standing) {
    return standing.seconds * (standing.index < incumbents ? 1 : 1 + kNoise);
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

std::optional<size_t> search(const Field& field, Trials& trials, Progress& progress,
                             fp8rt_tune_result& result) {
  std::vector<Standing> standings;
  std::string first_failure;
  double leader = std::numeric_limits<double>::infinity();
  size_t tried = 0;
  for (; tried < field.candidates.size() && !progress.cancelled(); ++tried) {
    const Candidate& candidate = field.candidates[tried];
    const Check check =
        candidate.failure.empty() ? trials.check(candidate.line) : Check{candidate.failure};
    if (tried == 0) first_failure = check.failure;
    double seconds = 0;
    if (check.failure.empty()) {
      seconds = first_timing(candidate.line, check, leader, trials);
      leader = std::min(leader, seconds);
      standings.push_back({tried, seconds});
    }
    ++(check.failure.empty() ? result.timed : result.rejected);
    progress.step(candidate.line, check.failure, seconds);
  }
  if (standings.empty()) {
    if (progress.cancelled()) return std::nullopt;
    fail(FP8RT_INTERNAL, "all ", tried, " configurations were rejected; the heuristic's, \"",
         field.candidates.front().line, "\", because ", first_failure);
  }

  // These are short, and a cancelled search needs them as much as a whole one.
  for (const Round& round : kRounds) {
    narrow(standings, field.incumbents, round.challengers);
    time_side_by_side(standings, field, round.passes, trials);
  }
  const Standing winner = winner_of(standings, field.incumbents);
  if (standings.front().index == 0) result.default_seconds += standings.front().seconds;
  result.best_seconds += winner.seconds;
  return tried >= field.incumbents ? std::optional(winner.index) : std::nullopt;
}

}  // namespace fp8rt::gpu::tuning
