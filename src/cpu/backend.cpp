#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/scratch.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/host.hpp"
#include "cpu/open.hpp"
#include "cpu/steps/steps.hpp"
#include "cpu/streams.hpp"

namespace fp8rt::cpu {
namespace {

/// Invalid if a step asks for what only a GPU has.
void check_steps(Steps steps) {
  for (const Step& step : steps) {
    std::string_view config;
    if (const auto* matmul = std::get_if<Matmul>(&step)) config = matmul->config;
    if (const auto* grouped = std::get_if<GroupedMatmul>(&step)) config = grouped->product.config;
    if (const auto* quantize = std::get_if<Quantize>(&step)) config = quantize->config;
    if (!config.empty()) {
      invalid("config is \"", config, "\", but the CPU has no configurations to pin");
    }
  }
}

template <class Kind>
concept TakesScratch =
    requires(const Machine& machine, const Kind& step) { scratch_bytes(machine, step); };

/// Steps run one after another, so they share their scratch.
u64 shared_scratch_bytes(const Machine& machine, Steps steps) {
  const FloatMode mode;  // Planning estimates work in floating point.
  u64 bytes = 0;
  const auto measure = [&]<class Kind>(const Kind& step) {
    if constexpr (TakesScratch<Kind>) bytes = std::max(bytes, scratch_bytes(machine, step));
  };
  for (const Step& step : steps) std::visit(measure, step);
  return bytes;
}

void run_steps(const Machine& machine, Steps steps, Address scratch) {
  const FloatMode mode;
  const auto run_one = [&]<class Kind>(const Kind& step) {
    if constexpr (TakesScratch<Kind>) {
      run(machine, step, scratch);
    } else {
      run(machine, step);
    }
  };
  for (const Step& step : steps) std::visit(run_one, step);
}

std::string explain_steps(const Machine& machine, Steps steps) {
  const FloatMode mode;
  std::string text;
  const auto explain_one = [&](const auto& step) { return explain(machine, step); };
  for (const Step& step : steps) text += concat("cpu ", std::visit(explain_one, step), '\n');
  return text;
}

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const Settings& settings)
      : pool_(settings.cpu_threads > 0 ? settings.cpu_threads : usable_cores()),
        machine_{choose_kernels(), pool_, settings.batch_invariant} {}

  DeviceInfo info() const override {
    return {"cpu", machine_.kernels.name, processor_name(), pool_.threads(),
            physical_memory_bytes()};
  }

  Address allocate(u64 bytes) override { return allocate_memory(bytes); }
  void release(Address address) noexcept override { release_memory(address); }

  Address allocate_scratch(u64 bytes, Stream stream) override {
    const Address address = allocate_memory(bytes);
    try {
      if (Graph* graph = streams_.recording(stream)) graph->retain(share_memory(address));
    } catch (...) {
      release_memory(address);
      throw;
    }
    return address;
  }

  void release_scratch(Address address, Stream /*stream*/) noexcept override {
    release_memory(address);
  }

  Address allocate_replay_counter(Stream stream) override {
    Graph* graph = streams_.recording(stream);
    if (graph == nullptr) return 0;
    const auto counter = std::make_shared<ReplayCounter>();
    graph->retain(counter);
    return address_of(counter.get());
  }

  bool can_reach(Extent extent) const override { return is_mapped(extent); }

  void upload(Address to, const void* from, u64 bytes, Stream stream) override {
    streams_.check_can_wait(stream, "an upload");
    if (bytes != 0) std::memmove(pointer<void>(to), from, bytes);
  }

  void download(void* to, Address from, u64 bytes, Stream stream) override {
    streams_.check_can_wait(stream, "a download");
    if (bytes != 0) std::memmove(to, pointer<const void>(from), bytes);
  }

  void synchronize(Stream stream) override { streams_.check_can_wait(stream, "a synchronize"); }
  bool is_recording(Stream stream) const override { return streams_.recording(stream) != nullptr; }

  Stream create_stream() override { return streams_.create(); }
  void destroy_stream(Stream stream) noexcept override { streams_.destroy(stream); }
  std::unique_ptr<Event> create_event() override { return streams_.create_event(); }
  std::unique_ptr<Graph> begin_graph(Stream stream) override {
    return streams_.begin_graph(stream);
  }
  Graph* recording_graph(Stream stream) override { return streams_.recording(stream); }

  void run(Steps steps, Stream stream, Scratch& scratch) override {
    check_steps(steps);
    streams_.check_not_foreign(stream);
    const Address memory = scratch.take(shared_scratch_bytes(machine_, steps));
    scratch.check_fits();
    if (!is_recording(stream)) {
      run_steps(machine_, steps, memory);
      return;
    }
    streams_.submit(stream, [this, copies = std::vector(steps.begin(), steps.end()), memory] {
      run_steps(machine_, copies, memory);
    });
  }

  std::string explain(Steps steps, Scratch& scratch) override {
    check_steps(steps);
    scratch.take(shared_scratch_bytes(machine_, steps));
    return explain_steps(machine_, steps);
  }

  void compile_kernels(std::span<const std::string_view> lines) override {
    if (lines.empty()) return;
    invalid("lines names the kernel \"", lines.front(), "\", but the CPU compiles no kernels");
  }

 private:
  Pool pool_;
  Machine machine_;
  Streams streams_;
};

}  // namespace

std::unique_ptr<Backend> open(const Settings& settings) {
  return std::make_unique<CpuBackend>(settings);
}

}  // namespace fp8rt::cpu
