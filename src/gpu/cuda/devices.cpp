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

constexpr std::array<TypicalGpu, 10> kTypicalGpus{{
    {80, 108, 164, 40},    // A100
    {86, 72, 100, 6},      // A10
    {87, 16, 164, 4},      // Jetson AGX Orin
    {89, 142, 100, 96},    // L40S
    {90, 132, 228, 50},    // H100 SXM
    {100, 148, 228, 126},  // B200
    {103, 148, 228, 126},  // B300
    {110, 20, 228, 32},    // Jetson AGX Thor
    {120, 170, 100, 96},   // RTX 5090
    {121, 48, 100, 24},    // DGX Spark
}};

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
