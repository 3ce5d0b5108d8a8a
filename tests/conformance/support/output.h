// The outputs of norms and activations. A test first has the library write real values alone, and
// holds those to float64 arithmetic. Every other form of the output must then follow from them.
#pragma once

#include "scaler.h"

enum { kValues = 1, kQuantized = 2, kTransposed = 4 };

typedef struct {
  int parts;  // Of the three above.
  fp8rt_block block;
  fp8rt_scaling scaling;
  fp8rt_dtype format;  // Default: the native e4m3.
  bool random_layouts;
} OutputSpec;

typedef struct {
  Matrix* reference;
  fp8rt_output only_reference;

  Matrix* values;
  Scaler* scaler;
  Quantized *quantized, *transposed;
  fp8rt_output all;
} Output;

// Each of a kernel's ways to write: by rows and by tiles, under every kind of scale.
extern const OutputSpec kOutputSpecs[12];

OutputSpec random_output_spec(void);
Output* new_result_output(const char* name, const Matrix* like, OutputSpec spec, bool is_gradient);

// Gives `output->all`, or with `reference` the other. The output may be NULL.
const fp8rt_output* form_of(const Output* output, bool reference);

// Runs `call` for the references, and then `expect` on them. Then it runs `call` for the rest: in a
// workspace of the planned size, in a graph after the scalers' update, and with delayed ones
// frozen.
typedef struct {
  void* test;
  void (*call)(void* test, bool reference, const fp8rt_run* run);
  void (*expect)(void* test);
  Output* outputs[3];  // Any may be NULL.
} OutputCheck;

void check_outputs(OutputCheck check);

// `error` is allowed before the rounding to the matrix's dtype. A result that is not finite must
// meet another such.
void compare_real(Differences* differences, const Matrix* matrix, int64_t row, int64_t col,
                  double expected, double error);

// With fill_normal's values. The layout is aligned unless it is `random`.
Matrix* new_input(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols, bool random);
void sprinkle_nan_and_infinity(Matrix* matrix);
fp8rt_tensor* tensor_of(const Matrix* matrix);
