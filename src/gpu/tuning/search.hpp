// Picks the quickest right answer among candidates. It knows nothing of devices or configurations.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/backend.hpp"

namespace fp8rt::gpu::tuning {

struct Check {
  std::string failure;  ///< Why the configuration does not run or its answer is wrong, or "".
  double seconds = 0;   ///< Of that one call, with the delay of launching it.
};

/// Runs one problem in the configurations that it is given, as lines.
class Trials : public Pinned {
 public:
  virtual Check check(const std::string& line) = 0;
  /// The seconds of one call for each of `lines`, which may repeat, measured in that order.
  virtual std::vector<double> time(std::span<const std::string> lines) = 0;
};

/// Counts steps for the caller's callback, which hears nothing more once it has cancelled.
class Progress {
 public:
  Progress(const Tuning& tuning, i64 total) : tuning_(tuning), total_(total) {}

  void step(const std::string& line = "", const std::string& failure = "", double seconds = 0);
  bool cancelled() const { return cancelled_; }

 private:
  const Tuning& tuning_;
  i64 total_;
  i64 done_ = 0;
  bool cancelled_ = false;
};

struct Candidate {
  std::string line;
  std::string failure;  ///< Why it did not compile, or "".
};

struct SearchSpace {
  /// Distinct. The heuristic's choice is first, and any stored winners follow it.
  std::vector<Candidate> candidates;
  /// How many those are. Another candidate wins only by beating them all by more than noise.
  size_t baselines = 1;
};

/// Takes a step of `progress` for each candidate, adds to `result`, and gives the winner's index.
/// There is none if it was cancelled before it had tried every baseline and timed something.
std::optional<size_t> search(const SearchSpace& space, Trials& trials, Progress& progress,
                             fp8rt_tune_result& result);

}  // namespace fp8rt::gpu::tuning
