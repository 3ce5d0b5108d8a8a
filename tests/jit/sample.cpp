#include "sample.hpp"

#include <algorithm>
#include <map>

#include "core/text.hpp"

namespace fp8rt::test {
namespace {

/// The family, each of its option values and, if asked, each pair of them.
std::vector<std::string> features_of(const std::string& line, bool pairs) {
  const std::vector<std::string_view> words = split(line, ' ');
  std::vector<std::string> features;
  for (size_t first = 0; first < words.size(); ++first) {
    for (size_t second = first; second < (pairs ? words.size() : first + 1); ++second) {
      features.push_back(concat(words[0], ' ', words[first], ' ', words[second]));
    }
  }
  return features;
}

}  // namespace

// Greedily takes the line with the most features that no line taken so far has.
std::vector<std::string> sample_of(const std::vector<std::string>& lines) {
  const std::string wanted = environment("FP8RT_TEST_KERNELS");
  if (wanted == "all") return lines;
  const bool pairs = wanted == "pairs";
  std::map<std::string, std::vector<size_t>> lines_with;
  std::vector<size_t> uncovered(lines.size());
  for (size_t index = 0; index < lines.size(); ++index) {
    for (const std::string& feature : features_of(lines[index], pairs)) {
      lines_with[feature].push_back(index);
      ++uncovered[index];
    }
  }
  std::vector<std::string> chosen;
  while (!lines_with.empty()) {
    const auto best = std::ranges::max_element(uncovered) - uncovered.begin();
    for (const std::string& feature : features_of(chosen.emplace_back(lines[best]), pairs)) {
      if (const auto covered = lines_with.extract(feature)) {
        for (const size_t index : covered.mapped()) --uncovered[index];
      }
    }
  }
  return chosen;
}

}  // namespace fp8rt::test
