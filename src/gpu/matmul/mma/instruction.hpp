// Which matrix instructions a GPU has, and how their sums are kept accurate.
#pragma once

#include <array>
#include <string_view>

#include "gpu/matmul/problem.hpp"
#include "gpu/traits.hpp"
#include "mma/tile.h"

namespace fp8rt::gpu::matmul {

constexpr std::array<std::string_view, 2> kInstructionNames{"fp8", "fp16"};
constexpr std::array<std::string_view, 3> kWideningNames{"none", "block", "warp"};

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

/// Reads FP8RT_MMA. If that is set, the GPU's name says so, which keeps its winners apart.
void apply_forced_mma(Traits& traits);

}  // namespace fp8rt::gpu::matmul
