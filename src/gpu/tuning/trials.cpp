#include "gpu/tuning/trials.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>

#include "core/error.hpp"
#include "gpu/tuning/copies.hpp"
#include "gpu/tuning/kernels.hpp"

namespace fp8rt::gpu::tuning {
namespace {

/// Long enough to hide the few microseconds between two replays, and for the last round to load
/// the GPU as steadily as real work does.
constexpr double kReplaySeconds = 1e-3;

/// A turn through the copies takes longer than this only if something other than reading them
/// sets the pace: a large output, or a sanitizer. The replay then ends within the turn.
constexpr double kLongReplaySeconds = 10e-3;

/// With two, one call still follows another.
constexpr i64 kFewestCalls = 2;

struct ReplayPlan {
  i64 calls;
  /// Short replays are all queued at once, so that the device never waits for the host. Beside long
  /// ones that wait is small, and they must not pile up: compute-sanitizer's racecheck holds
  /// hundreds of megabytes for each replayed matmul until the stream, not just an event, is waited
  /// for.
  bool one_at_a_time = false;
};

/// Whole turns through the copies, unless the quickest call so far shows that to take too long.
ReplayPlan plan_replays(const Workload& workload, double quickest) {
  constexpr double kLaunchSeconds = 4e-6;
  const double guess = kReplaySeconds / (kLaunchSeconds + workload.rough_seconds());
  const i64 calls = round_up(static_cast<i64>(std::ceil(guess)), workload.copies());
  if (static_cast<double>(calls) * quickest <= kLongReplaySeconds) return {calls};
  return {.calls = std::max(static_cast<i64>(kLongReplaySeconds / quickest), kFewestCalls),
          .one_at_a_time = true};
}

u64 workspace_bytes(Backend& backend, const Step& step) {
  Scratch scratch;
  backend.explain({&step, 1}, scratch);
  return scratch.needed_bytes();
}

/// Launches the tuner's own kernels, which take no scratch.
template <class Lower>
void launch(const Gpu& gpu, Stream stream, Lower lower) {
  Scratch none;
  Sequence sequence(Purpose::run, gpu.traits, none, nullptr, nullptr);
  lower(sequence);
  gpu.kernels.launch(sequence, stream);
}

class DeviceComparer final : public Comparer {
 public:
  DeviceComparer(const Gpu& gpu, Stream stream)
      : gpu_(gpu),
        stream_(stream),
        error_sums_(gpu.backend, kMostErrorSums * sizeof(portable::ErrorSum)) {}

  void run(const Step& step) override {
    Scratch none;
    gpu_.backend.run({&step, 1}, stream_, none);
  }

  std::vector<portable::ErrorSum> compare(const Matrix& got, const Matrix& exact) override {
    std::vector<portable::ErrorSum> error_sums;
    launch(gpu_, stream_, [&](Sequence& sequence) {
      error_sums.resize(
          static_cast<size_t>(tuning::compare(got, exact, error_sums_.address(), sequence)));
    });
    gpu_.backend.download(error_sums.data(), error_sums_.address(),
                          std::span(error_sums).size_bytes(), stream_);
    return error_sums;
  }

 private:
  Gpu gpu_;
  Stream stream_;
  Buffer error_sums_;
};

class DeviceTrials final : public Trials {
 public:
  DeviceTrials(const Gpu& gpu, std::unique_ptr<Workload> workload)
      : gpu_(gpu),
        workload_(std::move(workload)),
        stream_(gpu.backend),
        comparer_(gpu, stream_.value()) {
    make_room_for("");
    launch(gpu_, stream_.value(), [&](Sequence& sequence) { workload_->generate(sequence); });
    gpu_.backend.synchronize(stream_.value());
  }

  Check check(const std::string& line) override {
    try {
      launch(gpu_, stream_.value(), [&](Sequence& sequence) { workload_->reset_output(sequence); });
      event(0).record(stream_.value());
      if (std::string failure = try_to_run(line); !failure.empty()) return {std::move(failure)};
      event(1).record(stream_.value());
      return {workload_->judge(comparer_), event(1).seconds_since(event(0))};
    } catch (const Error& error) {
      fail(error.status(), error.what(), " (checking \"", line, "\")");
    }
  }

  std::vector<double> time(std::span<const std::string> lines) override {
    try {
      if (!quickest_) quickest_ = rough_call_seconds(lines.front());
      std::vector<double> seconds = replay(lines, plan_replays(*workload_, *quickest_));
      quickest_ = std::min(*quickest_, std::ranges::min(seconds));
      return seconds;
    } catch (const Error& error) {
      const bool alone = std::ranges::count(lines, lines.front()) == std::ssize(lines);
      fail(error.status(), error.what(), " (timing \"", lines.front(),
           alone ? "\")" : "\" and others)");
    }
  }

 private:
  Event& event(size_t index) {
    while (events_.size() <= index) events_.push_back(gpu_.backend.create_event());
    return *events_[index];
  }

  /// cuBLASLt's configurations differ in their scratch, and taking that must not be timed.
  void make_room_for(const std::string& line) {
    const u64 bytes = workspace_bytes(gpu_.backend, workload_->step(line, 0));
    if (!workspace_ || bytes > workspace_->bytes()) {
      workspace_ = std::make_unique<Buffer>(gpu_.backend, bytes);
    }
  }

  /// Goes the way of a caller's pinned call, so what is timed is what will run.
  void run(const std::string& line, i64 copy) {
    const Step step = workload_->step(line, copy);
    Scratch scratch(gpu_.backend, stream_.value(), workspace_->address(), workspace_->bytes());
    gpu_.backend.run({&step, 1}, stream_.value(), scratch);
  }

  std::string try_to_run(const std::string& line) {
    try {
      make_room_for(line);
      run(line, 0);
      return "";
    } catch (const Error& error) {
      if (error.status() == FP8RT_OUT_OF_MEMORY) throw;
      // This fails too if the device is lost, and not just this launch.
      gpu_.backend.synchronize(stream_.value());
      return concat("it does not launch: ", error.what());
    }
  }

  std::unique_ptr<Graph> record(const std::string& line, i64 calls) {
    std::unique_ptr<Graph> graph = gpu_.backend.begin_graph(stream_.value());
    for (i64 call = 0; call < calls; ++call) run(line, call % workload_->copies());
    graph->end();
    return graph;
  }

  /// Not the candidate's time, because the operands of so few calls stay in the cache. It is the
  /// least of several, since a disturbance would cut the next replay short.
  double rough_call_seconds(const std::string& line) {
    return std::ranges::min(
        replay(std::array{line, line, line}, {.calls = kFewestCalls, .one_at_a_time = true}));
  }

  std::vector<double> replay(std::span<const std::string> lines, ReplayPlan plan) {
    std::map<std::string_view, std::unique_ptr<Graph>> graphs;
    std::vector<Graph*> turns;
    // A graph's first replay also uploads it, so it does not count. In a batch, these let the host
    // get ahead of the device too.
    for (const std::string& line : lines) {
      std::unique_ptr<Graph>& graph = graphs[line];
      if (graph) continue;
      graph = record(line, plan.calls);
      turns.push_back(graph.get());
    }
    for (const std::string& line : lines) turns.push_back(graphs.at(line).get());

    std::vector<double> seconds;
    const size_t batch = plan.one_at_a_time ? 1 : turns.size();
    for (size_t first = 0; first < turns.size(); first += batch) {
      queue_and_wait(std::span(turns).subspan(first, batch));
      for (size_t turn = 0; turn < batch; ++turn) {
        if (first + turn < graphs.size()) continue;
        seconds.push_back(event(turn + 1).seconds_since(event(turn)) /
                          static_cast<double>(plan.calls));
      }
    }
    return seconds;
  }

  /// Leaves each graph between the event of its index and the next.
  void queue_and_wait(std::span<Graph* const> graphs) {
    event(0).record(stream_.value());
    for (size_t index = 0; index < graphs.size(); ++index) {
      graphs[index]->launch(stream_.value());
      event(index + 1).record(stream_.value());
    }
    gpu_.backend.synchronize(stream_.value());
  }

  Gpu gpu_;
  std::unique_ptr<Workload> workload_;
  std::unique_ptr<Buffer> workspace_;
  OwnedStream stream_;
  DeviceComparer comparer_;
  std::optional<double> quickest_;
  std::vector<std::unique_ptr<Event>> events_;
};

}  // namespace

std::unique_ptr<Trials> make_trials(const Gpu& gpu, std::unique_ptr<Workload> workload) {
  return std::make_unique<DeviceTrials>(gpu, std::move(workload));
}

}  // namespace fp8rt::gpu::tuning
