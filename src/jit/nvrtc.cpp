#include "jit/nvrtc.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "jit/files.hpp"
#include "jit/found_compiler.hpp"
#include "jit/shared_library.hpp"

namespace fp8rt::jit {
namespace {

constexpr std::array kNvrtcMajors{13, 12};

std::string identity_prefix(int major) { return concat("NVRTC ", major, " build "); }

/// NVRTC asks the loader for this by name, and some releases do not look beside themselves. Once it
/// is loaded, the name finds it.
void load_builtins(const std::string& folder, int major, int minor) {
  const std::string builtins = concat("libnvrtc-builtins.so.", major, '.', minor);
  if (!SharedLibrary(concat(folder, '/', builtins)).is_open() &&
      !SharedLibrary(builtins).is_open()) {
    fail(FP8RT_UNAVAILABLE, "its ", builtins, " is missing");
  }
}

/// The newest architecture that the library knows and whose code runs on that one, or 0.
int nearest_known(const RtcLibrary& library, const rtc::NvrtcApi& nvrtc, int capability) {
  int count = 0;
  library.check(nvrtc.count_architectures(&count));
  std::vector<int> capabilities(static_cast<size_t>(count));
  library.check(nvrtc.get_architectures(capabilities.data()));
  int nearest = 0;
  for (const int known : capabilities) {
    if (known / 10 == capability / 10 && known <= capability) nearest = std::max(nearest, known);
  }
  return nearest;
}

/// Only sm_90a has wgmma, and only sm_120a and sm_121a the block-scaled mma.sync. Every release
/// that knows these GPUs has those.
bool needs_own_features(int capability) {
  return capability == 90 || capability == 120 || capability == 121;
}

class Nvrtc final : public FoundCompiler {
 public:
  Nvrtc(NvrtcTarget target, const Settings& settings) : FoundCompiler(settings), target_(target) {}

  std::vector<std::string> options() const override {
    // Contracting, flushing or approximating would break docs/numerics.md.
    return {
        concat("-arch=sm_", target_.capability, needs_own_features(target_.capability) ? "a" : ""),
        "-std=c++20",
        "-default-device",
        "--no-source-include",
        "--fmad=false",
        "--ftz=false",
        "--prec-div=true",
        "--prec-sqrt=true"};
  }

  bool can_run_output_of(std::string_view identity) const override {
    return std::ranges::any_of(kNvrtcMajors, [&](int major) {
      return driver_runs(major) && identity.starts_with(identity_prefix(major));
    });
  }

 protected:
  Search search(std::string_view compiler_path) const override {
    return search_for_nvrtc(compiler_path);
  }

  std::string identify(const FoundFile& file) const override {
    const std::string build = fingerprint(file.path);
    if (build.empty()) fail(FP8RT_UNAVAILABLE, "it cannot be read");
    if (file.major == 0) return "";
    check_major(file.major);
    return identity_prefix(file.major) + build;
  }

  RtcLibrary open(const FoundFile& file) const override {
    const SharedLibrary shared(file.path);
    RtcLibrary library{.name = "NVRTC"};
    rtc::NvrtcApi nvrtc;
#define FP8RT_BIND(name, symbol, type) shared.require(#symbol, nvrtc.name);
#define FP8RT_BIND_SHARED(name, symbol, hiprtc, type) shared.require(#symbol, library.name);
    FP8RT_NVRTC_FUNCTIONS(FP8RT_BIND)
    FP8RT_RTC_FUNCTIONS(FP8RT_BIND_SHARED)
#undef FP8RT_BIND_SHARED
#undef FP8RT_BIND

    int major = 0;
    int minor = 0;
    library.check(nvrtc.version(&major, &minor));
    load_builtins(parent_of(file.path), major, minor);
    check_major(major);
    library.name = concat("NVRTC ", major, '.', minor);
    const int nearest = nearest_known(library, nvrtc, target_.capability);
    if (target_.capability != 0 && nearest == 0) {
      fail(FP8RT_UNAVAILABLE, library.name, " does not compile for sm_", target_.capability);
    }
    if (target_.capability == 89 && std::pair(major, minor) < std::pair(12, 4)) {
      fail(FP8RT_UNAVAILABLE, library.name, " lacks sm_89's FP8 instructions, which came in 12.4");
    }
    if (target_.capability == 90 && std::pair(major, minor) < std::pair(12, 1)) {
      fail(FP8RT_UNAVAILABLE, library.name, " lacks sm_90's st.async, which came in 12.1");
    }
    library.identity = identity_prefix(major) + fingerprint(file.path);
    library.own_options = {"--ptxas-options=-v"};
    // As 12.8 must for sm_103 and sm_121. Code with an older GPU's own features would not run.
    if (nearest != target_.capability) library.own_options.push_back(concat("-arch=sm_", nearest));
    // NVRTC's own cache would skip ptxas, and with it the report.
    if (std::pair(major, minor) >= std::pair(12, 9)) library.own_options.emplace_back("--no-cache");
    return library;
  }

  std::string cure(bool forced) const override {
    if (forced) {
      return "FP8RT_NVRTC does not lead to a usable NVRTC. Set it to libnvrtc.so.12, "
             "libnvrtc.so.13 or the folder that holds one, or unset it.";
    }
    return concat("no usable NVRTC was found. Run `pip install nvidia-cuda-nvrtc",
                  driver_runs(13) ? "" : "-cu12",
                  "`, set FP8RT_NVRTC to the library or its folder, or use a baked cache.");
  }

 private:
  bool driver_runs(int major) const {
    return target_.driver_major == 0 || major <= target_.driver_major;
  }

  void check_major(int major) const {
    if (std::ranges::find(kNvrtcMajors, major) == kNvrtcMajors.end()) {
      fail(FP8RT_UNAVAILABLE, "it is NVRTC ", major, ", and fp8rt needs 12 or 13");
    }
    if (!driver_runs(major)) {
      fail(FP8RT_UNAVAILABLE, "the driver runs CUDA ", target_.driver_major,
           " and cannot load what NVRTC ", major, " makes");
    }
  }

  NvrtcTarget target_;
};

}  // namespace

Search search_for_nvrtc(std::string_view compiler_path) {
  return search_for(
      {.variable = "FP8RT_NVRTC",
       .stem = "libnvrtc.so",
       .majors = kNvrtcMajors,
       .toolkits = toolkit_folders({"CUDA_HOME", "CUDA_PATH"}, "/usr/local/cuda", "lib64"),
       .wheels = {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"}},
      compiler_path);
}

std::unique_ptr<Compiler> make_nvrtc(NvrtcTarget target, const Settings& settings) {
  return std::make_unique<Nvrtc>(target, settings);
}

}  // namespace fp8rt::jit
