#include "cpu/streams.hpp"

#include <chrono>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.hpp"
#include "cpu/host.hpp"

namespace fp8rt::cpu {
namespace {

/// Unique in the process, so that one context never mistakes another's stream for its own. They
/// start above the small numbers that name CUDA's special streams.
constexpr u64 kFirstToken = 0x1000;
constinit std::atomic<u64> next_token = kFirstToken;

/// What a graph replays. Another graph that recorded a launch of it shares it.
struct Recording {
  std::vector<std::function<void()>> work;
  std::vector<std::shared_ptr<const void>> resources;
  std::mutex playing;  ///< Launches share their scratch, so they take turns, as on a GPU.

  void play() {
    const std::scoped_lock lock(playing);
    for (const auto& piece : work) piece();
  }
};

}  // namespace

class Streams::CpuGraph : public Graph {
 public:
  enum class State : u8 { recording, ended, abandoned };

  CpuGraph(Streams& streams, Stream stream) : origin(stream), streams_(streams) {}

  ~CpuGraph() override {
    const std::scoped_lock lock(fork_safe_mutex());
    streams_.stop_recording(*this);
  }

  void end() override {
    const std::scoped_lock lock(fork_safe_mutex());
    check_not_abandoned();
    if (state == State::ended) invalid("the graph has already ended its recording");
    streams_.stop_recording(*this);
    state = State::ended;
  }

  void launch(Stream stream) override {
    {
      const std::scoped_lock lock(fork_safe_mutex());
      check_not_abandoned();
      if (state == State::recording) {
        invalid("the graph is still recording; call fp8rt_graph_end before launching it");
      }
    }
    streams_.submit(stream, [played = recorded] { played->play(); });
  }

  void retain(std::shared_ptr<const void> resource) override {
    const std::scoped_lock lock(fork_safe_mutex());
    recorded->resources.push_back(std::move(resource));
  }

  const u64 token = next_token++;
  const Stream origin;
  const std::shared_ptr<Recording> recorded = std::make_shared<Recording>();
  State state = State::recording;

 private:
  void check_not_abandoned() const {
    if (state == State::abandoned) {
      invalid("the graph's recording was abandoned when its stream was destroyed");
    }
  }

  Streams& streams_;
};

class Streams::CpuEvent : public Event {
 public:
  explicit CpuEvent(Streams& streams) : streams_(streams) {}

  void record(Stream stream) override {
    const std::scoped_lock lock(fork_safe_mutex());
    const CpuGraph* graph = streams_.find(stream);
    recording_ = graph != nullptr ? graph->token : 0;
    time_ = graph != nullptr ? std::nullopt : std::optional(Clock::now());
  }

  void make_wait(Stream stream) const override {
    const std::scoped_lock lock(fork_safe_mutex());
    const auto graph = streams_.recordings_.find(recording_);
    if (graph == streams_.recordings_.end()) return;
    const auto waiter = streams_.streams_.find(stream);
    if (waiter == streams_.streams_.end()) {
      invalid("the event belongs to a graph's recording, which stream ", Hex{stream},
              " cannot join: it is not from this context's fp8rt_stream_create");
    }
    if (waiter->second != nullptr && waiter->second != graph->second) {
      invalid("the event belongs to one graph's recording, but stream ", Hex{stream},
              " is recording another");
    }
    waiter->second = graph->second;
  }

  void synchronize() const override {
    const std::scoped_lock lock(fork_safe_mutex());
    if (streams_.recordings_.contains(recording_)) {
      invalid("the event belongs to a graph that is recording, so it cannot be waited for");
    }
  }

  double seconds_since(const Event& start) const override {
    const std::scoped_lock lock(fork_safe_mutex());
    const auto& began = static_cast<const CpuEvent&>(start).time_;
    if (!began || !time_) {
      invalid(began ? "end" : "start", " has no time: it was never recorded, or only in a graph");
    }
    return std::chrono::duration<double>(*time_ - *began).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  Streams& streams_;
  std::optional<Clock::time_point> time_;
  u64 recording_ = 0;  ///< The token of the graph in which it was last recorded.
};

Stream Streams::create() {
  const std::scoped_lock lock(fork_safe_mutex());
  return streams_.emplace(next_token++, nullptr).first->first;
}

void Streams::destroy(Stream stream) noexcept {
  const std::scoped_lock lock(fork_safe_mutex());
  CpuGraph* graph = find(stream);
  if (graph != nullptr && graph->origin == stream) {
    stop_recording(*graph);
    graph->state = CpuGraph::State::abandoned;
  }
  streams_.erase(stream);
}

std::unique_ptr<Event> Streams::create_event() { return std::make_unique<CpuEvent>(*this); }

std::unique_ptr<Graph> Streams::begin_graph(Stream stream) {
  if (stream == 0) invalid("stream is 0, but a graph cannot record the default stream");
  auto graph = std::make_unique<CpuGraph>(*this, stream);
  const std::scoped_lock lock(fork_safe_mutex());
  const auto found = streams_.find(stream);
  if (found == streams_.end()) {
    invalid("stream ", Hex{stream}, " is not from this context's fp8rt_stream_create");
  }
  if (found->second != nullptr) invalid("stream ", Hex{stream}, " is already recording a graph");
  recordings_.emplace(graph->token, graph.get());
  found->second = graph.get();
  any_recording_ = true;
  return graph;
}

Graph* Streams::recording(Stream stream) const {
  if (!any_recording_) return nullptr;
  const std::scoped_lock lock(fork_safe_mutex());
  return find(stream);
}

void Streams::submit(Stream stream, std::function<void()> work) {
  {
    const std::scoped_lock lock(fork_safe_mutex());
    if (const CpuGraph* graph = find(stream)) {
      graph->recorded->work.push_back(std::move(work));
      return;
    }
  }
  work();
}

void Streams::check_not_foreign(Stream stream) const {
  if (stream < kFirstToken || stream >= next_token) return;
  const std::scoped_lock lock(fork_safe_mutex());
  if (!streams_.contains(stream)) {
    invalid("stream ", Hex{stream}, " was destroyed, or belongs to another context");
  }
}

void Streams::check_can_wait(Stream stream, const char* action) const {
  if (recording(stream) != nullptr) {
    invalid("stream ", Hex{stream}, " is recording a graph, which cannot capture ", action,
            " because that waits for the stream");
  }
}

Streams::CpuGraph* Streams::find(Stream stream) const {
  const auto found = streams_.find(stream);
  return found != streams_.end() ? found->second : nullptr;
}

void Streams::stop_recording(const CpuGraph& graph) {
  if (recordings_.erase(graph.token) == 0) return;
  for (auto& [stream, recorder] : streams_) {
    if (recorder == &graph) recorder = nullptr;
  }
  any_recording_ = !recordings_.empty();
}

}  // namespace fp8rt::cpu
