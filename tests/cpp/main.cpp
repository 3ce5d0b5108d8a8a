#include "suites.hpp"

int main() {
  const int failures = test_coverage() + test_vectors() + test_owners() + test_calls() +
                       test_norms() + test_groups() + test_callbacks();
  return failures == 0 ? 0 : 1;
}
