// Plans and workspaces.
#include <string.h>

#include "support/product.h"
#include "support/scaler.h"

// Neither operand can be read in place, so a GPU needs temporaries for both.
static const Problem kRepacked = {150, 140, 170, .a_layout = {kOddPitch},
                                  .weight_layout = {kDense, .by_columns = true}};

static fp8rt_tensor* placeholder_for(const fp8rt_tensor* tensor) {
  fp8rt_tensor_desc desc = describe(tensor);
  desc.address = desc.scales_address = 0;
  return wrap_tensor(desc);
}

TEST(plans, the_planned_workspace_serves_a_matmul) {
  const Problem problems[] = {
      kRepacked,
      {5, 200, 4100},
      {150, 140, 170, .accumulate = true, .out_layout = {kSpread}},
      {200, 264, 300, FP8RT_BLOCK_1X128, FP8RT_BLOCK_128X128, .scales_layout = {kSpread}}};
  for (int i = 0; i < COUNT(problems); ++i) {
    Product* product = new_product(problems[i]);
    const fp8rt_run* planned = new_plan();
    run_product(product, planned);
    note("plan: %s", explain(planned));
    fp8rt_run run = SIZED(fp8rt_run);
    Matrix* workspace = add_workspace(&run, planned);
    for (int repeat = 0; repeat < 2; ++repeat) {
      reset_output(product);
      run_product(product, &run);
      expect_product(product);
      pull(workspace);
      fill_bits(workspace);
    }
    end_case();
  }
}

TEST(plans, one_workspace_serves_every_call_of_a_plan) {
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, 300, 1000, (Layout){kAligned});
  fill_normal(x, 1);
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  Quantizing calls[COUNT(kBlocks)];
  const fp8rt_run* planned = new_plan();
  for (int i = 0; i < COUNT(calls); ++i) {
    calls[i] = (Quantizing){x, new_output(scaler, x->rows, x->cols, kBlocks[i]),
                            new_output(scaler, x->cols, x->rows, kBlocks[i])};
    run_quantize(scaler, calls[i], planned);
  }
  note("plan: %s", explain(planned));
  fp8rt_run run = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&run, planned);
  for (int i = 0; i < COUNT(calls); ++i) {
    run_quantize(scaler, calls[i], &run);
    expect_quantized(scaler, calls[i]);
  }
  pull(workspace);
}

// A delayed scale needs the whole float32 result first, on every device.
TEST(plans, too_small_a_workspace_is_refused_and_changes_nothing) {
  const Product* product = new_product(kRepacked);
  run_and_expect(product);
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  Quantized* out = new_output(scaler, kRepacked.m, kRepacked.n, FP8RT_BLOCK_TENSOR);
  const fp8rt_matmul_options options = SIZED(fp8rt_matmul_options, .out_scaler = scaler->handle);
  const fp8rt_run* planned = new_plan();
  OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor, &options, planned);
  fp8rt_run run = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&run, planned);

  fp8rt_run cramped = run;
  cramped.workspace_bytes = 1000;
  INVALID("workspace|1000", fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor,
          &options, &cramped);
  cramped.workspace_bytes = UINT64_MAX;
  INVALID("workspace_bytes|18446744073709551615", fp8rt_matmul, product->a->tensor,
          product->b->tensor, out->tensor, &options, &cramped);
  expect_unchanged(workspace);
  expect_unchanged(out->codes);
  expect_unchanged(out->scales);
  expect_state(scaler);

  OK(fp8rt_matmul, product->a->tensor, product->b->tensor, out->tensor, &options, &run);
  expect_quantized(scaler, (Quantizing){product->out, out});
  pull(workspace);
}

TEST(plans, a_planned_call_does_not_run) {
  const Product* product = new_product(kRepacked);
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  const fp8rt_run* planned = new_plan();
  run_product(product, planned);
  run_quantize(scaler, (Quantizing){matrix_of("x", FP8RT_FLOAT32, 1, 1, (float[]){3})}, planned);
  OK(fp8rt_scaler_freeze, scaler->handle, 1, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  expect_unchanged(product->out);
  expect_state(scaler);
}

TEST(plans, placeholders_plan_like_tensors_and_run_once_given_memory) {
  const Product* product = new_product(kRepacked);
  fp8rt_tensor* a = placeholder_for(product->a->tensor);
  fp8rt_tensor* b = placeholder_for(product->b->tensor);
  fp8rt_tensor* out = placeholder_for(product->out->tensor);
  const fp8rt_run* abstract = new_plan();
  const fp8rt_run* concrete = new_plan();
  OK(fp8rt_matmul, a, b, out, NULL, abstract);
  run_product(product, concrete);
  note("with placeholders: %s\nwith memory: %s", explain(abstract), explain(concrete));
  EXPECT(strstr(explain(abstract), "matmul") != NULL);
  EXPECT(strcmp(explain(abstract), explain(concrete)) == 0);

  OK(fp8rt_tensor_set_address, a, product->a->codes->address, product->a->scales->address);
  OK(fp8rt_tensor_set_address, b, product->b->codes->address, product->b->scales->address);
  INVALID("out|placeholder", fp8rt_matmul, a, b, out, NULL, NULL);
  OK(fp8rt_tensor_set_address, out, product->out->address, 0);
  fp8rt_run run = SIZED(fp8rt_run);
  Matrix* workspace = add_workspace(&run, abstract);
  OK(fp8rt_matmul, a, b, out, NULL, &run);
  expect_product(product);
  pull(workspace);
}

static uint64_t kernels_loaded(void) {
  const fp8rt_context_info info = context_info();
  return info.kernels_compiled + info.kernels_from_cache;
}

TEST(plans, prepare_covers_every_smaller_number_of_rows) {
  context = new_context(SIZED(fp8rt_context_options));
  const int64_t most = sized(1100, 300);
  const Product* product = new_product((Problem){most, 1024, 512});
  const Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, most, 512, (Layout){kAligned});
  fill_normal(x, 1);
  const fp8rt_run* planned = new_plan();
  run_quantize(scaler, (Quantizing){x, product->a}, planned);
  run_product(product, planned);
  OK(fp8rt_plan_prepare, planned->plan);
  const uint64_t prepared = kernels_loaded();
  EXPECT(on_gpu() == (prepared > 0));

  for (int64_t rows = 1; rows < most + most / 4; rows += 1 + rows / 5) {
    const int64_t m = rows < most ? rows : most;
    fp8rt_tensor_desc first_rows = describe(product->a->tensor);
    first_rows.rows = m;
    fp8rt_tensor* a = wrap_tensor(first_rows);
    OK(fp8rt_quantize, scaler->handle, rows_view(x->tensor, 0, m), a, NULL, NULL, NULL);
    OK(fp8rt_matmul, a, product->b->tensor, rows_view(product->out->tensor, 0, m), NULL, NULL);
    if (kernels_loaded() != prepared) {
      mismatch("M = %d needed a kernel that was not prepared", (int)m);
      return;
    }
  }
  pull_quantized(product->a);
  expect_product(product);
}
