// Tunes a plan: lists the candidates of each tunable step, compiles them all, searches and stores.
#pragma once

#include "gpu/tuning/store.hpp"
#include "gpu/tuning/trials.hpp"

namespace fp8rt::gpu::tuning {

/// As Backend::tune.
void tune(Steps steps, const Gpu& gpu, TuningStore& store, Tuning& tuning);

}  // namespace fp8rt::gpu::tuning
