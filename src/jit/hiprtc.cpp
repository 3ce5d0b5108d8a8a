#include "jit/hiprtc.hpp"

#include <algorithm>
#include <array>

#include "core/checksum.hpp"
#include "core/error.hpp"
#include "jit/comgr.hpp"
#include "jit/files.hpp"
#include "jit/found_compiler.hpp"
#include "jit/shared_library.hpp"

namespace fp8rt::jit {
namespace {

/// PyTorch's wheels hold it without a version in its name.
constexpr std::array kHiprtcMajors{7, 6, 0};
constexpr std::string_view kIdentityPrefix = "hiprtc build ";

class Hiprtc final : public FoundCompiler {
 public:
  Hiprtc(HiprtcTarget target, const Settings& settings)
      : FoundCompiler(settings), target_(std::move(target)) {}

  std::vector<std::string> options() const override {
    // Every runtime of ROCm 6 and 7 loads version 5, and a unit's id would differ from run to run.
    // Contracting, flushing or approximating would break docs/numerics.md.
    return {"-std=c++20",
            "-O3",
            "-mcode-object-version=5",
            "-fuse-cuid=none",
            "-fno-strict-aliasing",
            "-ffp-contract=off",
            "-fno-gpu-flush-denormals-to-zero",
            "-fhip-fp32-correctly-rounded-divide-sqrt"};
  }

  bool can_run_output_of(std::string_view identity) const override {
    if (!identity.starts_with(kIdentityPrefix)) return false;
    const std::vector<std::string_view> parts = split(identity, ':');
    return std::ranges::all_of(std::span(parts).subspan(1), [&](std::string_view feature) {
      return target_.features.find(feature) != std::string::npos;
    });
  }

 protected:
  Search search(std::string_view compiler_path) const override {
    return search_for_hiprtc(concat(compiler_path, ':', target_.runtime_folder));
  }

  std::string identify(const FoundFile& file) const override {
    if (fingerprint(file.path).empty()) fail(FP8RT_UNAVAILABLE, "it cannot be read");
    const std::string comgr = comgr_beside(file.path);
    return comgr.empty() ? "" : identity_of(file, comgr);
  }

  RtcLibrary open(const FoundFile& file) const override {
    const SharedLibrary shared(file.path);
    RtcLibrary library{.name = file.major == 0 ? "hiprtc" : concat("hiprtc ", file.major)};
#define FP8RT_BIND(name, nvrtc, symbol, type) shared.require(#symbol, library.name);
    FP8RT_RTC_FUNCTIONS(FP8RT_BIND)
#undef FP8RT_BIND

    // hiprtc crashes if it cannot load comgr, and on a target that comgr does not know.
    const Comgr comgr = load_comgr_of(file.path);
    if (!target_.architecture.empty() &&
        std::ranges::find(comgr.architectures, target_.architecture) == comgr.architectures.end()) {
      fail(FP8RT_UNAVAILABLE, "it does not compile for ", target_.architecture,
           ", which needs a newer ROCm");
    }
    library.identity = identity_of(file, comgr.path);
    library.own_options = {concat("--offload-arch=", target_.architecture, target_.features)};
    return library;
  }

  std::string cure(bool forced) const override {
    const std::string usable =
        concat("usable hiprtc", target_.architecture.empty() ? "" : " for ", target_.architecture);
    if (forced) {
      return concat("FP8RT_HIPRTC does not lead to a ", usable, ". Set it to libhiprtc.so.6, ",
                    "libhiprtc.so.7 or the folder that holds one, or unset it.");
    }
    return concat("no ", usable, " was found. Install ROCm 6 or 7, set ROCM_PATH to it or ",
                  "FP8RT_HIPRTC to the library or its folder, or use a baked cache.");
  }

 private:
  /// hiprtc reports the same version in every release, and takes more options from the environment.
  /// The features are here and not among the options, so that a machine without a compiler can
  /// take an entry that was baked without them.
  std::string identity_of(const FoundFile& file, const std::string& comgr) const {
    const std::string build = concat(fingerprint(file.path), comgr_fingerprint(comgr),
                                     environment("HIPRTC_COMPILE_OPTIONS_APPEND"), '\n',
                                     environment("HIPRTC_LINK_OPTIONS_APPEND"));
    return concat(kIdentityPrefix, hex_digits(checksum(build)), target_.features);
  }

  HiprtcTarget target_;
};

}  // namespace

std::vector<std::string> rocm_folders() {
  return toolkit_folders({"ROCM_PATH", "HIP_PATH"}, "/opt/rocm", "lib");
}

Search search_for_hiprtc(std::string_view compiler_path) {
  return search_for({.variable = "FP8RT_HIPRTC",
                     .stem = "libhiprtc.so",
                     .majors = kHiprtcMajors,
                     .toolkits = rocm_folders(),
                     .wheels = {"_rocm_sdk_core/lib", "torch/lib"}},
                    compiler_path);
}

std::unique_ptr<Compiler> make_hiprtc(HiprtcTarget target, const Settings& settings) {
  return std::make_unique<Hiprtc>(std::move(target), settings);
}

}  // namespace fp8rt::jit
