#include "gpu/matmul/mma/fit.hpp"

#include <algorithm>
#include <bit>
#include <tuple>

namespace fp8rt::gpu::matmul {
namespace {

using Kind = Obstacle::Kind;

/// What every GPU of each vendor allows a block.
constexpr int kNvidiaSharedBytes = 99 * 1024;
constexpr int kAmdSharedBytes = 64 * 1024;
/// Of a multiprocessor, of either vendor. AMD calls them execution units.
constexpr int kSimds = 4;
constexpr int kMostThreads = 512;
constexpr int kLongestWarpSide = 128;
constexpr i64 kMostTiles = i64{1} << 31;

std::optional<Obstacle> shape_obstacle(const mma::Tile& tile) {
  if (tile.k != 64 && tile.k != 128) return Obstacle{Kind::k_block, "the K block is 64 or 128"};
  for (const int size : {tile.rows, tile.cols, tile.warps_down, tile.warps_across}) {
    if (!std::has_single_bit(static_cast<u32>(size))) {
      return Obstacle{Kind::unsuited, "a tile's sides and its warps are powers of two"};
    }
  }
  if (std::min(tile.warp_rows(), tile.warp_cols()) < tile.side) {
    return Obstacle{Kind::unsuited, "a warp's part of the tile is smaller than one instruction's"};
  }
  if (std::max(tile.warp_rows(), tile.warp_cols()) > kLongestWarpSide) {
    return Obstacle{Kind::registers, "a warp's part of the tile has a side longer than 128"};
  }
  if (tile.threads() > kMostThreads) {
    return Obstacle{Kind::registers, "a block has at most 512 threads"};
  }
  return std::nullopt;
}

std::optional<Obstacle> vendor_obstacle(const MmaConfig& config, const Traits& traits) {
  if (!config.transfers_in_registers() && config.stages < 2) {
    return Obstacle{Kind::transfer, "NVIDIA's GPUs need at least 2 stages, unless widen=block"};
  }
  if (config.transfers_in_registers() && config.stages > 2) {
    return Obstacle{Kind::transfer,
                    "widen=block, and any kernel for AMD's GPUs, has 1 or 2 stages"};
  }
  if (!config.amd) return std::nullopt;
  if (config.widening == mma::Widening::warp)
    return Obstacle{Kind::unsuited, "widen=warp is for NVIDIA's GPUs"};
  if (config.amd->kpack > most_kpack(config.instruction(), traits)) {
    return Obstacle{Kind::unsuited, "kpack is 1 on gfx950, and for mma=fp16 on gfx12"};
  }
  if (has_wmma(traits) && config.amd->matrix_instr_nonkdim != 16) {
    return Obstacle{Kind::unsuited, "matrix_instr_nonkdim is 16 on gfx12"};
  }
  return std::nullopt;
}

/// For each thread. The allowances are what the compilers were seen to need to avoid spilling.
int registers_needed(const MmaConfig& config, const Problem& problem, const mma::Tile& tile) {
  const int sums = tile.warp_rows() * tile.warp_cols() / tile.warp_size;
  const int sets = tile.sums == mma::Sums::direct ? 1 : 2;
  const int slice =
      (tile.warp_rows() + tile.warp_cols()) / 4 * (tile.widening == mma::Widening::warp ? 2 : 1);
  const int in_transit =
      config.transfers_in_registers()
          ? (tile.rows * size_of(problem.a) + tile.cols) * tile.k / 4 / tile.team_threads()
          : 0;
  const bool is_mx_on_wmma = tile.sums == mma::Sums::mx && config.amd && tile.warp_size == 32;
  const int scales =
      (tile.sums == mma::Sums::scaled ? sums / 4 : 0) + (is_mx_on_wmma ? sums / 2 : 0);
  return sets * sums + slice + in_transit + scales + 64;
}

/// When that many warps share a SIMD's registers.
int registers_allowed(int warps, const Traits& traits) {
  return std::min((has_wmma(traits) ? 1536 : 512) / warps, traits.is_amd() ? 256 : 255);
}

/// That of the heuristic's smallest tile that does not split K.
bool sums_in_the_invariant_order(const MmaConfig& config, const Problem& problem,
                                 const Traits& traits) {
  const auto order_of = [](const MmaConfig& each) {
    const AmdKnobs knobs = each.amd.value_or(AmdKnobs{});
    return std::tuple(each.split, each.k, each.widening, knobs.kpack, knobs.matrix_instr_nonkdim);
  };
  const std::vector<MmaConfig> configs = MmaConfig::shortlist(problem, traits);
  return order_of(config) ==
         order_of(*std::ranges::find(configs.rbegin(), configs.rend(), 1, &MmaConfig::split));
}

/// Whether the compiler takes one, even if it makes several of float16 out of it.
bool can_use_fp8_instruction(DType format, const Traits& traits) {
  if (is_real(format)) return false;
  if (is_fnuz(format)) return traits.architecture == "gfx942";
  return traits.capability >= 89 || traits.architecture == "gfx950" || has_wmma(traits);
}

}  // namespace

bool has_fp8_instruction(DType format, const Traits& traits) {
  const bool is_emulated = traits.capability >= 90 && traits.capability < 120;
  return can_use_fp8_instruction(format, traits) && !is_emulated;
}

mma::Instruction instruction_for(DType format, const Traits& traits) {
  if (!can_use_fp8_instruction(format, traits)) return mma::Instruction::fp16;
  return traits.forced_mma.value_or(has_fp8_instruction(format, traits) ? mma::Instruction::fp8
                                                                        : mma::Instruction::fp16);
}

mma::Sums sums_for(mma::Instruction instruction, const Problem& problem) {
  if (problem.is_mx()) return mma::Sums::mx;
  // So long a weight-only sum is too rare for kernels of its own.
  if (problem.scales_along_k() || (problem.is_weight_only() && problem.k > kLongestDirectK)) {
    return mma::Sums::scaled;
  }
  // The FP8 accumulator is short on Ada, and no vendor promises more of another.
  const bool is_enough = instruction == mma::Instruction::fp16 && problem.k <= kLongestDirectK;
  return problem.fast_accum || is_enough ? mma::Sums::direct : mma::Sums::promoted;
}

mma::Tile tile_of(const MmaConfig& config, const Problem& problem, const Traits& traits) {
  return {.rows = config.rows,
          .cols = config.cols,
          .k = config.k,
          .warps_down = config.warps_down,
          .warps_across = config.warps_across,
          .split = config.split,
          .stages = config.stages,
          .widening = config.widening,
          .sums = sums_for(config.instruction(), problem),
          .side = config.amd ? config.amd->matrix_instr_nonkdim : 16,
          .warp_size = traits.warp_size};
}

i64 most_tiles(const MmaConfig& config, const Problem& problem, i64 rows) {
  return problem.most_tiles_down(config.rows, rows) * ceil_div(problem.n, config.cols);
}

std::optional<Obstacle> MmaConfig::kernel_obstacle(const Problem& problem,
                                                   const Traits& traits) const {
  if (problem.is_weight_only() && widening != mma::Widening::block) {
    return Obstacle{Kind::unsuited, "a 16-bit a needs mma=fp16 widen=block"};
  }
  if (instruction() == mma::Instruction::fp8 && !can_use_fp8_instruction(problem.a, traits)) {
    return Obstacle{Kind::unsuited, "this GPU has no FP8 instruction for the format; use mma=fp16"};
  }
  if (is_fp8(problem.out)) {
    return Obstacle{Kind::unsuited, "this FP8 output is written by Hopper's kernel"};
  }
  const mma::Tile tile = tile_of(*this, problem, traits);
  if (const auto found = vendor_obstacle(*this, traits)) return found;
  if (const auto found = shape_obstacle(tile)) return found;
  if (tile.shared_bytes() > (amd ? kAmdSharedBytes : kNvidiaSharedBytes)) {
    return Obstacle{Kind::shared_memory, amd ? "it needs more than 64 KiB of LDS"
                                             : "it needs more than 99 KiB of shared memory"};
  }
  if (registers_needed(*this, problem, tile) >
      registers_allowed(ceil_div(tile.warps(), kSimds), traits)) {
    return Obstacle{Kind::registers, "a warp's part of the tile does not fit in its registers"};
  }
  return std::nullopt;
}

std::optional<Obstacle> occupancy_obstacle(const MmaConfig& config, const Problem& problem,
                                           const Traits& traits) {
  if (!config.amd || config.amd->waves_per_eu == 0) return std::nullopt;
  const int waves = config.amd->waves_per_eu;
  const mma::Tile tile = tile_of(config, problem, traits);
  if (registers_needed(config, problem, tile) > registers_allowed(waves, traits)) {
    return Obstacle{Kind::registers, "waves_per_eu would make it spill"};
  }
  // On gfx12 the SIMDs are those of two compute units, with the LDS of both.
  const int lds_bytes = traits.shared_bytes_per_block * (has_wmma(traits) ? 2 : 1);
  if (ceil_div(waves * kSimds, tile.warps()) * tile.shared_bytes() > lds_bytes) {
    return Obstacle{Kind::shared_memory, "LDS has no room for waves_per_eu waves"};
  }
  return std::nullopt;
}

std::optional<Obstacle> MmaConfig::obstacle(const Problem& problem, const Traits& traits) const {
  if (const auto found = kernel_obstacle(problem, traits)) return found;
  if (problem.is_batch_invariant(traits) && !sums_in_the_invariant_order(*this, problem, traits)) {
    return Obstacle{Kind::unsuited,
                    "batch_invariant needs split=1, and the heuristic's instruction, widen, K "
                    "block, kpack and matrix_instr_nonkdim"};
  }
  if (most_tiles(*this, problem, problem.m) > kMostTiles) {
    return Obstacle{Kind::unsuited, "the output has too many tiles of that size"};
  }
  return std::nullopt;
}

}  // namespace fp8rt::gpu::matmul
