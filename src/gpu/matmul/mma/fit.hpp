// What follows from a GPU, a configuration and a problem: the instruction, the tile, and what fits.
#pragma once

#include "gpu/matmul/mma/config.hpp"

namespace fp8rt::gpu::matmul {

/// Whether mma.sync, MFMA or WMMA takes the format in hardware. From sm_90 to sm_110 ptxas only
/// emulates that, and more slowly than the kernel widens.
bool has_fp8_instruction(DType format, const Traits& traits);

/// What the heuristic and the tuner use for the format.
mma::Instruction instruction_for(DType format, const Traits& traits);

mma::Sums sums_for(mma::Instruction instruction, const Problem& problem);

/// Whether an AMD GPU has WMMA in place of MFMA.
inline bool has_wmma(const Traits& traits) { return traits.architecture.starts_with("gfx12"); }

/// WMMA on float16 takes 16 bytes from a lane, and no read of LDS is wider.
inline int most_kpack(mma::Instruction instruction, const Traits& traits) {
  const bool is_widest = has_wmma(traits) && instruction == mma::Instruction::fp16;
  return is_widest || traits.architecture == "gfx950" ? 1 : 2;
}

mma::Tile tile_of(const MmaConfig& config, const Problem& problem, const Traits& traits);

/// The most tiles that the output can have. Of ragged rows, only `rows` count.
i64 most_tiles(const MmaConfig& config, const Problem& problem, i64 rows);

/// Why `waves_per_eu` could not be met, or only by spilling. Such a kernel is right, and may be
/// pinned, but is not worth a search's time.
std::optional<Obstacle> occupancy_obstacle(const MmaConfig& config, const Problem& problem,
                                           const Traits& traits);

/// The kernels that both spaces draw on, as configurations with the default band. Some cannot work.
std::vector<MmaConfig> every_mma_kernel(const Problem& problem, const Traits& traits);

}  // namespace fp8rt::gpu::matmul
