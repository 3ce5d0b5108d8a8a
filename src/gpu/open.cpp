#include "gpu/open.hpp"

#include <exception>

#include "core/error.hpp"
#include "gpu/backend.hpp"
#include "gpu/cuda/devices.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/hip/targets.hpp"
#include "jit/cache.hpp"
#include "jit/nvrtc.hpp"

namespace fp8rt::gpu {

std::unique_ptr<Backend> open(Vendor vendor, int ordinal, const Settings& settings) {
  if (vendor == Vendor::amd) {
    fail(FP8RT_UNAVAILABLE, "device hip:", ordinal,
         " is unavailable: this build of fp8rt drives no AMD GPUs");
  }
  const std::shared_ptr<Driver> driver = cuda::open_driver(ordinal, *settings.log);
  return std::make_unique<GpuBackend>(driver, driver->device(), driver->make_compiler(settings),
                                      settings);
}

std::unique_ptr<Backend> open_first(const Settings& settings) {
  const int count = cuda::count_devices();
  std::exception_ptr first_failure;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    try {
      return open(Vendor::nvidia, ordinal, settings);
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
  const cuda::Survey survey = cuda::survey();
  const auto compiler = jit::make_nvrtc({.driver_major = survey.driver_major}, settings);
  return concat(survey.text, "compiler: ", compiler->describe(),
                "\ncache: ", jit::Cache(settings).describe(), '\n');
}

}  // namespace fp8rt::gpu
