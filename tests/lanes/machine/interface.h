// What a kernel that was compiled for the host and the emulator know of each other.
#pragma once

namespace lanes {

/// Of the work-item that is running.
struct Position {
  unsigned thread;
  unsigned threads;
  unsigned block[3];
  unsigned blocks[3];
};

struct Kernel {
  const char* name;
  void (*run)(const void* params);
  unsigned long params_bytes;
};

struct Module {
  const char* architecture;
  const Kernel* kernels;
  const Kernel* kernels_end;
  char* lds;  ///< All its __shared__ variables.
  char* lds_end;
};

/// fp8 and bf8 are e4m3 and e5m2, in the family of the chip.
enum class Element : int { fp8, bf8, f16, bf16 };

/// D = A B + C for square C and D.
struct MatrixInstruction {
  int side;
  Element a;
  Element b;

  bool operator==(const MatrixInstruction&) const = default;
};

extern "C" {

extern Position lanes_position;

void lanes_block_barrier();
void lanes_wave_barrier();
void lanes_sleep();

int lanes_bpermute(int address, int value);
int lanes_readlane(int value, int lane);
int lanes_readfirstlane(int value);
int lanes_dpp(int old, int value, int control, int row_mask, int bank_mask, bool zero_if_absent);
void lanes_multiply(MatrixInstruction instruction, const void* a, const void* b, void* sums);
/// The operands have 32 codes, and the scales are e8m0.
void lanes_multiply_scaled(MatrixInstruction instruction, const void* a, const void* b,
                           unsigned char scale_of_a, unsigned char scale_of_b, void* sums);

unsigned lanes_encode(Element element, float value);
}

}  // namespace lanes
