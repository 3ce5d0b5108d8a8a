#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "context.hpp"

namespace fp8rt::inline v1 {

/// The text lasts until the callback returns.
struct TuneProgress {
  std::int64_t done = 0;  ///< Of `total` steps: compiles, then timings.
  std::int64_t total = 0;
  std::string_view config;   ///< The candidate just timed or rejected; empty after a compile.
  std::string_view failure;  ///< Why it was rejected, or empty.
  double seconds = 0;
};

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

struct TuneOptions {
  Space space = Space::default_;
  /// Returns whether to go on. If it throws, the search stops likewise, and tune then rethrows.
  std::function<bool(const TuneProgress&)> progress = {};
};

// NOLINTEND(readability-redundant-member-init)

/// Sums over the plan's tunable calls. Dropped configurations are never compiled.
struct TuneResult {
  std::int32_t timed = 0;
  std::int32_t rejected = 0;
  std::int32_t dropped_k_block = 0;
  std::int32_t dropped_transfer = 0;
  std::int32_t dropped_shared_memory = 0;
  std::int32_t dropped_registers = 0;
  std::int32_t dropped_unsuited = 0;
  double default_seconds = 0;
  double best_seconds = 0;
  bool cancelled = false;  ///< `progress` stopped the search, which kept the best so far.
};

namespace detail {

inline TuneProgress from_c(const fp8rt_tune_progress& progress) noexcept {
  return {.done = progress.done,
          .total = progress.total,
          .config = progress.config,
          .failure = progress.failure,
          .seconds = progress.seconds};
}

inline TuneResult from_c(const fp8rt_tune_result& result, bool cancelled) noexcept {
  return {.timed = result.timed,
          .rejected = result.rejected,
          .dropped_k_block = result.dropped_k_block,
          .dropped_transfer = result.dropped_transfer,
          .dropped_shared_memory = result.dropped_shared_memory,
          .dropped_registers = result.dropped_registers,
          .dropped_unsuited = result.dropped_unsuited,
          .default_seconds = result.default_seconds,
          .best_seconds = result.best_seconds,
          .cancelled = cancelled};
}

/// Carries a progress callback into C, and its exception around C.
struct ProgressRelay {
  const TuneOptions* options;
  std::exception_ptr thrown;

  static std::int32_t cancels(void* user, const fp8rt_tune_progress* progress) noexcept {
    auto& self = *static_cast<ProgressRelay*>(user);
    try {
      return self.thrown || !self.options->progress(from_c(*progress));
    } catch (...) {
      self.thrown = std::current_exception();
      return 1;
    }
  }
};

inline fp8rt_tune_options to_c(const TuneOptions& options, ProgressRelay* progress_user) noexcept {
  return {.struct_size = sizeof(fp8rt_tune_options),
          .space = to_c(options.space),
          .progress = options.progress ? ProgressRelay::cancels : nullptr,
          .progress_user = progress_user};
}

}  // namespace detail

/// Answers questions about calls without running them. Make the calls with {.plan = plan} as their
/// Run; their tensors and scalers may be placeholders. One thread at a time may use a plan.
class Plan : public detail::Owner<fp8rt_plan> {
 public:
  Plan() = default;
  using Owner::Owner;

  explicit Plan(const Context& context) { create_from(context, fp8rt_plan_create); }

  /// A size that serves each of the calls, whatever is tuned or pinned later.
  [[nodiscard]] std::uint64_t workspace_bytes() const {
    std::uint64_t bytes = 0;
    detail::call(fp8rt_plan_workspace, checked(*this), &bytes);
    return bytes;
  }

  /// The kernels, configurations and copies that the calls would use, one to a line.
  [[nodiscard]] std::string explain() const {
    return detail::call_for_text(fp8rt_plan_explain, checked(*this));
  }

  /// Compiles and loads what the calls need, for their number of rows and every smaller one.
  void prepare() const { detail::call(fp8rt_plan_prepare, checked(*this)); }

  /// What the calls' `config` options may pin. The CPU has none.
  [[nodiscard]] std::vector<std::string> configs(Space space = Space::default_) const {
    return detail::split_lines(
        detail::call_for_text(fp8rt_plan_configs, checked(*this), detail::to_c(space)));
  }

  /// Times configurations, and stores each winner beside the kernel cache. Waits for the device.
  TuneResult tune(const TuneOptions& options = {}) const {
    detail::ProgressRelay relay{&options, nullptr};
    auto result = detail::blank<fp8rt_tune_result>();
    fp8rt_error error;
    const Status status{detail::try_call(error, fp8rt_plan_tune, checked(*this),
                                         detail::to_c(options, &relay), &result)};
    if (relay.thrown) std::rethrow_exception(relay.thrown);
    if (status != Status::ok && status != Status::cancelled) detail::throw_error(error);
    return detail::from_c(result, status == Status::cancelled);
  }
};

}  // namespace fp8rt::inline v1
