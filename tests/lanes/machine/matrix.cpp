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

constexpr int kMostDepth = 32;

/// Lane l holds row l % side of A, or that column of B, at a run of K that depends on l / side.
template <int Side>
void gather(std::span<void* const> wave, const void* Operands::* registers, Element element,
            int per_lane, float (&matrix)[kMostDepth][Side]) {
  const float* values = values_of(element, running_chip()).data();
  for (size_t lane = 0; lane < wave.size(); ++lane) {
    const void* held = static_cast<Operands*>(wave[lane])->*registers;
    for (int i = 0; i < per_lane; ++i) {
      const unsigned code = element < Element::f16 ? static_cast<const uint8_t*>(held)[i]
                                                   : static_cast<const uint16_t*>(held)[i];
      matrix[lane / Side * per_lane + i][lane % Side] = values[code];
    }
  }
}

/// Lane l holds column l % side of D. The groups of lanes take its rows in turns of `run`.
template <int Side>
void multiply(std::span<void* const> wave, const MatrixInstruction& instruction) {
  float a[kMostDepth][Side];
  float b[kMostDepth][Side];
  gather(wave, &Operands::a, instruction.a, instruction.per_lane, a);
  gather(wave, &Operands::b, instruction.b, instruction.per_lane, b);
  const int groups = static_cast<int>(wave.size()) / Side;
  const int run = wave.size() == 64 ? 4 : 8;
  for (int row = 0; row < Side; ++row) {
    float product[Side] = {};
    for (int k = 0; k < groups * instruction.per_lane; ++k) {
      for (int col = 0; col < Side; ++col) product[col] += a[k][row] * b[k][col];
    }
    const int group = row / run % groups;
    const int element = row / run / groups * run + row % run;
    for (int col = 0; col < Side; ++col) {
      static_cast<Operands*>(wave[group * Side + col])->sums[element] += product[col];
    }
  }
}

void execute(std::span<void* const> wave) {
  const auto* first = static_cast<Operands*>(wave[0]);
  for (void* lane : wave) {
    if (lane == nullptr || static_cast<Operands*>(lane)->instruction != first->instruction) {
      throw Fault("only part of a wave reached a matrix instruction");
    }
  }
  if (first->instruction.side == 16) {
    multiply<16>(wave, first->instruction);
  } else {
    multiply<32>(wave, first->instruction);
  }
}

}  // namespace

void lanes_multiply(MatrixInstruction instruction, const void* a, const void* b, void* sums) {
  Operands operands{instruction, a, b, static_cast<float*>(sums)};
  execute_with_wave(execute, &operands);
}

}  // namespace lanes
