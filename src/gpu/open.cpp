#include "gpu/open.hpp"

#include <exception>

#include "core/error.hpp"
#include "gpu/backend.hpp"
#include "gpu/cuda/devices.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/cuda/library.hpp"
#include "gpu/hip/driver.hpp"
#include "gpu/hip/library.hpp"
#include "gpu/hip/targets.hpp"
#include "gpu/matmul/cublaslt/library.hpp"
#include "jit/cache.hpp"
#include "jit/nvrtc.hpp"

namespace fp8rt::gpu {
namespace {

using State = runtime::Library::State;

const runtime::Library& library_of(Vendor vendor) {
  if (vendor == Vendor::amd) return hip::library();
  return cuda::library();
}

/// 0 without the vendor's library. FP8RT_UNAVAILABLE if there is one that does not work.
int count_gpus(Vendor vendor) {
  const runtime::Library& library = library_of(vendor);
  if (library.state == State::broken) {
    fail(FP8RT_UNAVAILABLE, library.problem, ". To run without the GPU, set FP8RT_DEVICE=cpu");
  }
  return library.devices;
}

std::shared_ptr<Driver> open_gpu(Vendor vendor, int ordinal, const Log& log) {
  const char* kind = vendor == Vendor::amd ? "hip:" : "cuda:";
  try {
    const int count = count_gpus(vendor);
    if (count == 0) fail(FP8RT_UNAVAILABLE, library_of(vendor).problem);
    if (ordinal >= count) {
      fail(FP8RT_UNAVAILABLE, "the last GPU that the driver sees is ", kind, count - 1);
    }
    return vendor == Vendor::amd ? hip::open_driver(ordinal, log) : cuda::open_driver(ordinal, log);
  } catch (const Error& error) {
    fail(FP8RT_UNAVAILABLE, "device ", kind, ordinal, " is unavailable: ", error.what());
  }
}

/// Lines for people on the vendor's library and each of its GPUs. It creates no context.
std::string survey(Vendor vendor, std::string_view heading) {
  std::string text;
  try {
    const runtime::Library& library = library_of(vendor);
    if (library.state != State::ready) return concat(heading, library.problem, '\n');
    text = concat(heading, library.release, '\n');
    for (int ordinal = 0; ordinal < library.devices; ++ordinal) {
      const Device device = library.describe_device(ordinal);
      text += concat(device.label, ": ", device.traits.name, ", ", device.traits.architecture, ", ",
                     device.traits.multiprocessors, " multiprocessors, ", device.memory_bytes >> 20,
                     " MiB\n");
    }
  } catch (const Error& error) {
    text += concat(heading, error.what(), '\n');
  }
  return text;
}

}  // namespace

std::unique_ptr<Backend> open(Vendor vendor, int ordinal, const Settings& settings) {
  const std::shared_ptr<Driver> driver = open_gpu(vendor, ordinal, *settings.log);
  return std::make_unique<GpuBackend>(driver, driver->device(), driver->make_compiler(settings),
                                      settings);
}

// NVIDIA comes first, since an AMD GPU beside one of its own is usually part of the processor. For
// the same reason it does not stand in for an NVIDIA GPU that is unusable.
std::unique_ptr<Backend> open_first(const Settings& settings) {
  const Vendor vendor = count_gpus(Vendor::nvidia) != 0 ? Vendor::nvidia : Vendor::amd;
  const int count = count_gpus(vendor);
  std::exception_ptr first_failure;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    try {
      return open(vendor, ordinal, settings);
    } catch (const Error& error) {
      if (!first_failure) first_failure = std::current_exception();
      if (count > 1) settings.log->write(FP8RT_LOG_WARNING, error.what());
    }
  }
  if (first_failure) std::rethrow_exception(first_failure);
  return nullptr;
}

std::unique_ptr<Backend> open_offline(const Settings& settings) {
  const std::string& target = settings.offline_architecture;
  const bool is_amd = target.starts_with("gfx");
  Device device{"offline", 0, is_amd ? hip::typical_traits(target) : cuda::typical_traits(target)};
  auto compiler = is_amd ? jit::make_hiprtc(hip::split_target(target), settings)
                         : jit::make_nvrtc({.capability = device.traits.capability}, settings);
  return std::make_unique<GpuBackend>(nullptr, std::move(device), std::move(compiler), settings);
}

std::string describe_system(const Settings& settings) {
  jit::NvrtcTarget for_nvidia;
  jit::HiprtcTarget for_amd;
  if (!runtime::is_forked()) {
    const cuda::Library& cuda = cuda::library();
    if (cuda.state == State::ready) for_nvidia.driver_major = cuda.cuda_version / 1000;
    for_amd.runtime_folder = hip::library().folder;
  }
  std::string text = survey(Vendor::nvidia, "NVIDIA driver: ");
  text += concat("NVIDIA compiler: ", jit::make_nvrtc(for_nvidia, settings)->describe(), '\n');
  text += concat("cuBLASLt: ", matmul::cublaslt::describe(settings), '\n');
  text += survey(Vendor::amd, "AMD runtime: ");
  text += concat("AMD compiler: ", jit::make_hiprtc(for_amd, settings)->describe(), '\n');
  return concat(text, "cache: ", jit::Cache(settings).describe(), '\n');
}

}  // namespace fp8rt::gpu
