#include "gpu/cuda/library.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "gpu/cuda/devices.hpp"

namespace fp8rt::gpu::cuda {
namespace {

constexpr int kOldestVersion = 12000;

enum class Need : u8 { required, optional };

}  // namespace

Library::Library() {
  const jit::SharedLibrary file("libcuda.so.1");
  if (file.is_open()) {
    start(file);
  } else if (is_missing(file, "libcuda.so.1")) {
    give_up(State::absent, concat("no NVIDIA driver is installed (", file.failure(), ")"));
  } else {
    give_up(State::broken,
            concat("the NVIDIA driver cannot be loaded (", file.failure(), "); reinstall it"));
  }
}

const char* Library::bind_all(const jit::SharedLibrary& file) {
  const char* missing = nullptr;
  const auto bind = [&](const char* symbol, auto& function, Need need) {
    if (!file.bind(symbol, function) && need == Need::required) missing = symbol;
  };
#define FP8RT_BIND(name, symbol, need, type) bind(#symbol, name, Need::need);
#define FP8RT_BIND_SHARED(name, symbol, hip, type) bind(#symbol, name, Need::required);
  FP8RT_RUNTIME_FUNCTIONS(FP8RT_BIND_SHARED)
  FP8RT_CUDA_FUNCTIONS(FP8RT_BIND)
#undef FP8RT_BIND_SHARED
#undef FP8RT_BIND
  return missing;
}

void Library::start(const jit::SharedLibrary& file) {
  const char* missing = bind_all(file);
  if (init == nullptr || version == nullptr) {
    give_up(State::broken, "libcuda.so.1 is not an NVIDIA driver; reinstall the driver");
    return;
  }
  const Result started = init(0);
  if (started == kNoDevice || started == kStubLibrary) {
    give_up(State::absent, concat("the NVIDIA driver sees no GPU: ", explain(started)));
    return;
  }
  if (started != kSuccess) {
    give_up(State::broken,
            concat("the NVIDIA driver cannot start: ", explain(started),
                   started == kNotInitialized
                       ? concat(". If this process is a fork of one that used the GPU, ", kForkCure)
                       : "; check that nvidia-smi works"));
    return;
  }
  watch_for_forks();

  const bool is_recent = version(&cuda_version) == kSuccess && cuda_version >= kOldestVersion;
  const std::string runs = concat("CUDA ", cuda_version / 1000, '.', cuda_version % 1000 / 10);
  release = "libcuda.so.1, " + runs;
  if (!is_recent || missing != nullptr) {
    give_up(State::broken,
            concat("the NVIDIA driver ", is_recent ? concat("has no ", missing) : "runs " + runs,
                   "; install driver 525 or later"));
    return;
  }
  count_devices("the NVIDIA driver");
}

Device Library::describe_device(int ordinal) const {
  const int handle = handle_of_device(ordinal);
  const auto attribute = [&](int which) { return attribute_of(handle, which); };
  const int capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  Traits traits{.architecture = concat("sm_", capability),
                .capability = capability,
                .multiprocessors = attribute(kMultiprocessors),
                .warp_size = attribute(kWarpSize),
                .shared_bytes_per_block = attribute(kSharedPerBlock),
                .shared_bytes_per_multiprocessor = attribute(kSharedPerMultiprocessor),
                .l2_bytes = static_cast<u64>(attribute(kL2Bytes)),
                .cooperative = attribute(kHasCooperativeLaunch) != 0};
  constexpr int kCautiousPercent = 70;
  estimate_cluster_reach(traits, attribute(kHasClusters) != 0, kCautiousPercent);
  return name_device(ordinal, std::move(traits));
}

std::optional<Context> Library::enter(Context context) const {
  Context current = nullptr;
  if (current_context(&current) == kSuccess && current == context) return std::nullopt;
  check(push_context(context), "make the GPU current");
  return current;
}

void Library::leave(Context /*previous*/) const noexcept {
  Context popped = nullptr;
  pop_context(&popped);
}

bool Library::is_fatal(Result result) const {
  constexpr std::array kOwn{kHardwareStackError,  kIllegalInstruction, kMisalignedAddress,
                            kInvalidAddressSpace, kLaunchFailed,       kInvalidProgramCounter,
                            kContained,           kTensorMemoryLeak,   kClientTerminated};
  return runtime::Library::is_fatal(result) || std::ranges::find(kOwn, result) != kOwn.end();
}

const Library& library() {
  check_not_forked();
  // Never destroyed, since a handle may be destroyed during exit.
  static const auto* const kLibrary = new Library;
  return *kLibrary;
}

}  // namespace fp8rt::gpu::cuda
