// Stacks, grouped operations and the experts layer, on sums small enough to do by hand.
#include <cmath>

#include "support.hpp"

namespace {

using Ints = std::vector<std::int32_t>;

Tensor stack(std::int64_t matrices, std::int64_t rows, std::int64_t cols, const Floats& values) {
  Tensor tensor(device(), {.rows = rows, .cols = cols, .matrices = matrices});
  tensor.upload(values);
  return tensor;
}

Tensor offsets(const Ints& values) {
  Tensor tensor(device(), {.dtype = DType::int32, .rows = 1, .cols = std::ssize(values)});
  tensor.upload(values);
  return tensor;
}

bool near(const Tensor& tensor, const Floats& expected) {
  return std::ranges::equal(tensor.to_vector<float>(), expected, [](float a, float b) {
    return std::abs(a - b) <= 1e-3F * std::abs(b);
  });
}

/// Groups of two rows, none and two, and then an unused row.
struct Grouped {
  Tensor ends = offsets({2, 2, 5});
  Tensor counts = offsets({2, 0, 2});
  Tensor x = floats(5, 2, {1, 2, 4, 0, -1, 2, 2, 2, 64, 64});
  Tensor weight = stack(3, 1, 2, {1, 2, 4, 4, 2, -1});
  Tensor grad_y = floats(5, 1, {1, 2, -1, 4, 4});
  Tensor grad_weight = stack(3, 1, 2, Floats(6, 7));
  Tensor y = floats(5, 1, Floats(5, 7));
  Scaler exact{device(), {.format = DType::e4m3fn, .power_of_two = true}};
};

void a_stack_has_views_and_strides() {
  const Tensor whole = stack(3, 1, 2, {1, 2, 3, 4, 5, 6});
  assert_true(holds(whole.matrix_range(1, 2), {3, 4, 5, 6}));
  assert_refused(whole.matrix_range(2, 2), "3 matrices");

  TensorDesc every_other = whole.desc();
  every_other.matrices = 2;
  every_other.matrix_stride *= 2;
  assert_true(holds(Tensor::wrap(device(), every_other), {1, 2, 5, 6}));
  assert_refused(offsets({1, 2}).upload(Floats{1, 2}), "floating-point");
}

void matmul_takes_stacks_ragged_rows_and_ragged_k() {
  for (const Block block : {Block::tensor, Block::row, Block::tile_1x128}) {
    Grouped in;
    Tensor w(device(),
             {.dtype = DType::e4m3fn, .rows = 1, .cols = 2, .block = block, .matrices = 3});
    quantize(in.exact, in.weight, w);
    Tensor squares = stack(3, 1, 1, Floats(3));
    matmul(w, w.transposed(), squares);
    assert_true(holds(squares, {5, 32, 5}));

    Tensor q = fp8(5, 2, block);
    Tensor x_t(device(), padded_transpose_desc(q.desc(), 3));
    Tensor grad_y_t(device(), padded_transpose_desc(fp8(5, 1, block).desc(), 3));
    QuantizeOptions both{.out_transposed = x_t, .ends = in.ends, .counts = in.counts};
    quantize(in.exact, in.x, q, both);
    both.out_transposed = grad_y_t;
    quantize(in.exact, in.grad_y, {}, both);

    MatmulOptions options{.ends = in.ends, .counts = in.counts, .keep_unused_rows = true};
    matmul(q, w.transposed(), in.y, options);
    assert_true(holds(in.y, {5, 4, -4, 2, 7}));
    options.keep_unused_rows = false;
    matmul(q, w.transposed(), in.y, options);
    assert_true(holds(in.y, {5, 4, -4, 2, 0}));

    options.ragged_k = true;
    options.total_rows = 5;
    matmul(grad_y_t, x_t.transposed(), in.grad_weight, options);
    assert_true(holds(in.grad_weight, {9, 2, 0, 0, 9, 6}));
  }
}

void a_grouped_layer_gives_its_three_products() {
  for (const Recipe recipe : {Recipe::tensor, Recipe::row, Recipe::block}) {
    Grouped in;
    const LinearOptions layer{
        .recipe = recipe, .ends = in.ends, .counts = in.counts, .expected_rows = 4};
    Tensor x_t(device(), saved_input_desc(in.x, in.weight, layer));
    Tensor weight_t(device(), saved_weight_desc(in.x, in.weight, layer));
    linear_forward({.x = in.x,
                    .weight = in.weight,
                    .bias = floats(3, 1, {10, 20, 30}),
                    .y = in.y,
                    .saved_input = x_t,
                    .saved_weight = weight_t},
                   layer);
    assert_true(near(in.y, {15, 14, 26, 32, 0}));

    Tensor grad_x = floats(5, 2);
    Tensor grad_bias = floats(3, 1);
    linear_backward({.grad_y = in.grad_y,
                     .saved_input = x_t,
                     .saved_weight = weight_t,
                     .grad_x = grad_x,
                     .grad_weight = in.grad_weight,
                     .grad_bias = grad_bias},
                    layer);
    assert_true(near(grad_x, {1, 2, 2, 4, -2, 1, 8, -4, 0, 0}));
    assert_true(near(in.grad_weight, {9, 2, 0, 0, 9, 6}) && near(grad_bias, {3, 0, 3}));
  }
}

/// Each scale covers one number, so FP8 rounds nothing. Expert 1 meets the clamp.
void experts_give_their_result_and_gradients() {
  Tensor ids(device(), {.dtype = DType::int64, .rows = 2, .cols = 2});
  ids.upload(std::vector<std::int64_t>{2, 0, 1, -1});
  const Tensor x = floats(2, 1, {0.5F, 2});
  const Tensor weights = floats(2, 2, {0.5F, 2, 3, 9});
  const Tensor up = stack(3, 1, 1, {4, 3, 8});
  const Tensor down = stack(3, 1, 1, {5, 6, 7});
  const Tensor up_bias = floats(3, 1, {1, 1, 2});
  const Tensor down_bias = floats(3, 1, {10, 20, 30});
  const ExpertsInputs inputs{.x = x, .ids = ids, .weights = weights, .up = up, .down = down};
  const ExpertsOptions options{.recipe = Recipe::row,
                               .activation = Activation::relu,
                               .clamp = 6.5F,
                               .up_bias = up_bias,
                               .down_bias = down_bias,
                               .accumulate = true};
  Tensor y = floats(2, 1);
  Tensor saved = floats(4, 1);
  experts_forward(inputs, y, saved, options);
  assert_true(near(y, {86, 177}));

  const Floats ones(3, 1);
  Tensor grad_x = floats(2, 1);
  Tensor grad_weights = floats(2, 2);
  Tensor grad_up = stack(3, 1, 1, ones);
  Tensor grad_down = stack(3, 1, 1, ones);
  Tensor grad_up_bias = floats(3, 1, ones);
  Tensor grad_down_bias = floats(3, 1, ones);
  experts_backward(floats(2, 1, {1, 2}), inputs, saved,
                   {.x = grad_x,
                    .weights = grad_weights,
                    .up = grad_up,
                    .down = grad_down,
                    .up_bias = grad_up_bias,
                    .down_bias = grad_down_bias},
                   options);
  assert_true(near(grad_x, {68, 0}) && near(grad_weights, {72, 25, 118, 0}));
  assert_true(near(grad_up, {6, 1, 2.75F}) && near(grad_down, {7, 40, 4}));
  assert_true(near(grad_up_bias, {11, 1, 4.5F}) && near(grad_down_bias, {3, 7, 1.5F}));
}

}  // namespace

int test_groups() {
  const CMUnitTest tests[] = {TEST(a_stack_has_views_and_strides),
                              TEST(matmul_takes_stacks_ragged_rows_and_ragged_k),
                              TEST(a_grouped_layer_gives_its_three_products),
                              TEST(experts_give_their_result_and_gradients)};
  return cmocka_run_group_tests_name("groups", tests, nullptr, nullptr);
}
