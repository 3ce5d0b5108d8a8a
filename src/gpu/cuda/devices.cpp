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

/// A cluster lies within one group of multiprocessors, and the groups differ in size from chip to
/// chip. Pairs always fit; larger clusters are taken to reach `percent` of the whole.
void estimate_cluster_reach(Traits& traits, bool has_clusters, int percent) {
  for (int size = 1; size <= (has_clusters ? Traits::kMaxCluster : 1); ++size) {
    const int usable = traits.multiprocessors * (size <= 2 ? 100 : percent) / 100;
    traits.cluster_reach.at(static_cast<size_t>(size)) = usable / size * size;
  }
}

std::string line_of(const Device& device) {
  return concat(device.label, ": ", device.traits.name, ", ", device.traits.architecture, ", ",
                device.traits.multiprocessors, " multiprocessors, ", device.memory_bytes >> 20,
                " MiB\n");
}

}  // namespace

int count_devices() {
  check_not_forked();
  const Library& cuda = library();
  if (cuda.state == Library::State::broken) {
    fail(FP8RT_UNAVAILABLE, cuda.problem, ". To run without the GPU, set FP8RT_DEVICE=cpu");
  }
  return cuda.devices;
}

int attribute_of(const Library& cuda, int handle, int attribute) {
  int value = 0;
  cuda.check(cuda.device_attribute(&value, attribute, handle), "read the GPU's attributes");
  return value;
}

Device describe_device(const Library& cuda, int ordinal) {
  int handle = 0;
  std::array<char, 256> name{};
  size_t memory_bytes = 0;
  cuda.check(cuda.device_get(&handle, ordinal), "find the GPU");
  cuda.check(cuda.device_name(name.data(), name.size() - 1, handle), "read the GPU's name");
  cuda.check(cuda.device_memory(&memory_bytes, handle), "read the size of the GPU's memory");
  const auto attribute = [&](int which) { return attribute_of(cuda, handle, which); };

  const int capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  Traits traits{.architecture = concat("sm_", capability),
                .name = name.data(),
                .capability = capability,
                .multiprocessors = attribute(kMultiprocessors),
                .warp_size = attribute(kWarpSize),
                .shared_bytes_per_block = attribute(kSharedPerBlock),
                .shared_bytes_per_multiprocessor = attribute(kSharedPerMultiprocessor),
                .l2_bytes = static_cast<u64>(attribute(kL2Bytes)),
                .cooperative = attribute(kHasCooperativeLaunch) != 0};
  constexpr int kCautiousPercent = 70;
  estimate_cluster_reach(traits, attribute(kHasClusters) != 0, kCautiousPercent);
  return {concat("cuda:", ordinal), memory_bytes, std::move(traits)};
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

Survey survey() {
  Survey found;
  try {
    check_not_forked();
    const Library& cuda = library();
    if (cuda.state != Library::State::ready) return {concat("driver: ", cuda.problem, '\n')};
    found.driver_major = cuda.cuda_version / 1000;
    found.text = concat("driver: libcuda.so.1, CUDA ", found.driver_major, '.',
                        cuda.cuda_version % 1000 / 10, '\n');
    for (int ordinal = 0; ordinal < cuda.devices; ++ordinal) {
      found.text += line_of(describe_device(cuda, ordinal));
    }
  } catch (const Error& error) {
    found.text += concat("driver: ", error.what(), '\n');
  }
  return found;
}

}  // namespace fp8rt::gpu::cuda
