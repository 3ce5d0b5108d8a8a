#include "grouped.h"

#include <inttypes.h>
#include <math.h>

enum { kSlot = 128 };

// ---- Stacks

Matrix* rows_of(const Matrix* matrix, int64_t first, int64_t count) {
  const int64_t bytes = first * matrix->row_stride * size_of(matrix->dtype);
  Matrix* view = allocate(1, sizeof *view);
  *view = *matrix;
  view->rows = count;
  view->origin += bytes;
  view->address += (uint64_t)bytes;
  view->tensor = NULL;
  return view;
}

static Matrix* transposed_view_of(const Matrix* matrix) {
  Matrix* view = allocate(1, sizeof *view);
  *view = transposed_matrix(matrix);
  return view;
}

static Matrix* cols_of(const Matrix* matrix, int64_t first, int64_t count) {
  return transposed_view_of(rows_of(transposed_view_of(matrix), first, count));
}

static Quantized* quantized_of(Matrix* codes, Matrix* scales, fp8rt_block block) {
  Quantized* quantized = allocate(1, sizeof *quantized);
  *quantized = (Quantized){codes, scales, block};
  return quantized;
}

Quantized* transposed_quantized(const Quantized* quantized) {
  return quantized_of(transposed_view_of(quantized->codes), transposed_view_of(quantized->scales),
                      transposed_block(quantized->block));
}

static fp8rt_tensor_desc strided_desc(const Matrix* codes, const Matrix* scales,
                                      fp8rt_block block) {
  fp8rt_tensor_desc desc = SIZED(fp8rt_tensor_desc, codes->dtype, codes->rows, codes->cols,
                                 FP8RT_LAYOUT_BROADCAST, .row_stride = codes->row_stride,
                                 .col_stride = codes->col_stride, .address = codes->address);
  if (!scales) return desc;
  desc.block = block;
  desc.scales_layout = FP8RT_LAYOUT_BROADCAST;
  desc.scales_row_stride = scales->row_stride;
  desc.scales_col_stride = scales->col_stride;
  desc.scales_address = scales->address;
  return desc;
}

Stack* new_stack(const char* name, fp8rt_dtype dtype, int64_t count, int64_t rows, int64_t cols,
                 Layout layout) {
  const int64_t period = (layout.by_columns ? cols : rows) + layout.offset % 2;
  Stack* stack = allocate(1, sizeof *stack);
  stack->count = count;
  stack->whole = layout.by_columns ? new_matrix(name, dtype, rows, count * period, layout)
                                   : new_matrix(name, dtype, count * period, cols, layout);
  stack->matrix_stride =
      period * (layout.by_columns ? stack->whole->col_stride : stack->whole->row_stride);
  stack->matrices = allocate(count, sizeof(Matrix));
  for (int64_t g = 0; g < count; ++g) {
    stack->matrices[g] = layout.by_columns ? *cols_of(stack->whole, g * period, cols)
                                           : *rows_of(stack->whole, g * period, rows);
  }
  if (is_fp8(dtype)) return stack;
  fp8rt_tensor_desc desc = strided_desc(stack->matrices, NULL, 0);
  desc.matrices = count;
  desc.matrix_stride = stack->matrix_stride;
  stack->tensor = wrap_tensor(desc);
  return stack;
}

QuantizedStack* new_quantized_stack(const char* name, fp8rt_dtype format, int64_t count,
                                    int64_t rows, int64_t cols, fp8rt_block block, Layout layout) {
  note("%s is a stack of %" PRId64 " with %s blocks", name, count, block_name(block));
  QuantizedStack* stack = allocate(1, sizeof *stack);
  stack->codes = new_stack(name, format, count, rows, cols, layout);
  stack->scales = new_stack("a stack's scales", FP8RT_FLOAT32, count, blocks_down(block, rows),
                            blocks_across(block, cols), layout);
  stack->matrices = allocate(count, sizeof(Quantized));
  for (int64_t g = 0; g < count; ++g) {
    stack->matrices[g] =
        (Quantized){&stack->codes->matrices[g], &stack->scales->matrices[g], block};
  }
  fp8rt_tensor_desc desc = strided_desc(stack->codes->matrices, stack->scales->matrices, block);
  desc.matrices = count;
  desc.matrix_stride = stack->codes->matrix_stride;
  desc.scales_matrix_stride = stack->scales->matrix_stride;
  stack->tensor = wrap_tensor(desc);
  return stack;
}

static void set_normal(Matrix* matrix, int64_t index, float magnitude) {
  FOR_EACH_ELEMENT(matrix, row, col) {
    const float variation = (float)((2 + index % 3) * (1 + row % 7) * (1 + col % 5)) / 36;
    set(matrix, row, col, random_normal() * variation * magnitude);
  }
}

void fill_stack(Stack* stack, float magnitude) {
  for (int64_t g = 0; g < stack->count; ++g) set_normal(&stack->matrices[g], g, magnitude);
  push(stack->whole);
}

// ---- Groups

const Offsets kOffsets[8] = {
    ENDS(154, 1, 8, 25, 154),
    ENDS(135, 5, 5, 135, 135),
    ENDS(300, 128, 256, 270),
    ENDS(40, 0, 0, 0),
    ENDS(0, 0, 0),
    ENDS(33, 33),
    ENDS(230, -5, 100, 40, INT32_MIN, INT32_MAX, 7),
    {320, 4, (const int32_t[]){64, 128, 272, 400}, (const int32_t[]){3, -1, 130, INT32_MAX}},
};

Offsets random_offsets(int64_t rows, int64_t count) {
  int32_t* ends = allocate(count, sizeof *ends);
  int32_t* counts = allocate(count, sizeof *counts);
  int64_t end = 0;
  for (int64_t g = 0; g < count; ++g) {
    counts[g] = one_in(4) ? 0 : (int32_t)random_between(1, 1 + 3 * rows / count);
    ends[g] = (int32_t)(end += counts[g]);
    if (one_in(2)) counts[g] = (int32_t)random_between(0, counts[g]);
  }
  return (Offsets){rows, count, ends, one_in(3) ? counts : NULL};
}

static int64_t clamped(int64_t value, int64_t low, int64_t high) {
  if (value > high) return high;
  return value < low ? low : value;
}

Groups* new_groups(Offsets offsets) {
  const Layout row = {kDense, .offset = 1};
  Groups* groups = allocate(1, sizeof *groups);
  *groups =
      (Groups){offsets.rows,
               offsets.count,
               allocate(offsets.count, sizeof(int64_t)),
               allocate(offsets.count, sizeof(int64_t)),
               new_matrix("ends", FP8RT_INT32, 1, offsets.count, row),
               offsets.counts ? new_matrix("counts", FP8RT_INT32, 1, offsets.count, row) : NULL};
  set_offsets(groups, offsets);
  return groups;
}

void set_offsets(Groups* groups, Offsets offsets) {
  int64_t start = 0;
  for (int64_t g = 0; g < groups->count; ++g) {
    const int64_t end = clamped(offsets.ends[g], start, groups->rows);
    groups->starts[g] = start;
    groups->sizes[g] = groups->counts ? clamped(offsets.counts[g], 0, end - start) : end - start;
    set_bits(groups->ends, 0, g, (uint32_t)offsets.ends[g]);
    if (groups->counts) set_bits(groups->counts, 0, g, (uint32_t)offsets.counts[g]);
    if (g < 8) {
      note("group %" PRId64 " has %" PRId64 " rows from %" PRId64, g, groups->sizes[g], start);
    }
    start = end;
  }
  push(groups->ends);
  if (groups->counts) push(groups->counts);
}

const fp8rt_tensor* counts_of(const Groups* groups) {
  return groups->counts ? groups->counts->tensor : NULL;
}

bool is_used(const Groups* groups, int64_t row) {
  for (int64_t g = 0; g < groups->count; ++g) {
    if (row >= groups->starts[g] && row < groups->starts[g] + groups->sizes[g]) return true;
  }
  return false;
}

void fill_groups(Matrix* x, const Groups* groups, float magnitude) {
  const float huge = x->dtype == FP8RT_FLOAT16 ? 6e4F : 1e30F;
  FOR_EACH_ELEMENT(x, row, col) set(x, row, col, (row + col) % 2 ? NAN : huge);
  for (int64_t g = 0; g < groups->count; ++g) {
    set_normal(rows_of(x, groups->starts[g], groups->sizes[g]), g, magnitude);
  }
  push(x);
}

Quantized* new_padded(const char* name, fp8rt_dtype format, int64_t features, fp8rt_block block,
                      const Groups* groups, Layout layout) {
  const int64_t cols = kSlot * (groups->rows / kSlot + groups->count);
  const int64_t scales_groups = block == FP8RT_BLOCK_ROW ? groups->count : 0;
  Layout scales_layout = layout;
  scales_layout.by_columns = !layout.by_columns;
  Quantized* padded = quantized_of(
      new_matrix(name, format, features, cols, layout),
      new_matrix("a padded transpose's scales", FP8RT_FLOAT32, blocks_down(block, features),
                 scales_groups ? scales_groups : blocks_across(block, cols), scales_layout),
      block);
  fp8rt_tensor_desc desc = strided_desc(padded->codes, padded->scales, block);
  desc.scales_groups = scales_groups;
  padded->tensor = wrap_tensor(desc);
  return padded;
}

Quantized* group_of_rows(const Quantized* rows, const Groups* groups, int64_t group) {
  const int64_t start = groups->starts[group];
  const int64_t size = groups->sizes[group];
  return quantized_of(
      rows_of(rows->codes, start, size),
      rows->block == FP8RT_BLOCK_TENSOR ? rows->scales : rows_of(rows->scales, start, size),
      rows->block);
}

Quantized* group_of_padded(const Quantized* padded, const Groups* groups, int64_t group,
                           bool whole_slots) {
  const int64_t slot = groups->starts[group] / kSlot + group;
  const int64_t slots = (groups->sizes[group] + kSlot - 1) / kSlot;
  Matrix* scales = padded->scales;
  if (padded->block == FP8RT_BLOCK_ROW) scales = cols_of(scales, group, 1);
  if (padded->block == FP8RT_BLOCK_1X128) scales = cols_of(scales, slot, slots);
  return quantized_of(
      cols_of(padded->codes, slot * kSlot, whole_slots ? slots * kSlot : groups->sizes[group]),
      scales, padded->block);
}

Grid rows_of_grid(Grid grid, int64_t first, int64_t count) {
  return grid.at ? (Grid){count, grid.cols, grid.at + first * grid.cols} : grid;
}

void expect_zero_or_as_before(const Matrix* out, Grid before) {
  expect_values(out, before.at ? before : new_grid(out->rows, out->cols));
}

void expect_unused_rows(const Matrix* out, const Groups* groups, Grid before) {
  for (int64_t g = 0; g <= groups->count; ++g) {
    const int64_t first = g > 0 ? groups->starts[g - 1] + groups->sizes[g - 1] : 0;
    const int64_t count = (g < groups->count ? groups->starts[g] : groups->rows) - first;
    expect_zero_or_as_before(rows_of(out, first, count), rows_of_grid(before, first, count));
  }
}

// ---- The oracle's quantizing

static Matrix* host_matrix(fp8rt_dtype dtype, int64_t rows, int64_t cols, void* elements) {
  Matrix* matrix = allocate(1, sizeof *matrix);
  *matrix = (Matrix){"the oracle's", dtype, rows, cols, cols, 1, .image = elements};
  return matrix;
}

Quantized* model_matrix(Model* model, Grid x, fp8rt_block block, const float* amax) {
  const Grid amaxes = new_block_grid(x.rows, x.cols, block);
  const Grid scales = new_block_grid(x.rows, x.cols, block);
  uint8_t* codes = allocate(x.rows * x.cols, 1);
  oracle_amax(x, block, amaxes);
  if (amax && block == FP8RT_BLOCK_TENSOR) amaxes.at[0] = *amax;
  model_quantize(model, x, block, amaxes, codes, scales);
  return quantized_of(host_matrix(model->desc.format, x.rows, x.cols, codes),
                      host_matrix(FP8RT_FLOAT32, scales.rows, scales.cols, scales.at), block);
}

static Quantized* model_parts(Model* model, const Grid* parts, int64_t count, fp8rt_block block,
                              bool transposed, bool share_a_scale) {
  float amax = 0;
  for (int64_t g = 0; g < count; ++g) {
    float own = 0;
    oracle_amax(parts[g], FP8RT_BLOCK_TENSOR, (Grid){1, 1, &own});
    amax = fmaxf(amax, own);
  }
  Quantized* results = allocate(count, sizeof *results);
  for (int64_t g = 0; g < count; ++g) {
    results[g] = *model_matrix(model, transposed ? transposed_grid(parts[g]) : parts[g], block,
                               share_a_scale ? &amax : NULL);
  }
  return results;
}

Quantized* model_stack(Model* model, const Stack* x, fp8rt_block block, bool transposed) {
  Grid* parts = allocate(x->count, sizeof *parts);
  for (int64_t g = 0; g < x->count; ++g) parts[g] = values_of(&x->matrices[g]);
  return model_parts(model, parts, x->count, block, transposed,
                     model->desc.scaling != FP8RT_SCALING_DYNAMIC);
}

Quantized* model_groups(Model* model, Grid x, const Groups* groups, fp8rt_block block,
                        bool transposed) {
  Grid* parts = allocate(groups->count, sizeof *parts);
  for (int64_t g = 0; g < groups->count; ++g) {
    parts[g] = rows_of_grid(x, groups->starts[g], groups->sizes[g]);
  }
  return model_parts(model, parts, groups->count, block, transposed, true);
}

static void expect_same_quantized(const Quantized* got, const Quantized* expected) {
  expect_same(got->codes, expected->codes);
  expect_same(got->scales, expected->scales);
}

void expect_stack(QuantizedStack* stack, const Quantized* expected) {
  pull(stack->codes->whole);
  pull(stack->scales->whole);
  for (int64_t g = 0; g < stack->codes->count; ++g) {
    expect_same_quantized(&stack->matrices[g], &expected[g]);
  }
}

void expect_rows(Quantized* rows, const Groups* groups, const Quantized* expected) {
  pull_quantized(rows);
  for (int64_t g = 0; g < groups->count; ++g) {
    if (groups->sizes[g] > 0) expect_same_quantized(group_of_rows(rows, groups, g), &expected[g]);
  }
}

void expect_padded(Quantized* padded, const Groups* groups, const Quantized* expected) {
  pull_quantized(padded);
  for (int64_t g = 0; g < groups->count; ++g) {
    const int64_t size = groups->sizes[g];
    if (size == 0) continue;
    expect_same_quantized(group_of_padded(padded, groups, g, false), &expected[g]);
    const Matrix* slots = group_of_padded(padded, groups, g, true)->codes;
    expect_codes(cols_of(slots, size, slots->cols - size), allocate(slots->rows * kSlot, 1));
  }
}
