// The way in to the GPU back end.
#pragma once

#include <memory>
#include <string>

#include "core/backend.hpp"
#include "core/settings.hpp"
#include "gpu/traits.hpp"

namespace fp8rt::gpu {

/// FP8RT_UNAVAILABLE, with what was tried and the cure, if that device is absent or unusable.
std::unique_ptr<Backend> open(Vendor vendor, int ordinal, const Settings& settings);

/// The first usable GPU, or null if the machine has none. One that is present but unusable is an
/// error.
std::unique_ptr<Backend> open_first(const Settings& settings);

std::unique_ptr<Backend> open_offline(const Settings& settings);

/// Lines for people: the GPUs, the driver and the compiler found or tried, and the cache.
std::string describe_system(const Settings& settings);

}  // namespace fp8rt::gpu
