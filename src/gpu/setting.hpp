// Reads the words of a configuration's line.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace fp8rt::gpu {

/// As much of a caller's text as a message has room for.
std::string shown(std::string_view text);

/// One "name=value" of a line. Whatever is wrong with it is Invalid, naming the word.
class Setting {
 public:
  explicit Setting(std::string_view word);

  std::string_view name() const { return name_; }

  /// Reads numbers joined by 'x'.
  void read(std::initializer_list<int*> numbers, int least, int most) const;
  bool flag() const;
  size_t index_in(std::span<const std::string_view> values) const;
  int one_of(std::initializer_list<int> values) const;

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... rule) const {
    invalid("config has \"", shown(word_), "\", but ", rule...);
  }

 private:
  std::string_view word_;
  std::string_view name_;
  std::string_view value_;
};

std::vector<Setting> settings_in(std::string_view line);

[[noreturn]] void refuse_incomplete(std::string_view line, std::string_view required);

}  // namespace fp8rt::gpu
