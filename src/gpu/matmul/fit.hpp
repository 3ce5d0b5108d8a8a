// Whether a configuration can run a problem, and how it then divides shared memory.
#pragma once

#include <optional>

#include "gpu/matmul/config.hpp"
#include "gpu/matmul/obstacle.hpp"
#include "gpu/matmul/problem.hpp"
#include "gpu/traits.hpp"
#include "sm90/matmul.h"

namespace fp8rt::gpu::matmul {

sm90::Tile tile_of(const Config& config, const Problem& problem);

/// How clusters cover the output.
struct Grid {
  i64 lhs_rows;
  i64 rhs_rows;
  i64 down;
  i64 across;
  i64 blocks;  ///< If each took a single tile.
};

Grid grid_of(const Config& config, const Problem& problem);

/// What stands in the way of the kernel itself, whatever the sizes and the GPU.
std::optional<Obstacle> kernel_obstacle(const Config& config, const Problem& problem);
std::optional<Obstacle> obstacle(const Config& config, const Problem& problem,
                                 const Traits& traits);

struct SharedMemory {
  sm90::Layout layout;
  int bytes;
};

/// With as many of the configuration's stages as fit in `budget` bytes, or else with two.
SharedMemory lay_out(const Config& config, const Problem& problem, int budget);

/// What each of two blocks on one multiprocessor can have.
int half_of_shared_memory(const Traits& traits);

/// Whether a second block fits beside one of these, so that the next kernel can start early.
bool leaves_room_for_another(const Config& config, const Problem& problem, const Traits& traits);

}  // namespace fp8rt::gpu::matmul
