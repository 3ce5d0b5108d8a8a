#include "core/error.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {

void lower(const NormForward& /*step*/, Sequence& /*sequence*/) {
  unsupported("norms and activations run only on the CPU");
}

void lower(const NormBackward& /*step*/, Sequence& /*sequence*/) {
  unsupported("norms and activations run only on the CPU");
}

void lower(const Activate& /*step*/, Sequence& /*sequence*/) {
  unsupported("norms and activations run only on the CPU");
}

}  // namespace fp8rt::gpu
