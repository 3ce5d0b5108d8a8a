// Runs one launch on the calling thread. Only one may run at a time.
#pragma once

#include <string>
#include <vector>

#include "chip.hpp"
#include "interface.h"

namespace lanes {

struct Launch {
  const Chip* chip;
  const Module* module;
  const Kernel* kernel;
  std::vector<char> params;
  std::array<unsigned, 3> blocks;
  unsigned threads;
  unsigned dynamic_lds_bytes;
  bool cooperative;
};

/// Gives "", or what the kernel did wrong and where.
std::string run_grid(const Launch& launch);

}  // namespace lanes
