// MFMA and WMMA. The layouts agree with AMD's matrix instruction calculator, up to an order along K
// that is the same in both operands. The hardware's rounding is not modelled: sums are float32.
#include <cstdint>

#include "block.hpp"
#include "numbers.hpp"

namespace lanes {
namespace {

struct Operands {
  MatrixInstruction instruction;
  const void* a;
  const void* b;
  float* sums;
};

/// The sizes are constants because this is where the model spends its time.
template <int Wave, int Side, int PerLane, class Code>
struct Shape {
  static constexpr int kGroups = Wave / Side;
  static constexpr int kDepth = kGroups * PerLane;
  static constexpr int kRun = Wave == 64 ? 4 : 8;
  using Row = float[Side];

  /// Lane l holds row l % Side of A, or that column of B, at a run of K that depends on l / Side.
  static void gather(std::span<void* const> wave, const void* Operands::* registers,
                     Element element, Row (&by_k)[kDepth]) {
    const float* values = values_of(element, running_chip()).data();
    for (int lane = 0; lane < Wave; ++lane) {
      const auto* codes = static_cast<const Code*>(static_cast<Operands*>(wave[lane])->*registers);
      for (int i = 0; i < PerLane; ++i)
        by_k[lane / Side * PerLane + i][lane % Side] = values[codes[i]];
    }
  }

  /// Lane l holds column l % Side of D. The groups of lanes take its rows in turns of kRun.
  static void multiply(std::span<void* const> wave, const MatrixInstruction& instruction) {
    Row a[kDepth];
    Row b[kDepth];
    gather(wave, &Operands::a, instruction.a, a);
    gather(wave, &Operands::b, instruction.b, b);
    for (int col = 0; col < Side; ++col) {
      Row column{};
      for (int k = 0; k < kDepth; ++k) {
#pragma omp simd
        for (int row = 0; row < Side; ++row) column[row] += a[k][row] * b[k][col];
      }
      for (int group = 0; group < kGroups; ++group) {
        float* sums = static_cast<Operands*>(wave[group * Side + col])->sums;
        for (int i = 0; i < Side / kGroups; ++i) {
          sums[i] += column[(i / kRun * kGroups + group) * kRun + i % kRun];
        }
      }
    }
  }
};

template <int Wave, int Side>
void multiply(std::span<void* const> wave, const MatrixInstruction& instruction) {
  if (instruction.a < Element::f16) {
    Shape<Wave, Side, 8, uint8_t>::multiply(wave, instruction);
  } else {
    Shape<Wave, Side, Wave == 64 ? 4 : 8, uint16_t>::multiply(wave, instruction);
  }
}

void execute(std::span<void* const> wave) {
  const auto* first = static_cast<Operands*>(wave[0]);
  for (void* lane : wave) {
    if (lane == nullptr || static_cast<Operands*>(lane)->instruction != first->instruction) {
      throw Fault("only part of a wave reached a matrix instruction");
    }
  }
  if (wave.size() == 32) {
    multiply<32, 16>(wave, first->instruction);
  } else if (first->instruction.side == 16) {
    multiply<64, 16>(wave, first->instruction);
  } else {
    multiply<64, 32>(wave, first->instruction);
  }
}

}  // namespace

void lanes_multiply(MatrixInstruction instruction, const void* a, const void* b, void* sums) {
  Operands operands{instruction, a, b, static_cast<float*>(sums)};
  execute_with_wave(execute, &operands);
}

}  // namespace lanes
