#include "gpu/setting.hpp"

#include <algorithm>
#include <charconv>

namespace fp8rt::gpu {
namespace {

/// "a, b or c".
template <class Values>
std::string alternatives(const Values& values) {
  std::string text;
  size_t left = values.size();
  for (const auto& value : values) {
    text += concat(value);
    if (--left > 0) text += left == 1 ? " or " : ", ";
  }
  return text;
}

}  // namespace

std::string shown(std::string_view text) {
  constexpr size_t kMostShown = 200;
  return concat(text.substr(0, kMostShown), text.size() > kMostShown ? "..." : "");
}

Setting::Setting(std::string_view word)
    : word_(word), name_(word.substr(0, word.find('='))), value_(word.substr(name_.size())) {
  if (value_.empty()) refuse("each word must be name=value");
  value_.remove_prefix(1);
}

void Setting::read(std::initializer_list<int*> numbers, int least, int most) const {
  const std::vector<std::string_view> parts = split(value_, 'x');
  if (parts.size() != numbers.size()) {
    refuse(name_, " takes ", numbers.size(), " whole number(s), joined by x");
  }
  auto part = parts.begin();
  for (int* number : numbers) {
    const auto parsed = std::from_chars(part->begin(), part->end(), *number);
    if (parsed.ec != std::errc() || parsed.ptr != part->end() || *number < least ||
        *number > most) {
      refuse(name_, " takes whole numbers from ", least, " to ", most);
    }
    ++part;
  }
}

bool Setting::flag() const {
  int value = 0;
  read({&value}, 0, 1);
  return value != 0;
}

size_t Setting::index_in(std::span<const std::string_view> values) const {
  const auto found = std::ranges::find(values, value_);
  if (found == values.end()) refuse(name_, " is ", alternatives(values));
  return static_cast<size_t>(found - values.begin());
}

int Setting::one_of(std::initializer_list<int> values) const {
  for (const int value : values) {
    if (concat(value) == value_) return value;
  }
  refuse(name_, " is ", alternatives(values));
}

std::vector<Setting> settings_in(std::string_view line) {
  const std::vector<std::string_view> words =
      split(line.substr(0, line.find_last_not_of("\r\n") + 1), ' ');
  return {words.begin(), words.end()};
}

void refuse_incomplete(std::string_view line, std::string_view required) {
  invalid("config is \"", shown(line), "\", but must at least name ", required,
          "; fp8rt_plan_configs lists the valid lines");
}

}  // namespace fp8rt::gpu
