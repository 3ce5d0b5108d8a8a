// A code object is a shared library of the host's. The limits on a launch are the real runtime's.
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>

#include "../machine/grid.hpp"
#include "state.hpp"

struct ihipModule_t {
  const lanes::Module* code;
  int device;
};

struct ihipModuleSymbol_t {
  ihipModule_t module;
  const lanes::Kernel* kernel;
};

namespace lanes {
namespace {

/// Any number would do. With a large one, the tuner repeats a kernel seldom.
constexpr double kMillisecondsPerLaunch = 1;

const Module* load(const void* image) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  require(std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0, hipErrorInvalidImage);
  const auto bytes =
      static_cast<ssize_t>(header.e_shoff + size_t{header.e_shnum} * header.e_shentsize);
  std::string path = std::filesystem::temp_directory_path() / "fp8rt-lanes-XXXXXX";
  const int file = mkstemp(path.data());
  const bool written = write(file, image, bytes) == bytes;
  close(file);
  void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  if (written && library == nullptr) (void)std::fprintf(stderr, "emulator: %s\n", dlerror());
  require(library != nullptr, hipErrorInvalidImage);
  return static_cast<const Module*>(dlsym(library, "lanes_module"));
}

Work prepare(hipFunction_t function, dim3 grid, dim3 block, unsigned lds_bytes, void** params,
             bool cooperative) {
  require(function->module.device == this_thread.device, hipErrorInvalidDevice);
  const Chip* chip = state().devices[this_thread.device];
  const Module* code = function->module.code;
  require(grid.x != 0 && grid.y - 1 < 65536 && grid.z - 1 < 65536);
  require(block.x - 1 < 1024 && block.y == 1 && block.z == 1);
  require(uint64_t{grid.x} * block.x <= UINT32_MAX, hipErrorInvalidConfiguration);
  require(code->lds_end - code->lds + lds_bytes <= chip->lds_bytes);
  // Only the real compiler knows whether the registers of a second block would fit.
  require(!cooperative || grid.x * grid.y * grid.z <= kComputeUnits,
          hipErrorCooperativeLaunchTooLarge);

  const auto* first = static_cast<const char*>(params[0]);
  return [launch = Launch{chip,
                          code,
                          function->kernel,
                          {first, first + function->kernel->params_bytes},
                          {grid.x, grid.y, grid.z},
                          block.x,
                          lds_bytes,
                          cooperative}] {
    if (state().has_faulted) return;
    state().milliseconds += kMillisecondsPerLaunch;
    if (state().only_keeps_time) return;
    const std::string fault = run_grid(launch);
    state().has_faulted = !fault.empty();
    if (state().has_faulted) (void)std::fprintf(stderr, "emulator: %s\n", fault.c_str());
  };
}

}  // namespace
}  // namespace lanes

using namespace lanes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return call([&] {
    note_unsafe_call();
    const Module* code = load(image);
    require(find_chip(code->architecture) == state().devices[this_thread.device],
            hipErrorNoBinaryForGpu);
    *module = new ihipModule_t{code, this_thread.device};
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return call([&] {
    const Kernel* kernel =
        std::find_if(module->code->kernels, module->code->kernels_end,
                     [&](const Kernel& one) { return std::strcmp(one.name, name) == 0; });
    require(kernel != module->code->kernels_end, hipErrorNotFound);
    *function = new ihipModuleSymbol_t{*module, kernel};
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned x, unsigned y, unsigned z,
                                 unsigned lds_bytes, hipStream_t stream, void** params,
                                 void** extra) {
  return call([&] {
    require(extra == nullptr);
    queue_of(stream)->add(
        prepare(function, {grid_x, grid_y, grid_z}, {x, y, z}, lds_bytes, params, false));
  });
}

// As in ROCm 6, it bypasses a capture.
hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned grid_x,
                                            unsigned grid_y, unsigned grid_z, unsigned x,
                                            unsigned y, unsigned z, unsigned lds_bytes,
                                            hipStream_t stream, void** params) {
  return call([&] {
    queue_of(stream)->work.push_back(
        prepare(function, {grid_x, grid_y, grid_z}, {x, y, z}, lds_bytes, params, true));
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
