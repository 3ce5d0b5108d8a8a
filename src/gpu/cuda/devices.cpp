#include "gpu/cuda/devices.hpp"

#include "core/error.hpp"

namespace fp8rt::gpu::cuda {
namespace {

struct TypicalGpu {
  int capability;
  int multiprocessors;
  int shared_kib;  ///< Of a multiprocessor. A block may have all but 1 KiB.
  int l2_mib;
};

// An A100, an A10, an L40S, an H100 SXM, a B200 and an RTX 5090.
constexpr std::array<TypicalGpu, 6> kTypicalGpus{{{80, 108, 164, 40},
                                                  {86, 72, 100, 6},
                                                  {89, 142, 100, 96},
                                                  {90, 132, 228, 50},
                                                  {100, 148, 228, 126},
                                                  {120, 170, 100, 96}}};

}  // namespace

void estimate_cluster_reach(Traits& traits, bool has_clusters, int percent) {
  for (int size = 1; size <= (has_clusters ? Traits::kMaxCluster : 1); ++size) {
    const int usable = traits.multiprocessors * (size <= 2 ? 100 : percent) / 100;
    traits.cluster_reach.at(static_cast<size_t>(size)) = usable / size * size;
  }
}

Traits typical_traits(std::string_view architecture) {
  std::string known;
  for (const TypicalGpu& gpu : kTypicalGpus) {
    const std::string name = concat("sm_", gpu.capability);
    known += concat(known.empty() ? "" : ", ", name);
    if (name != (architecture == "sm_90a" ? "sm_90" : architecture)) continue;
    Traits traits{.architecture = name,
                  .name = concat("a typical ", name, " GPU"),
                  .capability = gpu.capability,
                  .multiprocessors = gpu.multiprocessors,
                  .shared_bytes_per_block = (gpu.shared_kib - 1) << 10,
                  .shared_bytes_per_multiprocessor = gpu.shared_kib << 10,
                  .l2_bytes = static_cast<u64>(gpu.l2_mib) << 20,
                  .cooperative = true,
                  .offline = true};
    constexpr int kTypicalPercent = 91;  // On an H100 SXM, clusters of 8 reach 120 of 132.
    estimate_cluster_reach(traits, gpu.capability >= 90, kTypicalPercent);
    return traits;
  }
  invalid("offline_architecture is \"", architecture, "\", but it must be one of ", known,
          ", or one of AMD's, such as gfx942");
}

}  // namespace fp8rt::gpu::cuda
