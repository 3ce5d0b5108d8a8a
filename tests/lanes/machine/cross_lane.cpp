// The instructions by which a lane reads another lane's register.
#include <optional>

#include "block.hpp"

namespace lanes {
namespace {

struct Read {
  int value;
  int source;
  std::optional<int> result;  ///< Nothing if the source takes no part.
};

constexpr int kFirstActive = -1;
constexpr int kNoSource = -2;

void read_lanes(std::span<void* const> operands) {
  const auto first = std::ranges::find_if(operands, [](void* lane) { return lane != nullptr; });
  for (void* lane : operands) {
    auto* read = static_cast<Read*>(lane);
    if (read == nullptr || read->source == kNoSource) continue;
    void* source = read->source == kFirstActive ? *first : operands[read->source % operands.size()];
    if (source != nullptr) read->result = static_cast<Read*>(source)->value;
  }
}

std::optional<int> read_lane(int value, int source) {
  Read read{value, source};
  execute_with_wave(read_lanes, &read);
  return read.result;
}

/// The patterns that work within a row of 16 lanes, which every chip has.
std::optional<int> dpp_source(int lane, int control) {
  const int row = lane & ~15;
  const int place = lane & 15;
  const int count = control & 15;
  if (control < 0x100) return (lane & ~3) | (control >> 2 * (lane & 3) & 3);
  if (control == 0x140) return lane ^ 15;
  if (control == 0x141) return lane ^ 7;
  if (control >> 4 == 0x10) return place + count < 16 ? lane + count : kNoSource;
  if (control >> 4 == 0x11) return place >= count ? lane - count : kNoSource;
  if (control >> 4 == 0x12) return row | ((place - count) & 15);
  return std::nullopt;
}

}  // namespace

void lanes_wave_barrier() {
  execute_with_wave([](std::span<void* const>) {}, nullptr);
}

int lanes_bpermute(int address, int value) {
  return read_lane(value, address >> 2 & 63).value_or(0);
}

int lanes_readlane(int value, int lane) {
  constexpr int kStaleRegister = 0x7F7F7F7F;
  return read_lane(value, lane & 63).value_or(kStaleRegister);
}

int lanes_readfirstlane(int value) { return read_lane(value, kFirstActive).value_or(value); }

int lanes_dpp(int old, int value, int control, int row_mask, int bank_mask, bool zero_if_absent) {
  const int lane = static_cast<int>(lanes_position.thread) % running_chip().wave_size;
  const std::optional<int> source = dpp_source(lane, control);
  if (!source) {
    execute_with_wave(
        [](std::span<void* const>) { throw Fault("that DPP pattern is not modelled"); }, nullptr);
  }
  const std::optional<int> result = read_lane(value, *source);
  const bool writes = (row_mask >> lane / 16 & bank_mask >> lane / 4 % 4 & 1) != 0;
  return writes ? result.value_or(zero_if_absent ? 0 : old) : old;
}

}  // namespace lanes
