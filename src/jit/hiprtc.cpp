#include "jit/hiprtc.hpp"

#include <algorithm>
#include <array>

#include "core/checksum.hpp"
#include "core/error.hpp"
#include "jit/files.hpp"
#include "jit/found_compiler.hpp"
#include "jit/rtc_api.hpp"
#include "jit/search.hpp"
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

constexpr std::string_view kComgrStem = "libamd_comgr.so";

/// The name of a library that a file mentions in its first megabytes, or "". Those hold the names
/// that it links to, and in a file as small as hiprtc also the ones that it opens.
std::string library_named_in(const std::string& path, std::string_view stem) {
  constexpr u64 kHeadBytes = u64{4} << 20;
  const std::string head = File::open(path).read(0, kHeadBytes).value_or("");
  const size_t at = head.find(stem);
  return at == std::string::npos ? "" : &head[at];
}

std::string comgr_name(const std::string& hiprtc) {
  const std::string name = library_named_in(hiprtc, kComgrStem);
  return name.empty() ? std::string(kComgrStem) : name;
}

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

std::string comgr_beside(const std::string& hiprtc) {
  const std::string folder = parent_of(hiprtc);
  const std::string versioned = real_path(concat(folder, '/', comgr_name(hiprtc)));
  return versioned.empty() ? real_path(concat(folder, '/', kComgrStem)) : versioned;
}

Comgr load_comgr_of(const std::string& hiprtc) {
  // The name leads to a copy that the process already has, if any, and otherwise to this one.
  const std::string name = comgr_name(hiprtc);
  const std::string beside = comgr_beside(hiprtc);
  const SharedLibrary shared(beside.empty() || SharedLibrary::is_loaded(name) ? name : beside);
  rtc::ComgrApi api;
#define FP8RT_BIND(name, symbol, type) shared.require(#symbol, api.name);
  FP8RT_COMGR_FUNCTIONS(FP8RT_BIND)
#undef FP8RT_BIND

  Comgr comgr{shared.path()};
  size_t count = 0;
  if (api.count_targets(&count) != rtc::kSuccess) fail(FP8RT_UNAVAILABLE, name, " does not work");
  for (size_t index = 0; index < count; ++index) {
    const char* target = nullptr;  // "amdgcn-amd-amdhsa--gfx942"
    if (api.target_name(index, &target) != rtc::kSuccess) continue;
    const std::string_view whole = target;
    comgr.architectures.emplace_back(whole.substr(whole.find("--") + 2));
  }
  return comgr;
}

std::string comgr_fingerprint(const std::string& comgr) {
  const std::string llvm = library_named_in(comgr, "libLLVM");
  return fingerprint(comgr) +
         (llvm.empty() ? "" : fingerprint(concat(parent_of(comgr), '/', llvm)));
}

}  // namespace fp8rt::jit
