// The tuner's own tensors for quantizing, laid out like a planned call's.
#pragma once

#include <memory>

#include "gpu/tuning/trials.hpp"

namespace fp8rt::gpu::tuning {

/// `planned` has strategies. A delayed scaler is timed as it nearly always runs: seeded.
std::unique_ptr<Workload> make_quantize_workload(Backend& backend, const Quantize& planned);

}  // namespace fp8rt::gpu::tuning
