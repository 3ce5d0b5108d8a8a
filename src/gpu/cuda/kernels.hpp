// Loads and launches kernels. Every function here needs the GPU's context to be current.
#pragma once

#include <string>

#include "gpu/cuda/library.hpp"

namespace fp8rt::gpu::cuda {

Function load_function(const Library& cuda, Context context, const Traits& traits,
                       const std::string& image, const std::string& entry_point);

void launch_function(const Library& cuda, Function function, const Geometry& geometry,
                     const void* params, StreamHandle stream);

/// Replaces the estimates in `traits` with the driver's answers. False if it gave none.
bool query_cluster_reach(const Library& cuda, Context context, Traits& traits);

TensorMap encode_tensor_map(const Library& cuda, const Matrix& matrix, int box_rows, int box_bytes,
                            int rank);

}  // namespace fp8rt::gpu::cuda
