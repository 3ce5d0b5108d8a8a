// Transfers that go straight to shared memory, in the background.
#pragma once

#include "mma/stage.cuh"
#include "sm80/ptx.cuh"

namespace fp8rt::mma {

constexpr bool kTransfersInRegisters = false;
/// With two stages, a late copy would be waited for at once.
constexpr bool kTransfersMaySpread = kStages > 2;
static_assert(kValueBytes == 1 && kStages >= 2, "a copy starts before the stage in use is free");

template <DType Format>
struct CodeTransfer {
  FP8RT_DEVICE void start(const Place& to, Address from, bool wanted) {
    sm80::copy_chunk(to.chunks[0], from, wanted);
  }

  FP8RT_DEVICE void start_part(const Place& to, Address from, int bytes, bool wanted) {
    sm80::copy_part_of_chunk(to.chunks[0], from, bytes, wanted);
  }

  FP8RT_DEVICE void finish(const Place& /*to*/) const {}
};

struct ScaleTransfer {
  FP8RT_DEVICE void start(float* to, Address from, bool wanted) {
    sm80::copy_word(to, from, wanted);
  }

  FP8RT_DEVICE void finish(float* /*to*/) const {}
};

FP8RT_DEVICE void commit_transfers() { sm80::commit_copies(); }

template <int Pending>
FP8RT_DEVICE void wait_for_transfers() {
  sm80::wait_for_copies<Pending>();
}

}  // namespace fp8rt::mma
