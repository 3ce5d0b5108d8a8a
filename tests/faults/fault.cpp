#include "fault.hpp"

#include <array>
#include <atomic>

namespace fp8rt::test {
namespace {

Fault armed;
std::atomic<bool> is_armed = false;
std::atomic<int64_t> calls_left = 0;
Count counted = Count::every_call;
thread_local int asides = 0;

/// The code and the depth of the stack tell one path of calls from another.
bool is_in_first_two_turns(const void* caller, const void* frame) {
  static std::array<std::atomic<uint8_t>, 1 << 18> turns;
  constexpr uint64_t kMixer = 0x9E3779B97F4A7C15;
  const uint64_t path =
      (reinterpret_cast<uintptr_t>(caller) * kMixer + reinterpret_cast<uintptr_t>(frame)) * kMixer;
  std::atomic<uint8_t>& seen = turns.at(path >> 46);
  return seen < 2 && seen.fetch_add(1) < 2;
}

}  // namespace

void arm(const Fault& fault, int64_t position, Count count) {
  armed = fault;
  counted = count;
  calls_left = position;
  is_armed = true;
}

bool disarm() {
  is_armed = false;
  return calls_left < 0;
}

const Fault* strike(Source source, const void* caller) {
  if (!is_armed || source != armed.source) return nullptr;
  if (calls_left < 0) return armed.lasts ? &armed : nullptr;
  if (counted == Count::two_turns && !is_in_first_two_turns(caller, __builtin_frame_address(0))) {
    return nullptr;
  }
  return calls_left-- == 0 ? &armed : nullptr;
}

Aside::Aside() { ++asides; }
Aside::~Aside() { --asides; }
bool Aside::is_active() { return asides != 0; }

}  // namespace fp8rt::test
