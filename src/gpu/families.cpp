#include "gpu/matmul/families.hpp"

#include <vector>

#include "gpu/elementwise/families.hpp"
#include "gpu/lower.hpp"
#include "gpu/tuning/kernels.hpp"

namespace fp8rt::gpu {

std::span<const KernelFamily* const> kernel_families() {
  // Never destroyed, since another thread may be in a call while the process exits.
  static const auto* const kFamilies = [] {
    std::vector<const KernelFamily*> all;
    for (const auto part : {elementwise_families(), matmul_families(), tuning_families()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return new std::vector(std::move(all));
  }();
  return *kFamilies;
}

}  // namespace fp8rt::gpu
