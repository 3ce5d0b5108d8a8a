// One way to run the matmul on mma.sync, MFMA or WMMA. docs/tuning.md explains each field and its
// text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "gpu/traits.hpp"
#include "mma/tile.h"

namespace fp8rt::gpu::matmul {

/// Under the names that Triton's users know.
struct AmdKnobs {
  int waves_per_eu = 0;  ///< 0 leaves it to the compiler.
  int kpack = 1;
  int matrix_instr_nonkdim = 16;

  bool operator==(const AmdKnobs&) const = default;
};

struct MmaConfig {
  // These choose the kernel.
  int rows = 0;
  int cols = 0;
  int k = 128;
  int warps_down = 1;
  int warps_across = 1;
  int split = 1;
  int stages = 2;
  mma::Widening widening = mma::Widening::none;
  std::optional<AmdKnobs> amd;  ///< On AMD's GPUs, and no others.

  int band = 8;  ///< Rows of tiles that are walked together.

  bool operator==(const MmaConfig&) const = default;
  mma::Instruction instruction() const {
    return widening == mma::Widening::none ? mma::Instruction::fp8 : mma::Instruction::fp16;
  }
  /// Otherwise they go straight to shared memory, and several steps can be on their way.
  bool transfers_in_registers() const { return amd || widening == mma::Widening::block; }
};

/// Prints the configuration's line.
void append(std::string& text, const MmaConfig& config);

/// Invalid, naming the word, unless `line` is well formed. Only `mma` and the tile are required,
/// and the rest gets the GPU's defaults.
MmaConfig parse_mma_config(std::string_view line, const Traits& traits);

/// The knobs that a line gets if it names none. Nothing on NVIDIA's GPUs.
std::optional<AmdKnobs> default_knobs(mma::Instruction instruction, const Traits& traits);

}  // namespace fp8rt::gpu::matmul
