// Samples kernels: a flaw seldom needs more than two of a kernel's options to show.
#pragma once

#include <string>
#include <vector>

namespace fp8rt::test {

/// Few of the lines, among which is every pair of option values that any line of a family has. With
/// FP8RT_TEST_ALL_KERNELS=1, all of them.
std::vector<std::string> sample_by_pairs(const std::vector<std::string>& lines);

/// Fewer still: every value of every option.
std::vector<std::string> sample_by_values(const std::vector<std::string>& lines);

}  // namespace fp8rt::test
