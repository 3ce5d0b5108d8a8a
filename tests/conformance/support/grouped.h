// Stacks and grouped rows, with views of each matrix or group that the dense checks take. A view
// shares its source's host copy, and has no tensor.
#pragma once

#include "layer.h"

// ---- Stacks

typedef struct {
  int64_t count;
  Matrix* whole;     // All the matrices, one after another.
  Matrix* matrices;  // Views of it.
  int64_t matrix_stride;
  fp8rt_tensor* tensor;
} Stack;

typedef struct {
  Stack* codes;
  Stack* scales;
  Quantized* matrices;
  fp8rt_tensor* tensor;
} QuantizedStack;

// With an odd offset, a line is left free between the matrices.
Stack* new_stack(const char* name, fp8rt_dtype dtype, int64_t count, int64_t rows, int64_t cols,
                 Layout layout);
QuantizedStack* new_quantized_stack(const char* name, fp8rt_dtype format, int64_t count,
                                    int64_t rows, int64_t cols, fp8rt_block block, Layout layout);

// Each matrix gets another magnitude.
void fill_stack(Stack* stack, float magnitude);

Matrix* rows_of(const Matrix* matrix, int64_t first, int64_t count);
Quantized* transposed_quantized(const Quantized* quantized);

// ---- Groups

typedef struct {
  int64_t rows, count;
  const int32_t* ends;
  const int32_t* counts;  // Or NULL.
} Offsets;

#define ENDS(rows, ...) \
  {rows, COUNT(((int32_t[]){__VA_ARGS__})), (const int32_t[]){__VA_ARGS__}, NULL}

// Routings that every grouped operation is tried on: empty and tiny groups, unused rows, counts,
// and offsets that fall, are negative or pass the last row.
extern const Offsets kOffsets[8];
Offsets random_offsets(int64_t rows, int64_t count);

typedef struct {
  int64_t rows, count;
  int64_t *starts, *sizes;
  Matrix *ends, *counts;
} Groups;

Groups* new_groups(Offsets offsets);
// For as many rows and groups, and with counts exactly if they had them.
void set_offsets(Groups* groups, Offsets offsets);
const fp8rt_tensor* counts_of(const Groups* groups);
bool is_used(const Groups* groups, int64_t row);

// Normal values, of another magnitude in each group. Unused rows get NaN and huge values.
void fill_groups(Matrix* x, const Groups* groups, float magnitude);

Quantized* new_padded(const char* name, fp8rt_dtype format, int64_t features, fp8rt_block block,
                      const Groups* groups, Layout layout);

Quantized* group_of_rows(const Quantized* rows, const Groups* groups, int64_t group);
// With `whole_slots`, the padding after the group too.
Quantized* group_of_padded(const Quantized* padded, const Groups* groups, int64_t group,
                           bool whole_slots);

// Compare a matrix that has been pulled. `before` may be empty, to expect zeros.
void expect_unused_rows(const Matrix* out, const Groups* groups, Grid before);
void expect_zero_or_as_before(const Matrix* out, Grid before);
Grid rows_of_grid(Grid grid, int64_t first, int64_t count);

// ---- The oracle's quantizing, into memory of the host's alone

// `amax` may stand in for a tensor's own.
Quantized* model_matrix(Model* model, Grid x, fp8rt_block block, const float* amax);

// One for each matrix or group, or for its transpose.
Quantized* model_stack(Model* model, const Stack* x, fp8rt_block block, bool transposed);
Quantized* model_groups(Model* model, Grid x, const Groups* groups, fp8rt_block block,
                        bool transposed);

// These pull their first argument.
void expect_stack(QuantizedStack* stack, const Quantized* expected);
void expect_rows(Quantized* rows, const Groups* groups, const Quantized* expected);
void expect_padded(Quantized* padded, const Groups* groups, const Quantized* expected);
