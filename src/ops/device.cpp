#include <charconv>

#include "cpu/open.hpp"
#include "gpu/open.hpp"
#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

/// The number in "<kind>:N", 0 for "<kind>", and -1 for anything else.
int ordinal_in(std::string_view name, std::string_view kind) {
  if (name == kind) return 0;
  if (!name.starts_with(kind) || name[kind.size()] != ':') return -1;
  name.remove_prefix(kind.size() + 1);
  int ordinal = -1;
  const auto parsed = std::from_chars(name.begin(), name.end(), ordinal);
  return parsed.ptr == name.end() ? ordinal : -1;
}

std::unique_ptr<Backend> open_backend(const Settings& settings) {
  if (!settings.offline_architecture.empty()) {
    if (!settings.device.empty()) {
      invalid("device and offline_architecture are both set, but an offline context has no device");
    }
    return gpu::open_offline(settings);
  }
  const bool from_option = !settings.device.empty();
  const std::string name = from_option ? settings.device : environment("FP8RT_DEVICE");
  if (name.empty()) {
    auto first = gpu::open_first(settings);
    return first != nullptr ? std::move(first) : cpu::open(settings);
  }
  if (ordinal_in(name, "cpu") == 0) return cpu::open(settings);
  if (const int ordinal = ordinal_in(name, "cuda"); ordinal >= 0) {
    return gpu::open(gpu::Vendor::nvidia, ordinal, settings);
  }
  if (const int ordinal = ordinal_in(name, "hip"); ordinal >= 0) {
    return gpu::open(gpu::Vendor::amd, ordinal, settings);
  }
  invalid(from_option ? "device" : "FP8RT_DEVICE", " is \"", name,
          R"(", but must be "cpu", "cuda", "cuda:N", "hip" or "hip:N")");
}

}  // namespace

std::shared_ptr<Context> open_context(Settings settings) {
  auto backend = open_backend(settings);
  return std::make_shared<Context>(std::move(settings), std::move(backend));
}

std::string describe_system(const Settings& settings) {
  const DeviceInfo host = cpu::open(settings)->info();
  return concat("fp8rt ", int{FP8RT_VERSION_MAJOR}, '.', int{FP8RT_VERSION_MINOR}, '.',
                int{FP8RT_VERSION_PATCH}, "\ncpu: ", host.name, " (", host.architecture, ", ",
                host.processors, " threads)\n", gpu::describe_system(settings));
}

}  // namespace fp8rt::ops
