#include <vector>

#include "gpu/elementwise/families.hpp"
#include "gpu/lower.hpp"
#include "gpu/matmul/choice.hpp"
#include "gpu/tuning/kernels.hpp"

namespace fp8rt::gpu {

std::span<const KernelFamily* const> kernel_families() {
  // Never destroyed, since another thread may be in a call while the process exits.
  static const auto* const kFamilies = [] {
    std::vector<const KernelFamily*> all = matmul::kernel_families();
    for (const auto part : {elementwise_families(), tuning_families()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return new std::vector(std::move(all));
  }();
  return *kFamilies;
}

}  // namespace fp8rt::gpu
