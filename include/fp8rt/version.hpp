#pragma once

#include <compare>

#include "../fp8rt.h"

namespace fp8rt::inline v1 {

struct Version {
  int major = 0;
  int minor = 0;
  int patch = 0;

  auto operator<=>(const Version&) const = default;
};

inline constexpr Version header_version{
    .major = FP8RT_VERSION_MAJOR,
    .minor = FP8RT_VERSION_MINOR,
    .patch = FP8RT_VERSION_PATCH,
};

/// Of the library that was loaded, which may be newer than the header.
[[nodiscard]] inline Version library_version() noexcept {
  const int number = fp8rt_version();
  return {number / 10000, number / 100 % 100, number % 100};
}

}  // namespace fp8rt::inline v1
