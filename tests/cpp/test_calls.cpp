// Each call reaches the library with its arguments in place, on the default device. The values are
// small integers under scales that are powers of two, so every device gives them exactly.
#include <cmath>

#include "support.hpp"

namespace {

constexpr ScalerDesc kExact{.power_of_two = true};
constexpr ScalerDesc kDelayed{.scaling = Scaling::delayed, .history = 2};

Tensor exactly(std::int64_t rows, std::int64_t cols, const Floats& values) {
  Tensor q = fp8(rows, cols);
  quantize(Scaler(device(), kExact), floats(rows, cols, values), q);
  return q;
}

Tensor dequantized(const Tensor& q) {
  Tensor x = floats(q.desc().rows, q.desc().cols);
  dequantize(q, x);
  return x;
}

float state_of(const Scaler& scaler, std::size_t index) {
  return scaler.state().to_vector<float>().at(index);
}

void a_context_describes_itself() {
  const Context cpu({.device = "cpu", .cpu_threads = 1});
  assert_true(cpu.info().device == "cpu" && cpu.info().processors == 1);
  assert_true(cpu.kernels().empty());
  const Formats formats = Context({.offline_architecture = "gfx942"}).native_formats();
  assert_true(formats.e4m3 == DType::e4m3fnuz && formats.e5m2 == DType::e5m2fnuz);
  assert_true(formats.in_hardware);

  const std::string report = describe_system({.cache_dir = "/nonexistent/kernels"});
  assert_true(has(report, "/nonexistent/kernels"));
  assert_int_equal(report.find('\0'), std::string::npos);
}

void a_tensor_borrows_memory() {
  const Tensor first = floats(1, 4, {1, 2, 3, 4});
  const Tensor second = floats(1, 4, {5, 6, 7, 8});
  Tensor square = Tensor::wrap(
      device(),
      {.rows = 2, .cols = 2, .layout = Layout::column_major, .address = first.desc().address});
  assert_true(holds(square, {1, 3, 2, 4}));
  square.set_address(second.desc().address);
  assert_true(holds(square, {5, 7, 6, 8}));

  float host[] = {9, 10};
  const TensorDesc backwards{.rows = 1, .cols = 2, .col_stride = -1, .address = &host[1]};
  assert_true(holds(Tensor::wrap(Context({.device = "cpu"}), backwards), {10, 9}));
}

void elements_repeat_only_if_asked_to() {
  const Tensor row = floats(1, 3, {1, 2, 3});
  TensorDesc desc{.rows = 2, .cols = 3, .col_stride = 1, .address = row.desc().address};
  assert_refused(Tensor::wrap(device(), desc), "row_stride is 0");
  desc.layout = Layout::broadcast;
  const Tensor twice = Tensor::wrap(device(), desc);
  assert_true(twice.desc() == desc && holds(twice, {1, 2, 3, 1, 2, 3}));
}

void rows_that_share_a_scale_are_no_output() {
  const Tensor q = exactly(2, 1, {1, 2});
  Tensor last = q.row_range(1, 1);
  assert_refused(quantize(Scaler(device(), kExact), floats(1, 1, {100}), last), "shares a scale");
  assert_true(holds(dequantized(q), {1, 2}));
}

void a_stale_scale_is_not_used() {
  Scaler scaler(device(), kDelayed);
  scaler.update(floats(1, 1, {448}));
  const Tensor x = floats(1, 1, {8 * 448});
  Tensor q = fp8(1, 1);
  for (int i = 0; i <= 1024; ++i) quantize(scaler, x, q);
  assert_true(holds(dequantized(q), {8 * 448}));
}

void a_static_gradient_scaler_shows_its_overflow() {
  Scaler scaler(device(), {.scaling = Scaling::static_, .scale = 1});
  Tensor grad_x = floats(1, 1);
  linear_backward(
      {.grad_y = floats(1, 1, {1000}), .saved_weight = exactly(1, 1, {1}), .grad_x = grad_x},
      {.gradient_scaler = scaler});
  assert_true(std::isnan(grad_x.to_vector<float>().at(0)));
}

void lay_out_foretells_a_tensor() {
  const auto [desc, bytes, scales_bytes] =
      lay_out({.dtype = DType::e4m3fn, .rows = 3, .cols = 1000, .block = Block::row});
  TensorDesc made = fp8(3, 1000, Block::row).desc();
  made.address = made.scales_address = {};
  made.alignment = desc.alignment;
  assert_true(made == desc);
  assert_true(bytes >= 3000 && scales_bytes >= 12 && scales_bytes < bytes);
}

void quantize_takes_its_options() {
  const Tensor x = floats(2, 2, {1, 2, 3, 4});
  Tensor q = fp8(2, 2, Block::row);
  Tensor q_t = fp8(2, 2, Block::row);
  quantize(Scaler(device(), kExact), x, q,
           {.out_transposed = q_t,
            .amax = floats(2, 1, {448, 224}),
            .amax_transposed = floats(2, 1, {112, 56})});
  assert_true(holds(q.scales(), {1, 0.5F}));
  assert_true(holds(q_t.scales(), {0.25F, 0.125F}));

  Tensor duplicate = fp8(2, 2, Block::row);
  copy(q_t, duplicate);
  assert_true(holds(dequantized(duplicate), {1, 3, 2, 4}));
}

void matmul_takes_its_options() {
  const Tensor a = exactly(2, 3, {1, 2, 4, 0, -1, 2});
  Tensor y = floats(2, 2, {100, 200, 300, 400});
  matmul(a, a.transposed(), y, {.bias = floats(1, 2, {1, 2}), .accumulate = true});
  assert_true(holds(y, {122, 208, 307, 407}));

  matmul(a, a.transposed(), y,
         {.residual = floats(2, 2, {100, 1, 10, 20}),
          .alpha = -2,
          .beta = 3,
          .activation = Activation::relu});
  assert_true(holds(y, {258, 0, 18, 50}));
  linear_forward({.x = a, .weight = a, .y = y, .residual = y});
  assert_true(holds(y, {279, 6, 24, 55}));

  Scaler quarter(device(), {.scaling = Scaling::static_, .scale = 0.25F});
  Tensor q = fp8(2, 2);
  matmul(a, a.transposed(), q, {.out_scaler = quarter});
  assert_true(holds(dequantized(q), {20, 6, 6, 5}));  // 21 is halfway between two codes.

  Tensor half(device(), {.dtype = DType::bfloat16, .rows = 2, .cols = 3});
  copy(floats(2, 3, {1, 0, 0, 0, 0, 17}), half);
  matmul(half, a.transposed(), y);
  assert_true(holds(y, {1, 0, 68, 34}));
  assert_refused(matmul(a, a.transposed(), y, {.config = "nonsense"}), "nonsense");
}

void a_scaler_steps_freezes_and_is_restored() {
  Scaler scaler(device(), kDelayed);
  assert_true(scaler.desc() == kDelayed);
  quantize(scaler, floats(1, 2, {3, -7}), {});
  assert_true(state_of(scaler, state_index::pending) == 7);
  scaler.update(floats(1, 1, {112}));
  const Floats stepped{0.25F, 4, 0, 0, 112, 0};
  assert_true(holds(scaler.state(), stepped));

  const std::vector<std::byte> saved = scaler.save();
  scaler.set_frozen(true);
  scaler.reset();
  assert_true(holds(scaler.state(), {0, 0, 0, 1, 0, 0}));
  scaler.restore(saved);
  assert_true(holds(scaler.state(), stepped));
  assert_refused(Scaler::load(device(), std::span(saved).first(9)), "invalid: fp8rt_scaler_load");
}

void a_scaler_borrows_state() {
  const Tensor first = floats(1, 6, Floats(6, 1));
  const Tensor second = floats(1, 6, Floats(6, 1));
  Scaler scaler = Scaler::wrap(device(), kDelayed, first.desc().address);
  assert_true(holds(scaler.state(), Floats(6, 1)));
  scaler.set_address(second.desc().address);
  scaler.initialize();
  assert_true(holds(first, Floats(6, 1)));
  assert_true(holds(second, Floats(6, 0)));
}

void a_group_gathers_and_updates() {
  Scaler scalers[] = {{device(), kDelayed}, {device(), kDelayed}};
  quantize(scalers[0], floats(1, 2, {3, -7}), {});
  quantize(scalers[1], floats(1, 2, {3, 2}), {});
  Tensor amaxes = floats(1, 2);
  Group(device(), {scalers[1], scalers[0]}).gather(amaxes);
  assert_true(holds(amaxes, {3, 7}));

  Group(device(), scalers).update(amaxes);
  assert_true(state_of(scalers[0], state_index::history) == 3);
  assert_true(state_of(scalers[1], state_index::history) == 7);
}

void a_layer_gives_its_three_products() {
  Scaler operands(device(), kExact);
  Scaler gradients(device(), {.format = DType::e5m2, .power_of_two = true});
  const LinearOptions options{
      .input_scaler = operands, .weight_scaler = operands, .gradient_scaler = gradients};
  const Tensor x = floats(1, 3, {1, 2, 3});
  const Tensor weight = floats(2, 3, {1, 0, -1, 2, 1, 0});
  Tensor saved_input(device(), saved_input_desc(x, weight, options));
  Tensor saved_weight(device(), saved_weight_desc(x, weight, options));
  Tensor y = floats(1, 2);
  linear_forward({.x = x,
                  .weight = weight,
                  .bias = floats(1, 2, {10, 20}),
                  .y = y,
                  .saved_input = saved_input,
                  .saved_weight = saved_weight},
                 options);
  assert_true(holds(y, {8, 24}));

  Tensor grad_x = floats(1, 3);
  Tensor grad_weight = floats(2, 3);
  Tensor grad_bias = floats(1, 2);
  linear_backward({.grad_y = floats(1, 2, {1, 2}),
                   .saved_input = saved_input,
                   .saved_weight = saved_weight,
                   .grad_x = grad_x,
                   .grad_weight = grad_weight,
                   .grad_bias = grad_bias},
                  options);
  assert_true(holds(grad_x, {5, 2, -1}));
  assert_true(holds(grad_weight, {1, 2, 3, 2, 4, 6}));
  assert_true(holds(grad_bias, {1, 2}));
}

void a_graph_runs_when_launched() {
  const Stream stream(device());
  const Stream other(device());
  assert_int_not_equal(stream.value(), other.value());
  Tensor x = floats(1, 2, {1, 2});
  Tensor y = floats(1, 2);
  copy(x, y);
  device().synchronize();
  x.upload(Floats{3, 4});
  Graph graph = Graph::record(device(), stream, [&] { copy(x, y, {.stream = stream}); });
  assert_true(holds(y, {1, 2}, {.stream = stream}));

  Event start(device());
  Event end(device());
  start.record(stream);
  assert_refused(end.since(start), "end has no time");
  graph.launch(stream);
  end.record(stream);
  end.make_wait(other);
  assert_true(holds(y, {3, 4}, {.stream = other}));
  end.synchronize();
  assert_true(end.since(start).count() >= 0);
}

void a_recording_that_throws_is_abandoned() {
  const Stream stream(device());
  const Run run{.stream = stream};
  Tensor x = floats(1, 1, {1});
  assert_refused(Graph::record(device(), stream, [&] { x.upload(Floats{2}, run); }),
                 "cannot capture a transfer");
  x.upload(Floats{3}, run);
  assert_true(holds(x, {3}, run));
}

void a_plan_sizes_the_workspace() {
  const Tensor x = floats(1, 3, {1, 2, 3});
  Tensor y = floats(1, 1, {-1});
  Scaler scaler(device(), kExact);
  const auto forward = [&](const Run& run) {
    linear_forward({.x = x, .weight = x, .y = y}, {.input_scaler = scaler, .weight_scaler = scaler},
                   run);
  };
  Plan plan(device());
  forward({.plan = plan});
  assert_true(holds(y, {-1}));
  assert_true(has(plan.explain(), "matmul"));

  const std::uint64_t bytes = plan.workspace_bytes();
  const Tensor workspace(
      device(), {.dtype = DType::uint8, .rows = 1, .cols = static_cast<std::int64_t>(bytes)});
  const Address address = workspace.desc().address;
  assert_refused(forward({.workspace = address, .workspace_bytes = 1}), "workspace");
  forward({.workspace = address, .workspace_bytes = bytes});
  assert_true(holds(y, {14}));
}

void a_graph_keeps_a_workspace_that_a_tensor_owns() {
  const Context context({.check_addresses = true});
  const Stream stream(context);
  Tensor x(context, {.rows = 1, .cols = 3});
  Tensor y(context, {.rows = 1, .cols = 1});
  x.upload(Floats{1, 2, 4});
  // So large that freeing it unmaps it, which check_addresses can see.
  constexpr int kBytes = 1 << 26;
  Tensor workspace(context, {.dtype = DType::uint8, .rows = 1, .cols = kBytes});
  const Run run{.stream = stream, .workspace = workspace.desc().address, .workspace_bytes = kBytes};
  Scaler scaler(context, kExact);
  const auto forward = [&] {
    linear_forward({.x = x, .weight = x, .y = y}, {.input_scaler = scaler, .weight_scaler = scaler},
                   run);
  };
  Graph graph = Graph::record(context, stream, forward);
  workspace = {};
  forward();
  y.upload(Floats{0}, run);
  graph.launch(stream);
  assert_true(holds(y, {21}, run));
}

void a_listed_config_can_be_pinned() {
  const Context hopper({.offline_architecture = "sm_90"});
  const Tensor a = Tensor::wrap(
      hopper, {.dtype = DType::e4m3fn, .rows = 64, .cols = 128, .layout = Layout::row_major});
  Tensor y = Tensor::wrap(hopper, {.rows = 64, .cols = 64, .layout = Layout::row_major});
  Plan plan(hopper);
  matmul(a, a.transposed(), y, {}, {.plan = plan});
  const std::vector<std::string> configs = plan.configs(Space::exhaustive);
  assert_true(configs.size() > plan.configs().size());
  assert_false(has(plan.explain(), configs.back()));

  Plan pinned(hopper);
  matmul(a, a.transposed(), y, {.config = configs.back().c_str()}, {.plan = pinned});
  assert_true(has(pinned.explain(), configs.back()));
}

void text_may_grow_while_it_is_fetched() {
  std::string text = "a";
  const auto growing = [&](char* buffer, std::uint64_t capacity, std::uint64_t* size,
                           fp8rt_error*) {
    if (text.size() < 3) text += 'b';
    *size = text.size() + 1;
    if (buffer && capacity < *size) return FP8RT_INVALID;
    if (buffer) buffer[text.copy(buffer, capacity)] = '\0';
    return FP8RT_OK;
  };
  assert_true(detail::call_for_text(growing) == "abb");
}

}  // namespace

int test_calls() {
  const CMUnitTest tests[] = {TEST(a_context_describes_itself),
                              TEST(a_tensor_borrows_memory),
                              TEST(elements_repeat_only_if_asked_to),
                              TEST(rows_that_share_a_scale_are_no_output),
                              TEST(a_stale_scale_is_not_used),
                              TEST(a_static_gradient_scaler_shows_its_overflow),
                              TEST(lay_out_foretells_a_tensor),
                              TEST(quantize_takes_its_options),
                              TEST(matmul_takes_its_options),
                              TEST(a_scaler_steps_freezes_and_is_restored),
                              TEST(a_scaler_borrows_state),
                              TEST(a_group_gathers_and_updates),
                              TEST(a_layer_gives_its_three_products),
                              TEST(a_graph_runs_when_launched),
                              TEST(a_recording_that_throws_is_abandoned),
                              TEST(a_plan_sizes_the_workspace),
                              TEST(a_graph_keeps_a_workspace_that_a_tensor_owns),
                              TEST(a_listed_config_can_be_pinned),
                              TEST(text_may_grow_while_it_is_fetched)};
  return cmocka_run_group_tests_name("calls", tests, nullptr, nullptr);
}
