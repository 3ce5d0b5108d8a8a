#include "block.hpp"

namespace lanes {
namespace {

struct Running {
  const Chip* chip;
  const Kernel* kernel;
  const void* params;
  Lane* lane;
} running;

void wait_for(Wait what) {
  running.lane->wait = what;
  running.lane->fiber.suspend();
}

void run_lane() {
  running.kernel->run(running.params);
  wait_for(Wait::ended);
}

/// False if no lane waits for its wave.
bool execute_instruction(std::span<Lane> wave) {
  std::array<void*, 64> operands{};
  WaveInstruction instruction = nullptr;
  for (size_t index = 0; index < wave.size(); ++index) {
    Lane& lane = wave[index];
    if (lane.wait != Wait::wave) continue;
    if (instruction != nullptr && instruction != lane.instruction) {
      throw Fault("the lanes of a wave are at different cross-lane instructions");
    }
    instruction = lane.instruction;
    operands[index] = lane.operands;
    lane.wait = Wait::nothing;
  }
  if (instruction == nullptr) return false;
  instruction(std::span(operands).first(running.chip->wave_size));
  return true;
}

}  // namespace

Position lanes_position;

void lanes_block_barrier() { wait_for(Wait::block); }
void lanes_sleep() { wait_for(Wait::sleep); }

const Chip& running_chip() { return *running.chip; }

void execute_with_wave(WaveInstruction instruction, void* operands) {
  running.lane->instruction = instruction;
  running.lane->operands = operands;
  wait_for(Wait::wave);
}

Block::Block(const Chip& chip, const Kernel& kernel, const void* params, const Position& position,
             bool backwards)
    : chip_(chip),
      kernel_(kernel),
      params_(params),
      position_(position),
      backwards_(backwards),
      lanes_(position.threads) {}

Wait Block::advance() {
  running = {&chip_, &kernel_, params_};
  lanes_position = position_;
  const auto size = static_cast<size_t>(chip_.wave_size);
  const size_t waves = (lanes_.size() + size - 1) / size;
  while (true) {
    for (size_t turn = 0; turn < waves; ++turn) {
      const size_t first = (backwards_ ? waves - 1 - turn : turn) * size;
      advance_wave(std::span(lanes_).subspan(first, std::min(size, lanes_.size() - first)));
    }
    if (has(Wait::sleep)) return Wait::sleep;
    if (!has(Wait::block)) return Wait::ended;
    release(Wait::block);
  }
}

void Block::release(Wait from) {
  for (Lane& lane : lanes_) {
    if (lane.wait == from) lane.wait = Wait::nothing;
  }
}

void Block::advance_wave(std::span<Lane> wave) {
  bool has_sleeper = false;
  do {
    for (size_t turn = 0; turn < wave.size(); ++turn) {
      Lane& lane = wave[backwards_ ? wave.size() - 1 - turn : turn];
      if (lane.wait != Wait::nothing) continue;
      running.lane = &lane;
      lanes_position.thread = static_cast<unsigned>(&lane - lanes_.data());
      if (!lane.fiber.is_started()) lane.fiber.start(run_lane);
      lane.fiber.resume();
      if (lane.wait == Wait::ended) lane.fiber.stop();
      has_sleeper = has_sleeper || lane.wait == Wait::sleep;
    }
  } while (!has_sleeper && execute_instruction(wave));
}

bool Block::has(Wait wait) const {
  return std::ranges::find(lanes_, wait, &Lane::wait) != lanes_.end();
}

}  // namespace lanes
