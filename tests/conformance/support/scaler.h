// A scaler of the library beside the oracle's model of it. Each step here is taken by both.
#pragma once

#include "matrix.h"

typedef struct {
  fp8rt_scaler* handle;
  Model model;
} Scaler;

fp8rt_scaler_desc dynamic_desc(fp8rt_dtype format);
fp8rt_scaler_desc delayed_desc(fp8rt_dtype format, int history);
fp8rt_scaler_desc static_desc(fp8rt_dtype format, float scale);

// With every option that applies to `scaling` chosen at random.
fp8rt_scaler_desc random_scaler_desc(fp8rt_scaling scaling, fp8rt_dtype format);

Scaler* new_scaler(fp8rt_scaler_desc desc);
fp8rt_group* new_group(Scaler* const* scalers, int count);

// Downloads the state.
float* read_state(const Scaler* scaler);
void expect_state(const Scaler* scaler);

void update(Scaler* scaler);
void freeze(Scaler* scaler, bool frozen);

typedef struct {
  void* bytes;
  uint64_t size;
} Saved;

Saved save(const Scaler* scaler);

// The arguments of one fp8rt_quantize. All but x may be NULL.
typedef struct {
  const Matrix* x;
  Quantized* out;
  Quantized* out_transposed;
  const Matrix* amax;
  const Matrix* amax_transposed;
  const char* config;
} Quantizing;

void run_quantize(const Scaler* scaler, Quantizing call, const fp8rt_run* run);

// Takes the model through the call, and compares the outputs that the library has written.
void expect_quantized(Scaler* scaler, Quantizing call);

// Both of the above.
void check_quantize(Scaler* scaler, Quantizing call);

// check_quantize into a new, aligned output.
Quantized* quantize(Scaler* scaler, const Matrix* x, fp8rt_block block);

Quantized* new_output(const Scaler* scaler, int64_t rows, int64_t cols, fp8rt_block block);

// Amaxes as a caller might supply them, negative and non-finite ones among them.
Matrix* random_amaxes(int64_t rows, int64_t cols, float magnitude);
