// Grouped and batched matmuls.
#include "core/error.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {

void lower(const GroupedMatmul& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step GroupedMatmul");
}

}  // namespace fp8rt::gpu
