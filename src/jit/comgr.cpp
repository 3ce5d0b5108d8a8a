#include "jit/comgr.hpp"

#include "core/error.hpp"
#include "jit/files.hpp"
#include "jit/rtc_api.hpp"
#include "jit/search.hpp"
#include "jit/shared_library.hpp"

namespace fp8rt::jit {
namespace {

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
