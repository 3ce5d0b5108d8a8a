#include "gpu/matmul/mma/instruction.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace fp8rt::gpu::matmul {

using mma::Instruction;

bool has_fp8_instruction(DType format, const Traits& traits) {
  if (is_fnuz(format)) return traits.architecture == "gfx942";
  return traits.capability >= 89 || traits.architecture == "gfx950" || has_wmma(traits);
}

Instruction instruction_for(DType format, const Traits& traits) {
  const bool allowed = traits.forced_mma != Instruction::fp16;
  return allowed && has_fp8_instruction(format, traits) ? Instruction::fp8 : Instruction::fp16;
}

mma::Sums sums_for(Instruction instruction, const Problem& problem) {
  // A float32 accumulator may truncate, and so lose 2^-23 of a sum with every 16 of K. This many
  // lose half of what docs/numerics.md allows.
  constexpr i64 kLongestDirectK = 65536;
  if (problem.scales_along_k()) return mma::Sums::scaled;
  // The FP8 accumulator is short on Ada, and no vendor promises more of another.
  const bool is_enough = instruction == Instruction::fp16 && problem.k <= kLongestDirectK;
  return problem.fast_accum || is_enough ? mma::Sums::direct : mma::Sums::promoted;
}

void apply_forced_mma(Traits& traits) {
  const std::string name = environment("FP8RT_MMA");
  if (name.empty()) return;
  const auto* found = std::ranges::find(kInstructionNames, name);
  if (found == kInstructionNames.end()) {
    invalid("FP8RT_MMA is \"", name, "\", but it must be fp8 or fp16");
  }
  traits.forced_mma = static_cast<Instruction>(found - kInstructionNames.begin());
  traits.name += concat(" with FP8RT_MMA=", name);
}

}  // namespace fp8rt::gpu::matmul
