#include "gpu/kernel_library.hpp"

#include <algorithm>
#include <system_error>
#include <thread>

#include "core/error.hpp"

namespace fp8rt::gpu {
namespace {

/// A compile takes a few hundred megabytes, and NVRTC gains little from more threads.
constexpr size_t kMaxCompileThreads = 16;

jit::Program program_of(const Kernel& kernel) {
  const KernelFamily& family = *kernel.family;
  jit::Program program{concat(kernel), jit::with_includes(family.source, jit::embedded_files())};
  for (size_t option = 0; option < family.options.size(); ++option) {
    std::string name(family.options[option].name);
    for (char& letter : name) {
      if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
    }
    program.macros.push_back(concat("FP8RT_", name, '=', kernel.values.at(option)));
  }
  return program;
}

/// Hands out numbered jobs to threads, and collects how each ended.
class Jobs {
 public:
  using Outcome = std::pair<size_t, std::exception_ptr>;

  Jobs(size_t count, std::function<void(size_t)> job) : count_(count), job_(std::move(job)) {
    outcomes_.reserve(count);
  }

  /// False when none is left.
  bool do_one() {
    const size_t index = next_++;
    if (index >= count_) return false;
    std::exception_ptr failure;
    try {
      job_(index);
    } catch (...) {
      failure = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    outcomes_.emplace_back(index, failure);
    return true;
  }

  std::optional<Outcome> take_outcome() {
    const std::scoped_lock lock(mutex_);
    if (taken_ == outcomes_.size()) return std::nullopt;
    return outcomes_[taken_++];
  }

 private:
  size_t count_;
  std::function<void(size_t)> job_;
  std::atomic<size_t> next_ = 0;
  std::mutex mutex_;
  std::vector<Outcome> outcomes_;
  size_t taken_ = 0;
};

/// Destroying the threads stops them after the job that they are on.
std::vector<std::jthread> start_helpers(Jobs& jobs, size_t job_count) {
  const size_t threads =
      std::min({job_count, size_t{std::thread::hardware_concurrency()}, kMaxCompileThreads});
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) {
      helpers.emplace_back([&jobs](const std::stop_token& stop) {
        while (!stop.stop_requested() && jobs.do_one()) {
        }
      });
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do
  }
  return helpers;
}

}  // namespace

void KernelLibrary::prepare(std::span<const Kernel> kernels, const Progress& progress) {
  Jobs jobs(kernels.size(), [&](size_t index) { get(kernels[index]); });
  std::vector<std::jthread> helpers = start_helpers(jobs, kernels.size());
  const auto report = [&] {
    while (const auto outcome = jobs.take_outcome()) {
      if (progress(outcome->first, outcome->second)) return false;
    }
    return true;
  };
  while (jobs.do_one()) {
    if (report()) continue;
    for (std::jthread& helper : helpers) helper.request_stop();
    return;
  }
  helpers.clear();
  report();
}

void KernelLibrary::prepare(std::span<const Kernel> kernels) {
  std::vector<Kernel> missing;
  for (const Kernel& kernel : kernels) {
    if (!slot_of(kernel).ready && std::ranges::find(missing, kernel) == missing.end()) {
      missing.push_back(kernel);
    }
  }
  std::exception_ptr first_failure;
  prepare(missing, [&](size_t /*index*/, const std::exception_ptr& failure) {
    first_failure = failure;
    return failure != nullptr;
  });
  if (first_failure) std::rethrow_exception(first_failure);
}

Function KernelLibrary::get(const Kernel& kernel) {
  Slot& slot = slot_of(kernel);
  if (slot.ready) return slot.function;
  const std::scoped_lock lock(slot.building);
  if (!slot.ready) {
    const std::string binary = builder_.build(program_of(kernel));
    if (driver_ != nullptr) {
      slot.function = driver_->load(binary, concat("fp8rt_", kernel.family->name));
    }
    slot.ready = true;
  }
  return slot.function;
}

bool KernelLibrary::can_get(const Kernel& kernel) {
  return slot_of(kernel).ready || builder_.can_build(program_of(kernel));
}

void KernelLibrary::launch(Sequence& sequence, Stream stream) {
  ShortList<const Slot*, 8> slots;
  std::vector<Kernel> missing;
  bool uses_counters = false;
  for (const Launch& launch : sequence.launches()) {
    if (!launch.is_kernel()) continue;
    uses_counters |= launch.geometry.uses_counters;
    slots.push_back(&slot_of(launch.kernel));
    if (!slots.back()->ready) missing.push_back(launch.kernel);
  }
  if (!missing.empty()) prepare(missing);

  Counters counters = uses_counters ? driver_->counters(stream) : Counters{};
  const auto release = [&](const Counters* used) {
    if (used->is_scratch) driver_->release_scratch(used->address, stream);
  };
  const std::unique_ptr<Counters, decltype(release)> lease(&counters, release);
  auto slot = slots.begin();
  for (Launch& launch : sequence.launches()) {
    try {
      if (!launch.is_kernel()) {
        launch.call->run(stream);
        continue;
      }
      if (launch.geometry.uses_counters) {
        std::memcpy(&launch.params.at(launch.counters_offset), &counters.address, sizeof(Address));
      }
      driver_->launch((*slot++)->function, launch.geometry, launch.params.data(), stream);
    } catch (const Error& error) {
      const std::string message = concat(error.what(), " (launching ", launch.name(), ")");
      if (launch.geometry.cooperative && error.status() == FP8RT_DEVICE_FAILED) {
        throw RefusedGrid(error.status(), message);
      }
      // A lack of memory would promise that nothing has changed.
      const bool is_first = &launch == &*sequence.launches().begin();
      throw Error(is_first ? error.status() : FP8RT_DEVICE_FAILED, message);
    }
  }
}

KernelLibrary::Slot& KernelLibrary::slot_of(const Kernel& kernel) {
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = slots_.find(kernel); found != slots_.end()) return found->second;
  }
  const std::scoped_lock lock(mutex_);
  return slots_[kernel];
}

}  // namespace fp8rt::gpu
