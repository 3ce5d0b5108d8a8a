// A stand-in for hiprtc and comgr, which compiles a kernel for the host, into a shared library that
// calls the emulator.
#include <hip/hiprtc.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>
#include <vector>

#include "../machine/chip.hpp"
#include "source.hpp"

struct _hiprtcProgram {  // NOLINT(bugprone-reserved-identifier): the header's name
  std::vector<std::pair<std::string, std::string>> files;
  std::string log;
  std::string code;
};

namespace lanes {
namespace {

namespace fs = std::filesystem;

std::string read(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

/// The caller's options that mean something to the host. As in the real one, products are
/// contracted unless they forbid it, and an unknown target is fatal.
std::string translate(std::span<const char*> options) {
  std::string flags = " -ffp-contract=fast";
  for (const std::string option : options) {
    constexpr std::string_view kTarget = "--offload-arch=";
    if (option.starts_with(kTarget)) {
      const Chip* chip = find_chip(option.substr(kTarget.size()));
      if (chip == nullptr) std::abort();
      flags.append(" -D__AMDGCN__ -D__HIP__ -D__").append(chip->generation).append("__ -D__");
      flags.append(chip->architecture).append("__ -DLANES_ARCHITECTURE='\"");
      flags.append(chip->architecture).append("\"'");
    }
    for (const char* kept : {"-D", "-std=", "-ffp-contract=", "-fno-strict-aliasing"}) {
      if (option.starts_with(kept)) flags.append(" ").append(option);
    }
  }
  return flags;
}

bool compile(_hiprtcProgram& program, std::span<const char*> options) {
  // The checksum makes this library, and so the key of what it compiled, change with the builtins.
  std::string folder = fs::temp_directory_path() / "fp8rt-lanes-" BUILTINS_CHECKSUM "-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return false;
  for (const auto& [path, text] : program.files) {
    fs::create_directories((fs::path(folder) / path).parent_path());
    std::ofstream(fs::path(folder) / path) << adapt(mutate(path, text));
  }
  // If clang linked too, three processes would load LLVM instead of one.
  const std::string command =
      "cd '" + folder +
      "' && '" CLANG
      "' --no-default-config -w -O1 -march=native -fPIC -nostdinc -fno-exceptions -I. "
      "-include '" BUILTINS "'" +
      translate(options) + " -x c++ -c " + program.files[0].first +
      " -o code.o 2>log && '" LINKER "' -shared -Bsymbolic code.o '" RUNTIME "' -o code 2>>log";
  const bool succeeded = std::system(command.c_str()) == 0;  // NOLINT(bugprone-command-processor)
  program.log = read(folder + "/log");
  program.code = read(folder + "/code");
  fs::remove_all(folder);
  return succeeded;
}

hiprtcResult give_size(const std::string& bytes, size_t* size) {
  *size = bytes.size();
  return HIPRTC_SUCCESS;
}

hiprtcResult give(const std::string& bytes, char* to) {
  std::ranges::copy(bytes, to);
  return HIPRTC_SUCCESS;
}

}  // namespace
}  // namespace lanes

using namespace lanes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-use-internal-linkage)
const char* hiprtcGetErrorString(hiprtcResult) { return "HIPRTC_ERROR_COMPILATION"; }

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char* name,
                                 int count, const char** headers, const char** paths) {
  *program = new _hiprtcProgram{{{name, source}}};
  for (int i = 0; i < count; ++i) (*program)->files.emplace_back(paths[i], headers[i]);
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
  delete *program;
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** options) {
  return compile(*program, {options, options + count}) ? HIPRTC_SUCCESS : HIPRTC_ERROR_COMPILATION;
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* size) {
  return give_size(program->log, size);
}
hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return give(program->log, log);
}
hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* size) {
  return give_size(program->code, size);
}
hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) { return give(program->code, code); }

extern "C" int amd_comgr_get_isa_count(size_t* count) {
  *count = kChips.size();
  return 0;
}

extern "C" int amd_comgr_get_isa_name(size_t index, const char** name) {
  thread_local std::string text;
  text = "amdgcn-amd-amdhsa--" + std::string(kChips.at(index).architecture);
  *name = text.c_str();
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-use-internal-linkage)
