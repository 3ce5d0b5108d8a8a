#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "dtype.hpp"
#include "log.hpp"
#include "run.hpp"

namespace fp8rt::inline v1 {

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// Zero or empty means the default.
struct ContextOptions {
  /// "cpu", "cuda", "cuda:N", "hip" or "hip:N". Default: $FP8RT_DEVICE, else the first GPU, else
  /// the CPU.
  std::string device = {};
  /// Such as "sm_90", in place of a device: the context can only plan and compile.
  std::string offline_architecture = {};
  std::string cache_dir = {};
  std::string compiler_path = {};
  std::uint64_t cache_limit_bytes = 0;
  bool bake_cache = false;
  std::int32_t cpu_threads = 0;
  std::int32_t max_multiprocessors = 0;
  bool ignore_tuning = false;
  bool check_addresses = false;
  LogLevel log_level = LogLevel::warning;
  /// Copied, and kept until the context and all that was made from it are destroyed.
  LogFunction log = {};
  /// With row or 1x128 scales, a row's result has the same bits in any batch.
  bool batch_invariant = false;
  /// Nothing else runs on the GPU, so a cooperative launch may take all of it.
  bool exclusive_device = false;
};

// NOLINTEND(readability-redundant-member-init)

struct ContextInfo {
  std::string device;
  std::string architecture;
  std::string name;
  std::int32_t processors = 0;
  std::uint64_t memory_bytes = 0;
  std::uint64_t kernels_compiled = 0;
  std::uint64_t kernels_from_cache = 0;
};

/// The two formats that a device multiplies best.
struct Formats {
  DType e4m3 = DType::e4m3fn;
  DType e5m2 = DType::e5m2;
  bool in_hardware = false;
};

/// The configurations that the heuristics can choose, or all that the tuner can.
enum class Space : fp8rt_space {
  default_ = FP8RT_SPACE_DEFAULT,
  exhaustive = FP8RT_SPACE_EXHAUSTIVE,
};

namespace detail {

inline fp8rt_context_options to_c(const ContextOptions& options, LogFunction* log_user) {
  return {
      .struct_size = sizeof(fp8rt_context_options),
      .log_level = to_c(options.log_level),
      .log = options.log ? forward_log : nullptr,
      .log_user = log_user,
      .log_release = log_release,
      .device = null_if_empty("device", options.device),
      .offline_architecture = null_if_empty("offline_architecture", options.offline_architecture),
      .cache_dir = null_if_empty("cache_dir", options.cache_dir),
      .compiler_path = null_if_empty("compiler_path", options.compiler_path),
      .cache_limit_bytes = options.cache_limit_bytes,
      .bake_cache = options.bake_cache,
      .cpu_threads = options.cpu_threads,
      .max_multiprocessors = options.max_multiprocessors,
      .ignore_tuning = options.ignore_tuning,
      .check_addresses = options.check_addresses,
      .reserved = 0,
      .batch_invariant = options.batch_invariant,
      .exclusive_device = options.exclusive_device};
}

inline ContextInfo from_c(const fp8rt_context_info& info) {
  return {.device = info.device,
          .architecture = info.architecture,
          .name = info.name,
          .processors = info.processors,
          .memory_bytes = info.memory_bytes,
          .kernels_compiled = info.kernels_compiled,
          .kernels_from_cache = info.kernels_from_cache};
}

inline Formats from_c(const fp8rt_formats& formats) noexcept {
  return {.e4m3 = DType{formats.e4m3},
          .e5m2 = DType{formats.e5m2},
          .in_hardware = formats.in_hardware != 0};
}

}  // namespace detail

/// One device with its kernels. What is made from it may outlive it.
class Context : public detail::Owner<fp8rt_context> {
 public:
  using Owner::Owner;

  /// Opens the best device.
  Context() : Context(ContextOptions{}) {}

  explicit Context(const ContextOptions& options) {
    auto log = std::make_unique<LogFunction>(options.log);
    create(fp8rt_context_create, detail::to_c(options, log.get()));
    std::ignore = log.release();  // The library hands it to log_release.
  }

  [[nodiscard]] ContextInfo info() const {
    auto result = detail::blank<fp8rt_context_info>();
    detail::call(fp8rt_context_describe, checked(*this), &result);
    return detail::from_c(result);
  }

  [[nodiscard]] Formats native_formats() const {
    auto result = detail::blank<fp8rt_formats>();
    detail::call(fp8rt_context_native_formats, checked(*this), &result);
    return detail::from_c(result);
  }

  /// Waits for all that is queued on the stream.
  void synchronize(StreamRef stream = {}) const {
    detail::call(fp8rt_synchronize, checked(*this), stream.value());
  }

  /// Each is "family option=value ...". The CPU has none.
  [[nodiscard]] std::vector<std::string> kernels(Space space = Space::default_) const {
    return detail::split_lines(
        detail::call_for_text(fp8rt_kernels_list, checked(*this), detail::to_c(space)));
  }

  /// Compiles some of kernels() into the cache, in parallel.
  void compile(std::span<const std::string> lines) const {
    std::string text;
    for (const std::string& line : lines) text.append(line).push_back('\n');
    detail::call(fp8rt_kernels_compile, checked(*this), detail::c_string("lines", text));
  }
};

/// Text for people: the devices, the libraries found or tried, and the cache.
[[nodiscard]] inline std::string describe_system(const ContextOptions& options = {}) {
  LogFunction log = options.log;
  return detail::call_for_text(fp8rt_system_describe, detail::to_c(options, &log));
}

}  // namespace fp8rt::inline v1
