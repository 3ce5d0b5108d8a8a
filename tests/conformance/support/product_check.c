#include <math.h>

#include "product.h"

enum {
  kProductsPerCheck = 1 << 24,
  kEdge = 3,
  // One element may cancel to nearly nothing, so a relative norm needs more than a few.
  kFewestForNorm = 32,
};

// The contract's limit on norm(out - exact) / norm(exact). With fast_accum it is stated for
// K = 4096, which no test of that mode exceeds.
static double norm_limit(const Product* product) {
  const Problem* problem = &product->problem;
  if (problem->data == kIntegers) return 0;
  if (!on_gpu()) return 1e-5;
  const bool scales_change_along_k = blocks_across(product->a->block, problem->k) > 1 ||
                                     blocks_down(product->b->block, problem->k) > 1;
  if (!problem->fast_accum || scales_change_along_k) return 1e-3;
  return problem->data == kPositive ? 0.14 : 2.6e-3;
}

// Some rows of a, or columns of b, dequantized.
typedef struct {
  int64_t count;
  int64_t* indices;
  double* lines;
} Sample;

// Takes both edges, and one line from each of the equal stretches between them.
static Sample take_sample(const Quantized* operand, bool columns) {
  const int64_t size = columns ? operand->codes->cols : operand->codes->rows;
  const int64_t k = columns ? operand->codes->rows : operand->codes->cols;
  const int64_t wanted = 4 * kEdge + (int64_t)sqrt(kProductsPerCheck / (double)(k + 16));
  Sample sample = {size < wanted ? size : wanted};
  sample.indices = allocate(sample.count, sizeof(int64_t));
  sample.lines = allocate(sample.count * k, sizeof(double));
  for (int64_t i = 0; i < sample.count; ++i) {
    int64_t index = i < kEdge ? i : size - sample.count + i;
    if (i >= kEdge && i < sample.count - kEdge) {
      const int64_t inside = size - 2 * kEdge;
      const int64_t stretches = sample.count - 2 * kEdge;
      index = kEdge + random_between((i - kEdge) * inside / stretches,
                                     (i - kEdge + 1) * inside / stretches - 1);
    }
    if (size == sample.count) index = i;
    sample.indices[i] = index;
    for (int64_t j = 0; j < k; ++j) {
      const int64_t row = columns ? j : index;
      const int64_t col = columns ? index : j;
      sample.lines[i * k + j] = (double)get(operand->codes, row, col) * scale_at(operand, row, col);
    }
  }
  return sample;
}

typedef struct {
  double value;
  double magnitude;  // The sum of the terms' magnitudes, which rounding errors grow with.
} Sum;

static double or_one(float factor) { return factor != 0 ? factor : 1; }

static Sum addends_at(const Product* product, int64_t row, int64_t col) {
  const double bias = product->bias ? get(product->bias, 0, col) : 0;
  const double before =
      or_one(product->problem.beta) *
      (product->before.at ? product->before.at[row * product->before.cols + col] : 0);
  return (Sum){bias + before, fabs(bias) + fabs(before)};
}

// In doubles the order of the terms is far below any limit, so the sum may use vectors.
static Sum add_dot_product(Sum sum, double alpha, const double* a, const double* b, int64_t k) {
  double value = sum.value;
  double magnitude = sum.magnitude;
#pragma omp simd simdlen(8) reduction(+ : value, magnitude)
  for (int64_t i = 0; i < k; ++i) {
    value += alpha * a[i] * b[i];
    magnitude += fabs(alpha * a[i] * b[i]);
  }
  return (Sum){value, magnitude};
}

// How far `got` is from `exact`, beyond what one rounding to `dtype` explains.
static double excess_error(fp8rt_dtype dtype, Data data, double got, double exact) {
  const double rounded = decode(dtype, encode(dtype, (float)exact));
  if (got == rounded || (isnan(got) && isnan(rounded))) return 0;
  if (data == kIntegers || !isfinite(got) || !isfinite(rounded)) return INFINITY;
  const double rounding = dtype == FP8RT_FLOAT32 ? 0 : spacing_at(dtype, got) / 2;
  return fmax(0, fabs(got - exact) - rounding);
}

// Returns whether every element was compared.
static bool compare_sample(const Product* product) {
  const Matrix* out = product->out;
  const int64_t k = product->problem.k;
  const double limit = norm_limit(product);
  const Sample rows = take_sample(product->a, false);
  const Sample cols = take_sample(product->b, true);
  Differences differences = {out->name};
  double error_squares = 0;
  double exact_squares = 0;
  for (int64_t i = 0; i < rows.count; ++i) {
    for (int64_t j = 0; j < cols.count; ++j) {
      const int64_t row = rows.indices[i];
      const int64_t col = cols.indices[j];
      const Sum exact =
          add_dot_product(addends_at(product, row, col), or_one(product->problem.alpha),
                          rows.lines + i * k, cols.lines + j * k, k);
      const double got = get(out, row, col);
      const double error = excess_error(out->dtype, product->problem.data, got, exact.value);
      if (isinf(error) || error > 2 * limit * exact.magnitude) {
        add_difference(&differences, row, col, got, exact.value);
      } else if (isfinite(exact.value)) {
        error_squares += error * error;
        exact_squares += exact.value * exact.value;
      }
    }
  }
  const int64_t compared = rows.count * cols.count;
  report_differences(&differences, compared);
  if (compared >= kFewestForNorm && sqrt(error_squares) > limit * sqrt(exact_squares)) {
    mismatch("the relative error is %.3g, and its limit is %.3g",
             sqrt(error_squares / exact_squares), limit);
  }
  destroy_now(rows.lines);
  destroy_now(cols.lines);
  return compared == out->rows * out->cols;
}

static void expect_no_poison(const Matrix* out) {
  Differences differences = {"out, searched for NaN"};
  FOR_EACH_ELEMENT(out, row, col) {
    if (isnan(get(out, row, col))) add_difference(&differences, row, col, NAN, 0);
  }
  report_differences(&differences, out->rows * out->cols);
}

// Sees one wrong element anywhere in an exact result, without the cost of the whole product:
// out @ w must equal a @ (b @ w).
static void compare_weighted_row_sums(const Product* product) {
  enum { kWeights = 13 };
  const Matrix* a = product->a->codes;
  const Matrix* b = product->b->codes;
  double* weighted_b = allocate(b->rows, sizeof(double));
  for (int64_t col = 0; col < b->cols; ++col) {
    for (int64_t i = 0; i < b->rows; ++i) {
      weighted_b[i] += (double)(1 + col % kWeights) * get(b, i, col) * scale_at(product->b, i, col);
    }
  }
  Differences differences = {"the weighted sums of out's rows"};
  for (int64_t row = 0; row < a->rows; ++row) {
    double exact = 0;
    double got = 0;
    for (int64_t i = 0; i < a->cols; ++i) {
      exact += or_one(product->problem.alpha) * weighted_b[i] * get(a, row, i) *
               scale_at(product->a, row, i);
    }
    for (int64_t col = 0; col < b->cols; ++col) {
      got += (double)(1 + col % kWeights) *
             (get(product->out, row, col) - addends_at(product, row, col).value);
    }
    if (got != exact) add_difference(&differences, row, 0, got, exact);
  }
  report_differences(&differences, a->rows);
}

void expect_product(const Product* product) {
  pull(product->out);
  if (compare_sample(product)) return;
  expect_no_poison(product->out);
  if (product->problem.data == kIntegers && product->out->dtype == FP8RT_FLOAT32) {
    compare_weighted_row_sums(product);
  }
}
