// The reductions that the Amax and Quantize steps share. None takes an empty x.
#pragma once

#include <span>

#include "core/matrix.hpp"
#include "gpu/sequence.hpp"
#include "portable/quantize.h"

namespace fp8rt::gpu::elementwise {

/// The parts that a tensor's amax is left in. Every block of the cast reads them all.
constexpr int kUsualParts = 256;
constexpr int kMostParts = 1024;

/// Reduces all of x into `out` or the scaler's state, and returns the number of parts.
int reduce_tensor(const Matrix& x, portable::AmaxTarget target, Address out,
                  const portable::CastScaler& scaler, Sequence& sequence,
                  int most_parts = kUsualParts);

struct BlockAmaxes {
  Matrix amaxes;
  Block block;
};

/// Fills one or two tables from one read of x. Those of whole rows or columns must hold zeros.
void reduce_blocks(const Matrix& x, std::span<const BlockAmaxes> tables, Sequence& sequence);

/// Sets a float32 matrix of one row or one column to zero.
void clear_amaxes(const Matrix& amaxes, Sequence& sequence);

/// Names all that the two functions above can launch.
void prepare_block_reductions(DType input, Sequence& sequence);

}  // namespace fp8rt::gpu::elementwise
