// Matrices on the device under test, at any strides and offset, each inside a buffer whose other
// bytes are watched. Those bytes hold values that spoil any result that reads them.
#pragma once

#include "harness.h"
#include "oracle.h"

typedef enum {
  kAligned,       // The pitch is padded to a multiple of 16 bytes.
  kDense,         //
  kOddPitch,      //
  kSpread,        // Neither stride is 1.
  kRowsReversed,  // An aligned pitch, negated.
  kAllReversed,   //
  kOneRow,        // From here on a stride is zero, which only an input may have.
  kOneElement,
} Order;

typedef struct {
  Order order;
  bool by_columns;  // The order applies to the transpose.
  int offset;       // Elements past an address that is a multiple of 256.
  bool exact;       // No guard bytes around it, so that a sanitizer sees any overrun.
} Layout;

Layout random_output_layout(void);
Layout random_input_layout(void);

typedef struct {
  const char* name;
  fp8rt_dtype dtype;
  int64_t rows, cols, row_stride, col_stride;
  uint64_t address;
  fp8rt_tensor* tensor;

  fp8rt_tensor* buffer;
  int64_t buffer_bytes;
  int64_t origin;  // Where element (0, 0) is in the buffer.
  uint8_t* image;  // The host's copy of the buffer, which `get` and `set` work on.
} Matrix;

typedef struct {
  Matrix* codes;
  Matrix* scales;  // NULL if the codes are the 16-bit values of a weight-only matmul.
  fp8rt_block block;
  fp8rt_tensor* tensor;
} Quantized;

// The elements start as poison, on the host and on the device.
Matrix* new_matrix(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols, Layout layout);
Quantized* new_quantized(const char* name, fp8rt_dtype format, int64_t rows, int64_t cols,
                         fp8rt_block block, Layout codes, Layout scales);

// An aligned matrix with these row-major values.
Matrix* matrix_of(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols,
                  const float* values);

// Uninitialized device memory, as a tensor of one row.
fp8rt_tensor* new_buffer(int64_t bytes);
fp8rt_tensor* create_tensor(fp8rt_tensor_desc desc);
fp8rt_tensor* wrap_tensor(fp8rt_tensor_desc desc);
fp8rt_tensor* transposed_view(const fp8rt_tensor* tensor);
fp8rt_tensor* rows_view(const fp8rt_tensor* tensor, int64_t first, int64_t count);
fp8rt_tensor_desc describe(const fp8rt_tensor* tensor);

// Reads the same host copy with rows and columns exchanged. It has no tensor.
Matrix transposed_matrix(const Matrix* matrix);

uint32_t get_bits(const Matrix* matrix, int64_t row, int64_t col);
void set_bits(Matrix* matrix, int64_t row, int64_t col, uint32_t bits);
float get(const Matrix* matrix, int64_t row, int64_t col);
void set(Matrix* matrix, int64_t row, int64_t col, float value);
float scale_at(const Quantized* quantized, int64_t row, int64_t col);

// Sends the host's copy to the device. So do the fills.
void push(Matrix* matrix);
void fill_poison(Matrix* matrix);
void fill_bits(Matrix* matrix);

// Normal values of about `magnitude`, which also varies by row and by column so that no two blocks
// have the same amax.
void fill_normal(Matrix* matrix, float magnitude);

// Brings the device's elements to the host, and expects every other byte to be as it was.
void pull(Matrix* matrix);
void pull_quantized(Quantized* quantized);

// Gives `run` a workspace of just the planned size, at an odd address and full of garbage.
Matrix* add_workspace(fp8rt_run* run, const fp8rt_run* planned);

// Expects the device's buffer to equal the host's copy.
void expect_unchanged(const Matrix* matrix);

// Compare the host's copy, bit for bit. In `expect_values` any NaN matches any other.
void expect_codes(const Matrix* matrix, const uint8_t* codes);
void expect_values(const Matrix* matrix, Grid values);
void expect_same(const Matrix* matrix, const Matrix* expected);

Grid new_grid(int64_t rows, int64_t cols);
Grid new_block_grid(int64_t rows, int64_t cols, fp8rt_block block);
Grid values_of(const Matrix* matrix);
Grid transposed_grid(Grid grid);

// The wrong elements of one matrix, which are reported together.
typedef struct {
  const char* name;
  int64_t count;
  int64_t first_row, last_row, first_col, last_col;
  char examples[640];
} Differences;

void add_difference(Differences* differences, int64_t row, int64_t col, double got,
                    double expected);
void report_differences(const Differences* differences, int64_t compared);

#define FOR_EACH_ELEMENT(matrix, row, col)               \
  for (int64_t row = 0; (row) < (matrix)->rows; ++(row)) \
    for (int64_t col = 0; (col) < (matrix)->cols; ++(col))
