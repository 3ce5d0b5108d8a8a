// Samples kernels, since compiling them all takes hours.
#pragma once

#include <string>
#include <vector>

namespace fp8rt::test {

/// Few of the lines, among which is every value of every option. FP8RT_TEST_KERNELS=pairs takes
/// every pair of values, which is as many as a flaw usually needs, and `all` every line.
std::vector<std::string> sample_of(const std::vector<std::string>& lines);

}  // namespace fp8rt::test
