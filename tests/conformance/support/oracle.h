// docs/numerics.md in the plainest C. It shares no code with the library, and needs none to run.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "fp8rt.h"

// ---- Numbers. An element of any dtype travels as its bits, in a uint32_t.

// Fills the tables of values. Call it once, before anything else here.
void oracle_initialize(void);

int size_of(fp8rt_dtype dtype);
bool is_fp8(fp8rt_dtype dtype);
float largest_value(fp8rt_dtype format);
uint32_t nan_code(fp8rt_dtype format);

float decode(fp8rt_dtype dtype, uint32_t bits);

// Rounds to nearest even. An FP8 format saturates, and the others overflow to infinity. e8m0 rounds
// down, and takes only what lies in its range.
uint32_t encode(fp8rt_dtype dtype, float value);

// The gap between the dtype's two values on either side of `value`.
double spacing_at(fp8rt_dtype dtype, double value);

typedef struct {
  double value, slope;
} Point;

Point oracle_activation(fp8rt_activation activation, double x);

// ---- Blocks

// Dense and row-major.
typedef struct {
  int64_t rows, cols;
  float* at;
} Grid;

int64_t blocks_down(fp8rt_block block, int64_t rows);
int64_t blocks_across(fp8rt_block block, int64_t cols);
int64_t block_of_row(fp8rt_block block, int64_t row);
int64_t block_of_col(fp8rt_block block, int64_t col);
fp8rt_block transposed_block(fp8rt_block block);
bool is_mx(fp8rt_block block);

void oracle_amax(Grid x, fp8rt_block block, Grid amaxes);

// ---- Scalers

typedef struct {
  fp8rt_scaler_desc desc;  // With its defaults filled in.
  float* history;
  float pending;
  bool frozen;
} Model;

// `amaxes` are x's own or the caller's, and have the shape of `scales`.
void model_quantize(Model* model, Grid x, fp8rt_block block, Grid amaxes, uint8_t* codes,
                    Grid scales);
void model_observe(Model* model, float amax);

// `amax` is the pending one or the caller's.
void model_update(Model* model, float amax);
void model_reset(Model* model);

// Writes the FP8RT_STATE_HISTORY + history values that the scaler's state must hold.
void model_state(const Model* model, float* state);
