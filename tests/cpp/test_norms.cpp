// Norms and activations against their formulas, and their gradients against finite differences.
#include <cmath>
#include <numbers>

#include "support.hpp"

namespace {

using Doubles = std::vector<double>;

Doubles wide(const Floats& values) { return {values.begin(), values.end()}; }

bool near(const Tensor& tensor, const Doubles& expected) {
  const Floats found = tensor.to_vector<float>();
  return std::ranges::equal(wide(found), expected,
                            [](double a, double b) { return std::abs(a - b) < 1e-4; });
}

/// The gradient of sum(function(at) * grad_y), plus `start`.
template <class Function>
Doubles gradient(Function function, const Doubles& at, const Floats& grad_y, double start = 0) {
  constexpr double kStep = 1e-5;
  Doubles result(at.size(), start);
  for (std::size_t i = 0; i < at.size(); ++i) {
    for (const double sign : {1, -1}) {
      Doubles moved = at;
      moved[i] += sign * kStep;
      const Doubles y = function(moved);
      for (std::size_t j = 0; j < y.size(); ++j) {
        result[i] += sign * y[j] * static_cast<double>(grad_y[j]) / (2 * kStep);
      }
    }
  }
  return result;
}

/// With an epsilon of 0.25, a zero-centered weight and a bias of 3.
Doubles normalized(Norm norm, Doubles x, const Doubles& weight) {
  double mean = 0;
  double variance = 0;
  for (const double value : x) mean += norm == Norm::layer ? value / 4 : 0;
  for (const double value : x) variance += (value - mean) * (value - mean) / 4;
  for (std::size_t i = 0; i < 4; ++i) {
    x[i] = (x[i] - mean) / std::sqrt(variance + 0.25) * (1 + weight[i]) + 3;
  }
  return x;
}

void a_norm_gives_its_result_and_gradients() {
  const Floats weights{0.5F, -2, 1, 0};
  const Floats grad_y{1, -1, 2, 0.5F};
  const Doubles total{2, -1, 7, 3};
  const Tensor weight = floats(1, 4, weights);
  const Tensor bias = floats(1, 4, Floats(4, 3));
  for (const Norm norm : {Norm::rms, Norm::layer}) {
    NormOptions options{
        .norm = norm, .weight = weight, .bias = bias, .epsilon = 0.25F, .zero_centered = true};
    Tensor sum = floats(1, 4);
    Tensor y = floats(1, 4);
    norm_forward({.x = floats(1, 4, {1, -2, 5, 0}),
                  .residual = floats(1, 4, {1, 1, 2, 3}),
                  .sum = sum,
                  .y = {.values = y}},
                 options);
    assert_true(near(sum, total) && near(y, normalized(norm, total, wide(weights))));

    Tensor grad_x = floats(1, 4);
    Tensor grad_weight = floats(1, 4, Floats(4, 10));
    Tensor grad_bias = floats(1, 4, Floats(4, 20));
    options.accumulate = true;
    norm_backward({.grad_y = floats(1, 4, grad_y),
                   .x = sum,
                   .grad_sum = bias,
                   .grad_x = {.values = grad_x},
                   .grad_weight = grad_weight,
                   .grad_bias = grad_bias},
                  options);
    const auto of_x = [&](const Doubles& x) { return normalized(norm, x, wide(weights)); };
    const auto of_weight = [&](const Doubles& w) { return normalized(norm, total, w); };
    assert_true(near(grad_x, gradient(of_x, total, grad_y, 3)));
    assert_true(near(grad_weight, gradient(of_weight, wide(weights), grad_y, 10)));
    assert_true(holds(grad_bias, {21, 19, 22, 20.5F}));
    assert_refused(norm_forward({.x = sum, .y = {.values = y}}, {.epsilon = 0}), "epsilon is 0");
  }
}

/// With a clamp of 10.
Doubles gated(Doubles x, const Doubles& up) {
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double gate = std::min(x[i], 10.0);
    x[i] = gate * (1 + std::erf(gate / std::numbers::sqrt2)) / 2 * std::clamp(up[i], -10.0, 10.0);
  }
  return x;
}

void an_activation_gives_its_result_and_gradients() {
  const Floats gates{50, -1, 0.5F};
  const Floats ups{-50, 2, 3};
  const Floats grad_y{1, -2, 4};
  const Tensor x = floats(1, 3, gates);
  const Tensor up = floats(1, 3, ups);
  Tensor y = floats(1, 3);
  activation_forward({.x = floats(1, 6, {50, -1, 0.5F, -50, 2, 3}), .y = {.values = y}},
                     {.activation = Activation::gelu, .clamp = 10, .packed = true});
  assert_true(near(y, gated(wide(gates), wide(ups))));

  Tensor grad_x = floats(1, 3);
  Tensor grad_up = floats(1, 3);
  Tensor again = floats(1, 3);
  activation_backward({.grad_y = floats(1, 3, grad_y),
                       .x = x,
                       .up = up,
                       .grad_x = {.values = grad_x},
                       .grad_up = {.values = grad_up},
                       .y = {.values = again}},
                      {.activation = Activation::gelu, .clamp = 10});
  const auto of_x = [&](const Doubles& at) { return gated(at, wide(ups)); };
  const auto of_up = [&](const Doubles& at) { return gated(wide(gates), at); };
  assert_true(near(grad_x, gradient(of_x, wide(gates), grad_y)));
  assert_true(near(grad_up, gradient(of_up, wide(ups), grad_y)));
  assert_true(holds(again, y.to_vector<float>()));

  activation_backward({.grad_y = up, .x = x, .grad_x = {.values = grad_x}},
                      {.activation = Activation::relu});
  assert_true(holds(grad_x, {-50, 0, 3}));
}

void a_layer_takes_fused_fp8_outputs() {
  Scaler exact(device(), {.power_of_two = true});
  Tensor q = fp8(2, 2, Block::row);
  Tensor q_t = fp8(2, 2, Block::row);
  activation_forward(
      {.x = floats(2, 2, {1, 2, -3, 4}), .y = {.scaler = exact, .quantized = q, .transposed = q_t}},
      {.activation = Activation::relu});
  LinearOptions layer{.recipe = Recipe::row};
  Tensor y = floats(2, 2);
  linear_forward({.x = q, .weight = q, .y = y}, layer);
  assert_true(holds(y, {5, 8, 8, 16}));

  Tensor grad_weight = floats(2, 2);
  layer.accumulate_grad_x = true;
  linear_backward({.grad_y = q,
                   .saved_input = q_t,
                   .saved_weight = q_t,
                   .grad_x = y,
                   .grad_weight = grad_weight,
                   .grad_y_transposed = q_t},
                  layer);
  assert_true(holds(y, {6, 18, 8, 32}) && holds(grad_weight, {1, 2, 2, 20}));
}

void a_copy_casts() {
  Tensor narrow(device(), {.dtype = DType::bfloat16, .rows = 1, .cols = 2});
  copy(floats(1, 2, {257, -259}), narrow);
  assert_true((narrow.to_vector<std::uint16_t>() == std::vector<std::uint16_t>{0x4380, 0xC382}));
}

}  // namespace

int test_norms() {
  const CMUnitTest tests[] = {TEST(a_norm_gives_its_result_and_gradients),
                              TEST(an_activation_gives_its_result_and_gradients),
                              TEST(a_layer_takes_fused_fp8_outputs), TEST(a_copy_casts)};
  return cmocka_run_group_tests_name("norms", tests, nullptr, nullptr);
}
