// The kernels that the tuner and the cuBLASLt family rely on, compiled for the host from their real
// sources.
#pragma once

#include "grid.hpp"
#include "portable/compare.h"
#include "portable/elementwise.h"
#include "portable/finish_sums.h"
#include "portable/matmul.h"
#include "portable/random.h"

namespace fp8rt::test {

void run_on_host(const Grid& grid, const portable::RandomParams& params);
void run_on_host(const Grid& grid, const portable::CompareParams& params);
void run_on_host(const Grid& grid, const portable::MatmulParams& params);
/// Of bytes.
void run_on_host(const Grid& grid, const portable::CopyRowsParams& params);
/// Into float32.
void run_on_host(const Grid& grid, const portable::FinishSumsParams& params);

}  // namespace fp8rt::test
