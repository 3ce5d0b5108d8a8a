#include "core/text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

namespace fp8rt {

void append(std::string& text, double number) {
  std::array<char, 32> digits{};
  const auto written =
      std::to_chars(digits.begin(), digits.end(), number, std::chars_format::general, 6);
  text.append(digits.begin(), written.ptr);
}

void append(std::string& text, Hex number) {
  std::array<char, 16> digits{};
  text += "0x";
  text.append(digits.begin(), std::to_chars(digits.begin(), digits.end(), number.value, 16).ptr);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) pieces.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): fp8rt never sets one
  return value != nullptr ? value : "";
}

}  // namespace fp8rt
