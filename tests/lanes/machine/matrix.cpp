// MFMA and WMMA. The layouts agree with AMD's matrix instruction calculator, up to an order along K
// that is the same in both operands. Scales make that order matter, so gfx950's scaled MFMA follows
// the register tables of Composable Kernel, to which ../test_layouts.cpp pins it. The hardware's
// rounding is not modelled.
#include <cmath>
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
  bool is_scaled = false;
  uint8_t scale_of_a = 0;
  uint8_t scale_of_b = 0;
};

Operands& operands_of(void* lane) { return *static_cast<Operands*>(lane); }

/// Lane l holds column l % Side of D. The groups of lanes take its rows in turns.
template <int Wave, int Side, class Sum>
void add_column(std::span<void* const> wave, int col, const Sum (&column)[Side]) {
  constexpr int kGroups = Wave / Side;
  constexpr int kRun = Wave == 64 ? 4 : 8;
  for (int group = 0; group < kGroups; ++group) {
    float* sums = operands_of(wave[group * Side + col]).sums;
    for (int i = 0; i < Side / kGroups; ++i) {
      sums[i] =
          static_cast<float>(sums[i] + column[(i / kRun * kGroups + group) * kRun + i % kRun]);
    }
  }
}

/// The sizes are constants because this is where the model spends its time.
template <int Wave, int Side, int PerLane, class Code>
struct Shape {
  static constexpr int kGroups = Wave / Side;
  static constexpr int kDepth = kGroups * PerLane;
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
      add_column<Wave>(wave, col, column);
    }
  }
};

/// V_MFMA_SCALE_F32_16X16X128_F8F6F4 and its 32X32X64, on 8-bit codes.
template <int Side>
struct ScaledShape {
  static constexpr int kBlocks = 64 / Side;
  static constexpr int kDepth = 32 * kBlocks;

  struct Matrix {
    float by_k[kDepth][Side];
    double scales[kBlocks][Side];

    /// Lane l has row l % Side. With g = l / Side, its first four registers start at K = 16 g, and
    /// the others half of K later. Its scale is of K = 32 g and on, whichever lanes hold those.
    Matrix(std::span<void* const> wave, const void* Operands::* registers,
           uint8_t Operands::* scale, Element element) {
      const float* values = values_of(element, running_chip()).data();
      for (int lane = 0; lane < 64; ++lane) {
        const Operands& own = operands_of(wave[lane]);
        const auto* codes = static_cast<const uint8_t*>(own.*registers);
        for (int i = 0; i < 32; ++i) {
          by_k[i / 16 * kDepth / 2 + lane / Side * 16 + i % 16][lane % Side] = values[codes[i]];
        }
        scales[lane / Side][lane % Side] =
            own.*scale == 255 ? std::nan("") : std::ldexp(1.0, own.*scale - 127);
      }
    }
  };

  static void multiply(std::span<void* const> wave, const MatrixInstruction& instruction) {
    const Matrix a(wave, &Operands::a, &Operands::scale_of_a, instruction.a);
    const Matrix b(wave, &Operands::b, &Operands::scale_of_b, instruction.b);
    for (int col = 0; col < Side; ++col) {
      double column[Side]{};
      for (int block = 0; block < kBlocks; ++block) {
        float sums[Side]{};
        for (int k = 32 * block; k < 32 * (block + 1); ++k) {
#pragma omp simd
          for (int row = 0; row < Side; ++row) sums[row] += a.by_k[k][row] * b.by_k[k][col];
        }
        for (int row = 0; row < Side; ++row) {
          column[row] += sums[row] * a.scales[block][row] * b.scales[block][col];
        }
      }
      add_column<64>(wave, col, column);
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
  if (first->is_scaled) {
    const bool is_16 = first->instruction.side == 16;
    (is_16 ? ScaledShape<16>::multiply : ScaledShape<32>::multiply)(wave, first->instruction);
  } else if (wave.size() == 32) {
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

void lanes_multiply_scaled(MatrixInstruction instruction, const void* a, const void* b,
                           unsigned char scale_of_a, unsigned char scale_of_b, void* sums) {
  Operands operands{instruction, a, b, static_cast<float*>(sums), true, scale_of_a, scale_of_b};
  execute_with_wave(execute, &operands);
}

}  // namespace lanes
