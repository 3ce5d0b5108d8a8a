#include "gpu/hip/targets.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"

namespace fp8rt::gpu::hip {
namespace {

struct TypicalAmdGpu {
  std::string_view architecture;
  int multiprocessors;  ///< As HIP counts them: on gfx12, a pair of compute units is one.
  int wave_size;
  int shared_kib;
  int l2_mib;  ///< Of one chiplet.
};

// An MI210, an MI300X, an MI355X, an RX 9060 XT and an RX 9070 XT.
constexpr std::array<TypicalAmdGpu, 5> kTypicalAmdGpus{{{"gfx90a", 104, 64, 64, 8},
                                                        {"gfx942", 304, 64, 64, 4},
                                                        {"gfx950", 256, 64, 160, 4},
                                                        {"gfx1200", 16, 32, 64, 4},
                                                        {"gfx1201", 32, 32, 64, 8}}};

std::string typical_architectures() {
  std::string known;
  for (const TypicalAmdGpu& gpu : kTypicalAmdGpus) {
    known += concat(known.empty() ? "" : ", ", gpu.architecture);
  }
  return known;
}

const TypicalAmdGpu* find_typical(std::string_view architecture) {
  const auto* gpu = std::ranges::find(kTypicalAmdGpus, architecture, &TypicalAmdGpu::architecture);
  return gpu == kTypicalAmdGpus.end() ? nullptr : gpu;
}

/// The text reaches the compiler as an option.
void check_features(const jit::HiprtcTarget& target) {
  std::string_view rest = target.features;
  const bool has_features = target.architecture.starts_with("gfx9");
  for (const std::string_view feature : {":sramecc", ":xnack"}) {
    if (rest.starts_with(concat(feature, '+')) || rest.starts_with(concat(feature, '-'))) {
      rest.remove_prefix(feature.size() + 1);
    }
  }
  if (has_features ? rest.empty() : target.features.empty()) return;
  invalid("offline_architecture is \"", target.architecture, target.features, "\", but ",
          target.architecture,
          has_features ? " takes only :sramecc+ or :sramecc-, and then :xnack+ or :xnack-"
                       : " takes no suffix");
}

}  // namespace

jit::HiprtcTarget split_target(std::string_view target) {
  const size_t colon = std::min(target.find(':'), target.size());
  return {std::string(target.substr(0, colon)), std::string(target.substr(colon))};
}

void check_supported(std::string_view target) {
  const std::string architecture = split_target(target).architecture;
  if (find_typical(architecture) != nullptr) return;
  fail(FP8RT_UNAVAILABLE, "it is a ", architecture, ", and of AMD's GPUs fp8rt runs on ",
       typical_architectures(), ". To run without the GPU, set FP8RT_DEVICE=cpu");
}

Traits typical_traits(std::string_view target) {
  const jit::HiprtcTarget parts = split_target(target);
  const TypicalAmdGpu* gpu = find_typical(parts.architecture);
  if (gpu == nullptr) {
    invalid("offline_architecture is \"", target, "\", but AMD's must be one of ",
            typical_architectures());
  }
  check_features(parts);
  return {.vendor = Vendor::amd,
          .architecture = parts.architecture,
          .name = concat("a typical ", parts.architecture, " GPU"),
          .multiprocessors = gpu->multiprocessors,
          .warp_size = gpu->wave_size,
          .shared_bytes_per_block = gpu->shared_kib << 10,
          .shared_bytes_per_multiprocessor = gpu->shared_kib << 10,
          .l2_bytes = static_cast<u64>(gpu->l2_mib) << 20,
          .cooperative = true,
          .offline = true,
          .cluster_reach = {0, gpu->multiprocessors}};
}

}  // namespace fp8rt::gpu::hip
