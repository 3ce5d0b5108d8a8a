// Streams and events, and handles that are destroyed under queued work.
#include "support/product.h"
#include "support/scaler.h"

static Matrix* large_input(float magnitude) {
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, sized(1024, 128), 1024, (Layout){kAligned});
  fill_normal(x, magnitude);
  return x;
}

// A tensor's amax takes the whole GPU at once, so two of them compete for it.
TEST(streams, two_streams_quantize_at_once) {
  Scaler* scaler = new_scaler(dynamic_desc(FP8RT_E4M3FN));
  const fp8rt_run* streams[] = {new_stream(), new_stream()};
  const Matrix* inputs[] = {large_input(1), large_input(1000)};
  const int rounds = (int)sized(12, 3);
  Quantizing* calls = allocate(2 * rounds, sizeof *calls);
  for (int i = 0; i < 2 * rounds; ++i) {
    const Matrix* x = inputs[(i + i / 2) % 2];
    calls[i] = (Quantizing){x, new_output(scaler, x->rows, x->cols, FP8RT_BLOCK_TENSOR)};
  }
  const Quantized* expected[] = {quantize(scaler, inputs[0], FP8RT_BLOCK_TENSOR),
                                 quantize(scaler, inputs[1], FP8RT_BLOCK_TENSOR)};

  for (int i = 0; i < 2 * rounds; ++i) run_quantize(scaler, calls[i], streams[i % 2]);
  OK(fp8rt_synchronize, context, streams[0]->stream);
  OK(fp8rt_synchronize, context, streams[1]->stream);
  for (int i = 0; i < 2 * rounds; ++i) {
    pull_quantized(calls[i].out);
    expect_same(calls[i].out->scales, expected[(i + i / 2) % 2]->scales);
    expect_same(calls[i].out->codes, expected[(i + i / 2) % 2]->codes);
  }
}

TEST(streams, two_streams_do_not_share_a_matmuls_scratch) {
  const Problem problem = {5,
                           520,
                           sized(4100, 1100),
                           .accumulate = true,
                           .data = kIntegers,
                           .weight_layout = {kOddPitch}};
  const fp8rt_run* streams[] = {new_stream(), new_stream()};
  Product* products[] = {new_product(problem), new_product(problem)};
  const int rounds = (int)sized(20, 3);
  for (int i = 0; i < 2 * rounds; ++i) run_product(products[i % 2], streams[i % 2]);
  for (int i = 0; i < 2; ++i) {
    OK(fp8rt_synchronize, context, streams[i]->stream);
    Product* product = products[i];
    pull(product->out);
    const Grid total = values_of(product->out);
    reset_output(product);
    for (int round = 0; round < rounds; ++round) run_product(product, NULL);
    pull(product->out);
    expect_values(product->out, total);
  }
}

// Each quantize overwrites what the matmul before it reads, and feeds the one after it.
TEST(streams, calls_on_one_stream_keep_their_order) {
  enum { kSteps = 6 };
  Product* product = new_product((Problem){200, 264, 2100});
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 1));
  Matrix* inputs[kSteps];
  Matrix* outs[2][kSteps];
  for (int i = 0; i < kSteps; ++i) {
    inputs[i] = new_matrix("x", FP8RT_BFLOAT16, 200, 2100, (Layout){kAligned});
    fill_normal(inputs[i], (float)(1 + i % 3));
    outs[0][i] = new_matrix("out, with waits", FP8RT_FLOAT32, 200, 264, (Layout){kAligned});
    outs[1][i] = new_matrix("out, queued", FP8RT_FLOAT32, 200, 264, (Layout){kAligned});
  }
  const fp8rt_run* side = new_stream();
  for (int queued = 0; queued < 2; ++queued) {
    OK(fp8rt_scaler_reset, scaler->handle, side);
    for (int i = 0; i < 3 * kSteps; ++i) {
      product->out = outs[queued][i / 3];
      if (i % 3 == 0) run_quantize(scaler, (Quantizing){inputs[i / 3], product->a}, side);
      if (i % 3 == 1) run_product(product, side);
      if (i % 3 == 2 && i % 2 == 0) OK(fp8rt_scaler_update, scaler->handle, NULL, side);
      if (!queued) OK(fp8rt_synchronize, context, side->stream);
    }
  }
  OK(fp8rt_synchronize, context, side->stream);
  pull_quantized(product->a);
  expect_product(product);
  for (int i = 0; i < kSteps; ++i) {
    pull(outs[0][i]);
    pull(outs[1][i]);
    expect_same(outs[1][i], outs[0][i]);
  }
}

TEST(streams, an_event_orders_two_streams) {
  const Product* product = new_product((Problem){sized(600, 200), 520, sized(2100, 300)});
  Matrix* copy = new_matrix("copy", FP8RT_FLOAT32, product->out->rows, 520, (Layout){kAligned});
  const fp8rt_run* producer = new_stream();
  const fp8rt_run* consumer = new_stream();
  fp8rt_event* start = new_event();
  fp8rt_event* produced = new_event();
  fp8rt_event* copied = new_event();
  OK(fp8rt_copy, product->out->tensor, copy->tensor, consumer);
  OK(fp8rt_synchronize, context, consumer->stream);

  OK(fp8rt_event_record, start, producer->stream);
  run_product(product, producer);
  OK(fp8rt_event_record, produced, producer->stream);
  OK(fp8rt_event_wait, produced, consumer->stream);
  OK(fp8rt_copy, product->out->tensor, copy->tensor, consumer);
  OK(fp8rt_event_record, copied, consumer->stream);
  OK(fp8rt_event_synchronize, copied);
  pull(copy);
  expect_product(product);
  expect_same(copy, product->out);

  double seconds = -1;
  OK(fp8rt_event_elapsed, start, produced, &seconds);
  EXPECT(seconds > 0);
  INVALID("record", fp8rt_event_elapsed, start, new_event(), &seconds);
}

TEST(streams, handles_may_be_destroyed_under_queued_work) {
  Matrix* x = large_input(1);
  Scaler* scaler = new_scaler(static_desc(FP8RT_E4M3FN, 0.02F));
  Quantized* out = new_output(scaler, x->rows, x->cols, FP8RT_BLOCK_TENSOR);
  const fp8rt_tensor_desc desc =
      SIZED(fp8rt_tensor_desc, .dtype = x->dtype, .rows = x->rows, .cols = x->cols);
  fp8rt_tensor* owned = create_tensor(desc);
  const Matrix* garbage = new_matrix("garbage", x->dtype, x->rows, x->cols, (Layout){kAligned});
  const fp8rt_run* side = new_stream();

  OK(fp8rt_copy, x->tensor, owned, side);
  for (int i = 0; i < sized(50, 2); ++i) {
    OK(fp8rt_quantize, scaler->handle, owned, out->tensor, NULL, NULL, side);
  }
  destroy_now(scaler->handle);
  destroy_now(owned);
  new_scaler(static_desc(FP8RT_E4M3FN, 1000));
  OK(fp8rt_copy, garbage->tensor, create_tensor(desc), NULL);
  OK(fp8rt_synchronize, context, side->stream);
  expect_quantized(scaler, (Quantizing){x, out});
}
