// Runs a kernel's source on the host: a block at a time, whose threads take turns at each barrier.
#pragma once

#include <functional>

namespace fp8rt::test {

struct Index {
  unsigned x = 0;
  unsigned y = 0;
  unsigned z = 0;
};

struct Grid {
  Index blocks;
  unsigned threads = 0;
};

/// Of the thread that is running.
struct Position {
  Index thread;
  Index block;
  Index threads;
  Index blocks;
};

extern Position position;

void run_grid(const Grid& grid, const std::function<void()>& kernel);
/// Far quicker, for a kernel that never waits for its block.
void run_grid_without_barriers(const Grid& grid, const std::function<void()>& kernel);

void wait_for_block();

}  // namespace fp8rt::test
