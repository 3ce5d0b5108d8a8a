// The C ABI's calling conventions, each written once. Nothing here is public.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "error.hpp"

namespace fp8rt::inline v1::detail {

template <class Enum>
  requires std::is_enum_v<Enum>
constexpr std::int32_t to_c(Enum value) noexcept {
  return static_cast<std::int32_t>(value);
}

/// C would stop at a NUL, and so open another device or clear another folder.
inline const char* c_string(const char* name, const std::string& text) {
  if (const std::size_t at = text.find('\0'); at != std::string::npos) {
    throw Error(Status::invalid, std::string(name) + " has a NUL at byte " + std::to_string(at));
  }
  return text.c_str();
}

inline const char* null_if_empty(const char* name, const std::string& text) {
  return text.empty() ? nullptr : c_string(name, text);
}

/// A C struct for the library to fill.
template <class Struct>
Struct blank() noexcept {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

inline Error from_c(const fp8rt_error& error) { return {Status{error.status}, error.message}; }

[[noreturn]] inline void throw_error(const fp8rt_error& error) { throw from_c(error); }

/// C takes its structs by address. A temporary one lasts until the call that it is passed to ends.
template <class T>
auto as_argument(const T& value) noexcept {
  if constexpr (std::is_class_v<T>) {
    return &value;
  } else {
    return value;
  }
}

/// Calls `function` with `error` last, which is valid afterwards only if the call failed.
template <class Function, class... Arguments>
fp8rt_status try_call(fp8rt_error& error, Function function, const Arguments&... arguments) {
  error.struct_size = sizeof error;
  return function(detail::as_argument(arguments)..., &error);
}

template <class Function, class... Arguments>
void call(Function function, const Arguments&... arguments) {
  fp8rt_error error;  // Not zeroed: it is 2 KB, and every call has one.
  if (detail::try_call(error, function, arguments...) != FP8RT_OK) throw_error(error);
}

/// Calls a function that ends in (buffer, capacity, size, error).
template <class Function, class... Arguments>
std::string call_for_text(Function function, const Arguments&... arguments) {
  std::uint64_t size = 0;
  detail::call(function, arguments..., nullptr, std::uint64_t{0}, &size);
  // The text can grow between two calls, as when another process stores a tuning result.
  for (std::string text;;) {
    text.resize(size);
    fp8rt_error error;
    if (detail::try_call(error, function, arguments..., text.data(), text.size(), &size) ==
        FP8RT_OK) {
      text.resize(size - 1);
      return text;
    }
    if (size <= text.size()) throw_error(error);
  }
}

inline std::vector<std::string> split_lines(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string& line = lines.emplace_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

}  // namespace fp8rt::inline v1::detail
