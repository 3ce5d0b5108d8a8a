#include "gpu/hip/library.hpp"

#include <unistd.h>

#include "core/error.hpp"
#include "gpu/hip/targets.hpp"
#include "jit/files.hpp"

namespace fp8rt::gpu::hip {
namespace {

constexpr std::array kRuntimeNames{"libamdhip64.so.7", "libamdhip64.so.6"};

/// The kernel driver's device. Without it no runtime could find a GPU.
constexpr const char* kComputeDevice = "/dev/kfd";

/// The copy that the process already has comes first, since only it knows the caller's memory and
/// streams.
std::vector<std::string> runtime_candidates() {
  for (const char* name : kRuntimeNames) {
    if (jit::SharedLibrary::is_loaded(name)) return {name};
  }
  std::vector<std::string> candidates(kRuntimeNames.begin(), kRuntimeNames.end());
  std::vector<std::string> folders = jit::rocm_folders();
  // An install by pip or conda keeps the runtime beside the compiler.
  if (access(kComputeDevice, F_OK) == 0) {
    for (const jit::FoundFile& compiler : jit::search_for_hiprtc("").files) {
      folders.push_back(jit::parent_of(compiler.path));
    }
  }
  for (const std::string& folder : folders) {
    for (const char* name : kRuntimeNames) {
      const std::string path = jit::real_path(concat(folder, '/', name));
      if (!path.empty()) candidates.push_back(path);
    }
  }
  return candidates;
}

int ordinal_of(Context context) { return static_cast<int>(reinterpret_cast<i64>(context)); }

}  // namespace

Library::Library() {
  std::string failure;
  for (const std::string& candidate : runtime_candidates()) {
    const jit::SharedLibrary file(candidate);
    if (file.is_open()) {
      start(file);
      return;
    }
    const bool exists = candidate.starts_with('/') || !is_missing(file, candidate);
    if (exists && failure.empty()) failure = file.failure();
  }
  if (failure.empty()) {
    give_up(State::absent,
            "no HIP runtime is installed: libamdhip64.so.7 and .so.6 are not on the loader's path, "
            "under ROCM_PATH or in /opt/rocm");
  } else {
    give_up(access(kComputeDevice, F_OK) == 0 ? State::broken : State::absent,
            concat("the HIP runtime cannot be loaded (", failure, "); reinstall ROCm"));
  }
}

void Library::start(const jit::SharedLibrary& file) {
  const std::string path = file.path();
  folder = jit::parent_of(path);
  try {
#define FP8RT_BIND(name, symbol, type) file.require(#symbol, name);
#define FP8RT_BIND_SHARED(name, cuda, symbol, type) file.require(#symbol, name);
    FP8RT_RUNTIME_FUNCTIONS(FP8RT_BIND_SHARED)
    FP8RT_HIP_FUNCTIONS(FP8RT_BIND)
#undef FP8RT_BIND_SHARED
#undef FP8RT_BIND
  } catch (const Error& error) {
    give_up(State::broken, concat(path, " is not the HIP runtime of ROCm 6 or 7: ", error.what()));
    return;
  }

  const Result started = init(0);
  if (started == kSuccess) {
    watch_for_forks();
    int number = 0;
    version(&number);
    release = concat(path, ", HIP ", number / 10'000'000, '.', number / 100'000 % 100);
    count_devices("the HIP runtime");
    return;
  }
  if (access(kComputeDevice, F_OK) == 0 && access(kComputeDevice, R_OK | W_OK) != 0) {
    give_up(State::broken, concat("this user may not open ", kComputeDevice,
                                  "; join the group that owns it, usually render"));
  } else if (started == kNoDevice || started == kInvalidDevice) {
    give_up(State::absent, concat("the HIP runtime, ", path, ", sees no GPU: ", explain(started)));
  } else {
    give_up(State::broken, concat("the HIP runtime cannot start: ", explain(started),
                                  "; check that rocminfo works"));
  }
  forget_failure();
}

Device Library::describe_device(int ordinal) const {
  const int handle = handle_of_device(ordinal);
  const auto attribute = [&](int which) { return attribute_of(handle, which); };
  // On CDNA a block may have all the shared memory. RDNA has more, which nothing counts on.
  return name_device(ordinal, {.vendor = Vendor::amd,
                               .architecture = split_target(target_of(ordinal)).architecture,
                               .multiprocessors = attribute(kMultiprocessors),
                               .warp_size = attribute(kWarpSize),
                               .shared_bytes_per_block = attribute(kSharedPerBlock),
                               .shared_bytes_per_multiprocessor = attribute(kSharedPerBlock),
                               .l2_bytes = static_cast<u64>(attribute(kL2Bytes)),
                               .cooperative = attribute(kHasCooperativeLaunch) != 0,
                               .cluster_reach = {0, attribute(kMultiprocessors)}});
}

std::optional<Context> Library::enter(Context context) const {
  int current = 0;
  check(current_device(&current), "find the current GPU");
  if (current == ordinal_of(context)) return std::nullopt;
  check(set_device(ordinal_of(context)), "make the GPU current");
  return context_of(current);
}

void Library::leave(Context previous) const noexcept { set_device(ordinal_of(previous)); }

/// Before ROCm 6.2, destroying a graph frees what its launches in flight still use.
Pointer<Result()> Library::wait_for_graphs() const noexcept {
  int number = 0;
  if (!is_forked()) version(&number);
  return number < 60'200'000 ? device_synchronize : nullptr;
}

std::string Library::target_of(int ordinal) const {
  DeviceProperties properties;
  check(device_properties(&properties, ordinal), "read the GPU's architecture");
  properties.target.back() = '\0';
  return properties.target.data();
}

const Library& library() {
  check_not_forked();
  // Never destroyed, since a handle may be destroyed during exit.
  static const auto* const kLibrary = new Library;
  return *kLibrary;
}

}  // namespace fp8rt::gpu::hip
