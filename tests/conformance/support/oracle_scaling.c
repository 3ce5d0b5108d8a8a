#include <math.h>
#include <string.h>

#include "oracle.h"

// A block's rows and columns. 0 is the whole dimension.
static const int64_t kHeight[] = {0, 1, 0, 1, 128, 128, 1, 32};
static const int64_t kWidth[] = {0, 0, 1, 128, 1, 128, 32, 1};

static int64_t count_blocks(int64_t length, int64_t size) {
  return length == 0 ? 1 : (size + length - 1) / length;
}

static int64_t find_block(int64_t length, int64_t index) {
  if (length == 0) return 0;
  if (length == 1) return index;
  return length == 32 ? index / 32 : index / 128;
}

int64_t blocks_down(fp8rt_block block, int64_t rows) { return count_blocks(kHeight[block], rows); }
int64_t blocks_across(fp8rt_block block, int64_t cols) { return count_blocks(kWidth[block], cols); }
int64_t block_of_row(fp8rt_block block, int64_t row) { return find_block(kHeight[block], row); }
int64_t block_of_col(fp8rt_block block, int64_t col) { return find_block(kWidth[block], col); }

fp8rt_block transposed_block(fp8rt_block block) {
  fp8rt_block other = 0;
  while (kHeight[other] != kWidth[block] || kWidth[other] != kHeight[block]) ++other;
  return other;
}

bool is_mx(fp8rt_block block) { return block == FP8RT_BLOCK_1X32 || block == FP8RT_BLOCK_32X1; }

static float* entry_for(Grid per_block, fp8rt_block block, int64_t row, int64_t col) {
  return &per_block.at[block_of_row(block, row) * per_block.cols + block_of_col(block, col)];
}

void oracle_amax(Grid x, fp8rt_block block, Grid amaxes) {
  for (int64_t i = 0; i < amaxes.rows * amaxes.cols; ++i) amaxes.at[i] = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t col = 0; col < x.cols; ++col) {
      const float magnitude = fabsf(x.at[row * x.cols + col]);
      float* amax = entry_for(amaxes, block, row, col);
      if (isfinite(magnitude) && magnitude > *amax) *amax = magnitude;
    }
  }
}

static float usable(float amax) { return isfinite(amax) && amax > 0 ? amax : 0; }

// The amax that the history stands for, which is 0 until the scaler is seeded.
static float remembered(const Model* model) {
  const bool newest_only = model->desc.algorithm == FP8RT_ALGORITHM_MOST_RECENT;
  float amax = 0;
  for (int i = 0; i < (newest_only ? 1 : model->desc.history); ++i) {
    amax = fmaxf(amax, model->history[i]);
  }
  return amax;
}

static float multiplier_for(const fp8rt_scaler_desc* desc, float amax) {
  if (desc->scaling == FP8RT_SCALING_STATIC) return 1 / desc->scale;
  if (amax == 0) return 1;
  const float quotient = ldexpf(largest_value(desc->format), -desc->margin) / amax;
  const float held = fminf(fmaxf(quotient, 0x1p-126F), 0x1p126F);
  return desc->power_of_two ? ldexpf(1, ilogbf(held)) : held;
}

static uint8_t code_for(const fp8rt_scaler_desc* desc, float x, float multiplier) {
  const float scaled = x * multiplier;
  const bool shows_overflow =
      desc->overflow == FP8RT_OVERFLOW_NAN && fabsf(scaled) > largest_value(desc->format);
  return (uint8_t)encode(desc->format, !isfinite(x) || shows_overflow ? NAN : scaled);
}

static void quantize_mx(const fp8rt_scaler_desc* desc, Grid x, fp8rt_block block, Grid amaxes,
                        uint8_t* codes, Grid scales) {
  const double largest = largest_value(desc->format);
  for (int64_t i = 0; i < scales.rows * scales.cols; ++i) {
    double scale = 0x1p-127;
    while (largest * scale < usable(amaxes.at[i])) scale *= 2;
    scales.at[i] = (float)scale;
  }
  for (int64_t i = 0; i < x.rows * x.cols; ++i) {
    const float scale = *entry_for(scales, block, i / x.cols, i % x.cols);
    codes[i] = code_for(desc, x.at[i], scale == 0x1p-127F ? 1 : 1 / scale);
  }
}

void model_quantize(Model* model, Grid x, fp8rt_block block, Grid amaxes, uint8_t* codes,
                    Grid scales) {
  const fp8rt_scaler_desc* desc = &model->desc;
  if (is_mx(block)) {
    quantize_mx(desc, x, block, amaxes, codes, scales);
    return;
  }
  const float known = remembered(model);
  const int64_t blocks = scales.rows * scales.cols;

  const Grid multipliers = scales;  // Inverted in place below.
  for (int64_t i = 0; i < blocks; ++i) {
    multipliers.at[i] = multiplier_for(desc, known != 0 ? known : usable(amaxes.at[i]));
  }
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t col = 0; col < x.cols; ++col) {
      const int64_t i = row * x.cols + col;
      codes[i] = code_for(desc, x.at[i], *entry_for(multipliers, block, row, col));
    }
  }
  for (int64_t i = 0; i < blocks; ++i) {
    scales.at[i] = desc->scaling == FP8RT_SCALING_STATIC ? desc->scale : 1 / multipliers.at[i];
    model_observe(model, amaxes.at[i]);
  }
}

static bool records(const Model* model) {
  return model->desc.scaling == FP8RT_SCALING_DELAYED && !model->frozen;
}

void model_observe(Model* model, float amax) {
  if (records(model)) model->pending = fmaxf(model->pending, usable(amax));
}

void model_update(Model* model, float amax) {
  if (!records(model)) return;
  if (usable(amax) != 0) {
    memmove(model->history + 1, model->history, (size_t)(model->desc.history - 1) * sizeof(float));
    model->history[0] = amax;
  }
  model->pending = 0;
}

void model_reset(Model* model) {
  for (int i = 0; i < model->desc.history; ++i) model->history[i] = 0;
  model->pending = 0;
}

void model_state(const Model* model, float* state) {
  const float known = remembered(model);
  const float multiplier = known != 0 ? multiplier_for(&model->desc, known) : 0;
  state[FP8RT_STATE_SCALE] = known != 0 ? 1 / multiplier : model->desc.scale;
  state[FP8RT_STATE_MULTIPLIER] = multiplier;
  state[FP8RT_STATE_PENDING] = model->pending;
  state[FP8RT_STATE_FROZEN] = model->frozen;
  for (int i = 0; i < model->desc.history; ++i) state[FP8RT_STATE_HISTORY + i] = model->history[i];
}
