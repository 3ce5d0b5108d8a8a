// What NVIDIA's GPUs are like, where the driver cannot be asked.
#pragma once

#include <string_view>

#include "gpu/traits.hpp"

namespace fp8rt::gpu::cuda {

/// A cluster lies within one group of multiprocessors, and the groups differ in size from chip to
/// chip. Pairs always fit; larger clusters are taken to reach `percent` of the whole.
void estimate_cluster_reach(Traits& traits, bool has_clusters, int percent);

/// A common GPU of that architecture, for an offline context.
Traits typical_traits(std::string_view architecture);

}  // namespace fp8rt::gpu::cuda
