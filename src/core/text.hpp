// Builds messages without iostreams, which depend on the locale and are slow to compile.
#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "common/types.h"

namespace fp8rt {

/// Prints as hexadecimal.
struct Hex {
  u64 value;
};

// Overload `append` beside a type to make it printable.
inline void append(std::string& text, std::string_view piece) { text += piece; }
inline void append(std::string& text, char piece) { text += piece; }
void append(std::string& text, double number);
void append(std::string& text, Hex number);
inline void append(std::string& text, DType dtype) { text += traits_of(dtype).name; }
template <std::integral T>
void append(std::string& text, T number) {
  text += std::to_string(number);
}

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::string text;
  (append(text, pieces), ...);
  return text;
}

/// The pieces between separators, without the empty ones.
std::vector<std::string_view> split(std::string_view text, char separator);

/// An environment variable's value, or "" if it is unset.
std::string environment(const char* name);

}  // namespace fp8rt
