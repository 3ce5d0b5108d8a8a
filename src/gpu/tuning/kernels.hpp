// The tuner's own kernels, which make its data and compare answers.
#pragma once

#include <span>
#include <vector>

#include "gpu/sequence.hpp"
#include "portable/compare.h"
#include "portable/random.h"

namespace fp8rt::gpu {

std::span<const KernelFamily* const> tuning_families();

namespace tuning {

/// All that a search launches besides its candidates.
std::vector<Kernel> matmul_support_kernels();
std::vector<Kernel> quantize_support_kernels(DType input);

/// Fills all of `extent` with elements of `dtype`. Each depends only on the seed and on its index.
void fill_random(Extent extent, DType dtype, portable::Distribution distribution, float factor,
                 u32 seed, Sequence& sequence);

constexpr int kMostErrorSums = 1024;

/// Compares every element of `got` with `exact`, which is float32 and has the same strides. Gives
/// the number of portable::ErrorSum that it writes.
int compare(const Matrix& got, const Matrix& exact, Address error_sums, Sequence& sequence);

}  // namespace tuning
}  // namespace fp8rt::gpu
