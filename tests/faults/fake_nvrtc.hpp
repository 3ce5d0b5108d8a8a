// The state of a stand-in for NVRTC, which takes no time and fails on request.
#pragma once

#include <atomic>

namespace fp8rt::test {

struct FakeNvrtc {
  /// Asked before each call. It gives the call's error, or 0.
  int (*failure)(bool is_about_a_program) = nullptr;
  std::atomic<int> live_programs = 0;
};

extern "C" FakeNvrtc* fake_nvrtc();

}  // namespace fp8rt::test
