// Under batch_invariant a row's result has the same bits in any batch.
#include <string.h>

#include "support/product.h"

enum { kRows = 300 };

// Around the sizes at which a back end changes its method.
static const int64_t kBatches[] = {1, 3, 8, 17, 65, 200};

static fp8rt_tensor* new_result(int64_t rows, int64_t cols) {
  return create_tensor(SIZED(fp8rt_tensor_desc, FP8RT_FLOAT32, rows, cols));
}

static const float* downloaded(const fp8rt_tensor* tensor) {
  const int64_t count = describe(tensor).rows * describe(tensor).cols;
  float* values = allocate(count, sizeof(float));
  OK(fp8rt_tensor_download, tensor, values, count * sizeof(float), NULL);
  return values;
}

static void expect_rows(const char* name, const fp8rt_tensor* part, const fp8rt_tensor* whole,
                        int64_t first) {
  const fp8rt_tensor_desc desc = describe(part);
  const void* expected = downloaded(whole) + first * desc.cols;
  if (memcmp(downloaded(part), expected, desc.rows * desc.cols * sizeof(float)) != 0) {
    mismatch("%s differs in a batch of %d rows from row %d", name, (int)desc.rows, (int)first);
  }
}

TEST(batch_invariance, a_matmul) {
  context = new_context(SIZED(fp8rt_context_options, .batch_invariant = 1));
  for (int i = 0; i < sized(12, 4); ++i) {
    const int64_t widths[] = {136, 5, 264};
    const Product* product = new_product((Problem){
        kRows, widths[i / 4], sized(2100, 300), i % 2 ? FP8RT_BLOCK_1X128 : FP8RT_BLOCK_ROW,
        i % 2 ? FP8RT_BLOCK_128X128 : FP8RT_BLOCK_COLUMN, .bias_type = FP8RT_FLOAT32,
        .fast_accum = i >= 8, .weight_layout = {kAligned, .by_columns = i / 2 % 2}});
    run_and_expect(product);
    const fp8rt_matmul_options options = options_of(product);
    for (int batch = 0; batch < COUNT(kBatches); ++batch) {
      const int64_t first = random_between(0, kRows - kBatches[batch]);
      fp8rt_tensor* out = new_result(kBatches[batch], product->problem.n);
      OK(fp8rt_matmul, rows_view(product->a->tensor, first, kBatches[batch]), product->b->tensor,
         out, &options, NULL);
      expect_rows("out", out, product->out->tensor, first);
    }
  }
}

TEST(batch_invariance, a_layer_in_training_and_in_inference) {
  context = new_context(SIZED(fp8rt_context_options, .batch_invariant = 1));
  const int64_t n = sized(520, 136);
  const int64_t k = sized(1100, 264);
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, kRows, k, (Layout){kAligned});
  Matrix* w = new_matrix("w", FP8RT_BFLOAT16, n, k, (Layout){kAligned});
  Matrix* g = new_matrix("g", FP8RT_BFLOAT16, kRows, n, (Layout){kAligned});
  fill_normal(x, 1);
  fill_normal(w, 0.05F);
  fill_normal(g, 0.01F);
  for (fp8rt_recipe recipe = FP8RT_RECIPE_ROW; recipe <= FP8RT_RECIPE_BLOCK; ++recipe) {
    note("recipe %d", recipe);
    const fp8rt_linear_options options = SIZED(fp8rt_linear_options, recipe);
    fp8rt_tensor_desc descs[] = {SIZED(fp8rt_tensor_desc), SIZED(fp8rt_tensor_desc)};
    OK(fp8rt_linear_describe_saved, x->tensor, w->tensor, &descs[0], &descs[1], &options);
    fp8rt_tensor* saved_x = create_tensor(descs[0]);
    fp8rt_tensor* saved_w = create_tensor(descs[1]);
    fp8rt_tensor* y = new_result(kRows, n);
    fp8rt_tensor* grad_x = new_result(kRows, k);
    OK(fp8rt_linear_forward, x->tensor, w->tensor, NULL, y, saved_x, saved_w, &options, NULL);
    OK(fp8rt_linear_backward, g->tensor, saved_x, saved_w, grad_x, new_result(n, k), NULL, &options,
       NULL);
    for (int batch = 0; batch < COUNT(kBatches); ++batch) {
      const int64_t rows = kBatches[batch];
      const int64_t first = random_between(0, kRows - rows);
      fp8rt_tensor* part = new_result(rows, n);
      OK(fp8rt_linear_forward, rows_view(x->tensor, first, rows), w->tensor, NULL, part, NULL, NULL,
         &options, NULL);
      expect_rows("y", part, y, first);
      part = new_result(rows, k);
      OK(fp8rt_linear_backward, rows_view(g->tensor, first, rows), NULL, saved_w, part, NULL, NULL,
         &options, NULL);
      expect_rows("grad_x", part, grad_x, first);
    }
  }
}
