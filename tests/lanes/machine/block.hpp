// One workgroup. Each of its waves runs alone as far as a barrier, and each lane alone as far as a
// cross-lane instruction, so that code which counts on any other timing gives wrong results.
#pragma once

#include <span>
#include <stdexcept>
#include <vector>

#include "chip.hpp"
#include "fiber.hpp"
#include "interface.h"

namespace lanes {

/// What no correct kernel does.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Gets the operands of each lane of a wave, with null for a lane that takes no part, and writes
/// the results into them.
using WaveInstruction = void (*)(std::span<void* const> operands);

// For the lane that is running.
const Chip& running_chip();
void execute_with_wave(WaveInstruction instruction, void* operands);

enum class Wait : char { nothing, wave, block, sleep, ended };

struct Lane {
  Fiber fiber;
  Wait wait = Wait::nothing;
  WaveInstruction instruction = nullptr;
  void* operands = nullptr;
};

class Block {
 public:
  Block(const Chip& chip, const Kernel& kernel, const void* params, const Position& position,
        bool backwards);

  /// Runs until the whole block has ended or has a lane asleep.
  Wait advance();
  void release(Wait from);

 private:
  void advance_wave(std::span<Lane> wave);
  bool has(Wait wait) const;

  const Chip& chip_;
  const Kernel& kernel_;
  const void* params_;
  Position position_;
  bool backwards_;  ///< The order of the waves, and of their lanes.
  std::vector<Lane> lanes_;
};

}  // namespace lanes
