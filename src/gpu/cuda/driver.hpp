#pragma once

#include <memory>

#include "core/log.hpp"
#include "gpu/driver.hpp"

namespace fp8rt::gpu::cuda {

/// Of a GPU that the library counts.
std::shared_ptr<Driver> open_driver(int ordinal, const Log& log);

}  // namespace fp8rt::gpu::cuda
