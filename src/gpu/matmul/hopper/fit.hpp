// What follows from a configuration and a problem: the tile, the grid, shared memory and the time.
#pragma once

#include <cmath>

#include "gpu/matmul/hopper/config.hpp"
#include "sm90/matmul.h"

namespace fp8rt::gpu::matmul {

sm90::Epilogue epilogue_of(const Problem& problem);
sm90::Tile tile_of(const HopperConfig& config, const Problem& problem);

/// How clusters cover the output.
struct Grid {
  i64 lhs_rows;
  i64 rhs_rows;
  i64 down;
  i64 across;
  i64 blocks;  ///< If each took a single tile. With groups, the most that any offsets can give.
};

Grid grid_of(const HopperConfig& config, const Problem& problem);

/// Such a kernel is right but slow: it runs if it is pinned or stored, and is never offered.
bool spills_in_epilogue(const HopperConfig& config, const Problem& problem);

struct SharedMemory {
  sm90::Layout layout;
  int bytes;
};

/// With as many of the configuration's stages as fit in a block's shared memory, or else with two.
/// `beside_another` leaves room for a second block on the multiprocessor.
SharedMemory lay_out(const HopperConfig& config, const Problem& problem, const Traits& traits,
                     bool beside_another = false);

/// Whether a second block fits beside one of these, so that the next kernel can start early.
bool leaves_room_for_another(const HopperConfig& config, const Problem& problem,
                             const Traits& traits);

/// The longest of times that overlap, and a little more where they are close.
template <class... Times>
double overlapped(Times... times) {
  const auto eighth_power = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt((eighth_power(times) + ...))));
}

/// In microseconds, well enough to rank it among the others. Nothing stands in the configuration's
/// way, and its stages are spelled out.
double estimated_time(const HopperConfig& config, const Problem& problem, const Traits& traits);
double estimated_grouped_time(const HopperConfig& config, const Problem& problem,
                              const Traits& traits);

/// Whether reading the operands once takes longer than multiplying them.
bool is_memory_bound(const Problem& problem);

/// Whether the heuristic and the default space consider one of `kernel_shapes` for the problem.
bool is_likely_kernel(const HopperConfig& shape, const Problem& problem);

/// The kernels that a space draws on, as configurations whose arguments are left at their defaults.
/// Some cannot work for a given problem.
std::span<const HopperConfig> kernel_shapes(Space space);
std::vector<HopperConfig> grouped_shapes(const Problem& problem, Space space);

}  // namespace fp8rt::gpu::matmul
