#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "../fp8rt.h"

namespace fp8rt::inline v1 {

enum class Status : fp8rt_status {
  ok = FP8RT_OK,
  invalid = FP8RT_INVALID,
  unsupported = FP8RT_UNSUPPORTED,
  out_of_memory = FP8RT_OUT_OF_MEMORY,
  unavailable = FP8RT_UNAVAILABLE,
  compile_failed = FP8RT_COMPILE_FAILED,
  device_failed = FP8RT_DEVICE_FAILED,
  file_failed = FP8RT_FILE_FAILED,
  cancelled = FP8RT_CANCELLED,
  internal = FP8RT_INTERNAL,
};

/// Such as "out of memory".
[[nodiscard]] inline std::string_view status_name(Status status) noexcept {
  return fp8rt_status_name(static_cast<fp8rt_status>(status));
}

/// What a failed call throws. what() names the argument, its value and the rule.
class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] Status status() const noexcept { return status_; }

 private:
  Status status_;
};

}  // namespace fp8rt::inline v1
