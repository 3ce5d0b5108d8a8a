// The steps around a grouped matmul.
#include "core/error.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {

void lower(const QuantizeStack& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step QuantizeStack");
}

void lower(const QuantizeGroups& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step QuantizeGroups");
}

void lower(const SumGroups& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step SumGroups");
}

void lower(const ScaleGroups& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step ScaleGroups");
}

void lower(const Route& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step Route");
}

void lower(const ActivateGroups& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step ActivateGroups");
}

void lower(const Combine& /*step*/, Sequence& /*sequence*/) {
  unsupported("this GPU has no kernel for the step Combine");
}

}  // namespace fp8rt::gpu
