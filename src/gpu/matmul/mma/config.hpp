// One way to run the matmul on mma.sync, MFMA or WMMA. docs/tuning.md explains each field and its
// text.
#pragma once

#include <array>

#include "gpu/matmul/family.hpp"
#include "mma/groups.h"
#include "mma/tile.h"

namespace fp8rt::gpu::matmul {

constexpr std::array<std::string_view, 2> kInstructionNames{"fp8", "fp16"};
constexpr std::array<std::string_view, 3> kWideningNames{"none", "block", "warp"};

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

  // As family.hpp describes them.
  static bool supports(const Problem& /*problem*/, const Traits& /*traits*/) { return true; }
  static MmaConfig choose(const Problem& problem, const Traits& traits);
  static std::vector<MmaConfig> shortlist(const Problem& problem, const Traits& traits);
  static Candidates<MmaConfig> candidates(const Problem& problem, const Traits& traits,
                                          Space space);
  static std::span<const KernelFamily* const> kernel_families();
  static bool owns(std::string_view /*line*/, const Traits& /*traits*/) { return true; }
  static MmaConfig parse(std::string_view line, const Traits& traits);
  std::optional<Obstacle> kernel_obstacle(const Problem& problem, const Traits& traits) const;
  std::optional<Obstacle> obstacle(const Problem& problem, const Traits& traits) const;
  Kernel kernel(const Problem& problem) const;
  void launch(const Matmul& step, Sequence& sequence) const;
  void launch(const GroupedMatmul& step, Sequence& sequence) const;
};

/// The scratch that any configuration takes over ragged groups.
u64 share_table_bytes(const GroupedMatmul& step);

/// Prints the configuration's line.
void append(std::string& text, const MmaConfig& config);

/// Launches the kernel that lists a ragged step's shares, and clears the outputs that none covers.
mma::ShareTable list_shares(const GroupedMatmul& step, int tile_rows, Sequence& sequence);

/// Reads FP8RT_MMA. If that is set, the GPU's name says so, which keeps its winners apart.
void apply_forced_mma(Traits& traits);

}  // namespace fp8rt::gpu::matmul
