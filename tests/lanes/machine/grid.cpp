#include "grid.hpp"

#include <cfenv>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <list>

#include "block.hpp"

/// The compiler binds each `extern __shared__` array to this.
// NOLINTNEXTLINE(misc-use-internal-linkage)
alignas(256) std::array<char, lanes::kMostLdsBytes + 256> lanes_dynamic_lds;

namespace lanes {
namespace {

/// A maximum skips a NaN and a product with zero hides a huge number, so blocks alternate between a
/// byte that makes floats huge and one that makes them NaN.
char poison_for(bool backwards) { return backwards ? '\xFF' : '\x7F'; }

/// A block with its LDS, which is at the one address that the kernel knows only while it runs.
class Resident {
 public:
  Resident(const Launch& launch, unsigned index, bool backwards)
      : launch_(launch),
        block_(*launch.chip, *launch.kernel, launch.params.data(), position_of(launch, index),
               backwards),
        poison_(poison_for(backwards)) {}

  Wait advance() {
    constexpr size_t kGuardBytes = 256;
    const std::span fixed(launch_.module->lds, launch_.module->lds_end);
    const auto dynamic =
        std::span(lanes_dynamic_lds).first(launch_.dynamic_lds_bytes + kGuardBytes);
    if (saved_.empty()) {
      std::ranges::fill(fixed, poison_);
      std::ranges::fill(dynamic, poison_);
    } else {
      std::copy_n(saved_.data(), fixed.size(), fixed.data());
      std::copy_n(saved_.data() + fixed.size(), dynamic.size(), dynamic.data());
    }
    block_.release(Wait::sleep);
    const Wait wait = block_.advance();
    if (std::ranges::any_of(dynamic.last(kGuardBytes),
                            [&](char byte) { return byte != poison_; })) {
      throw Fault("the block wrote past its dynamic LDS");
    }
    if (wait != Wait::ended) {
      saved_.assign(fixed.begin(), fixed.end());
      saved_.insert(saved_.end(), dynamic.begin(), dynamic.end());
    }
    return wait;
  }

 private:
  static Position position_of(const Launch& launch, unsigned index) {
    const auto [x, y, z] = launch.blocks;
    return {0, launch.threads, {index % x, index / x % y, index / x / y}, {x, y, z}};
  }

  const Launch& launch_;
  Block block_;
  char poison_;
  std::vector<char> saved_;
};

void run_together(std::list<Resident>& residents) {
  constexpr int kMostSleeps = 10000;
  for (int sleeps = 0; sleeps < kMostSleeps; ++sleeps) {
    bool have_ended = true;
    for (Resident& resident : residents) have_ended &= resident.advance() == Wait::ended;
    if (have_ended) return;
  }
  throw Fault("it waits for something that never happens");
}

/// Only a cooperative launch promises that two blocks are alive at once, so no other gets that. No
/// order is promised either, so it changes from one launch to the next.
void run_blocks(const Launch& launch, std::list<Resident>& residents) {
  static unsigned launches = 0;
  ++launches;
  const unsigned count = launch.blocks[0] * launch.blocks[1] * launch.blocks[2];
  for (unsigned turn = 0; turn < count; ++turn) {
    const unsigned index = __builtin_parity(launches) != 0 ? turn : count - 1 - turn;
    residents.emplace_back(launch, index, __builtin_parity(launches / 2 ^ index) != 0);
    if (launch.cooperative && turn + 1 < count) continue;
    run_together(residents);
    residents.clear();
  }
}

/// The state of a host thread that a GPU does not share: its rounding, and what a bad access does.
class AsDevice {
 public:
  static inline thread_local sigjmp_buf* on_bad_access = nullptr;

  explicit AsDevice(sigjmp_buf& jump) {
    on_bad_access = &jump;
    std::fegetenv(&host_mode_);
    std::fesetenv(FE_DFL_ENV);
    struct sigaction action{};
    action.sa_handler = [](int) {
      if (on_bad_access == nullptr) std::abort();
      siglongjmp(*on_bad_access, 1);
    };
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, &host_action_);
  }
  AsDevice(const AsDevice&) = delete;
  AsDevice& operator=(const AsDevice&) = delete;

  ~AsDevice() {
    sigaction(SIGSEGV, &host_action_, nullptr);
    std::fesetenv(&host_mode_);
    on_bad_access = nullptr;
  }

 private:
  std::fenv_t host_mode_{};
  struct sigaction host_action_{};
};

}  // namespace

std::string run_grid(const Launch& launch) {
  std::list<Resident> residents;
  sigjmp_buf bad_access;
  const AsDevice device(bad_access);
  try {
    if (sigsetjmp(bad_access, 0) != 0) throw Fault("an access is outside memory, or misaligned");
    run_blocks(launch, residents);
    return "";
  } catch (const Fault& fault) {
    return std::string(launch.kernel->name) + ", block " + std::to_string(lanes_position.block[0]) +
           ", thread " + std::to_string(lanes_position.thread) + ": " + fault.what();
  }
}

}  // namespace lanes
