// Saved scalers. Whatever loads is kept whole, gives sound scales, and can be saved again.
#include <algorithm>
#include <array>
#include <cmath>

#include "accepted.hpp"

namespace fp8rt::fuzz {
namespace {

constexpr size_t kStateOffset = 40;

void take_a_step(Scaler& scaler) {
  Tensor x(cpu(), {.rows = 1, .cols = 3});
  x.upload(std::array{1.F, -300.F, 1e-9F});
  Tensor q(cpu(), {.dtype = scaler.desc().format, .rows = 1, .cols = 3});
  quantize(scaler, x, q);
  const float scale = q.scales().to_vector<float>().front();
  require(std::isfinite(scale) && scale > 0);
  scaler.update();
}

void test_state(std::string_view text) {
  const auto bytes = std::as_bytes(std::span(text));
  Scaler scaler;
  if (!is_accepted([&] { scaler = Scaler::load(cpu(), bytes); })) {
    Scaler other(cpu(), {.scaling = Scaling::delayed, .format = DType::e5m2, .history = 4});
    const std::vector<std::byte> before = other.save();
    require(!is_accepted([&] { other.restore(bytes); }) && other.save() == before);
    return;
  }
  const std::vector<std::byte> state = scaler.state().to_vector<std::byte>();
  require(std::ranges::equal(state, bytes.subspan(kStateOffset, state.size())));
  const std::vector<std::byte> saved = scaler.save();
  for (int step = 0; step < 2; ++step) {
    take_a_step(scaler);
    require(Scaler::load(cpu(), scaler.save()).save() == scaler.save());
  }
  scaler.restore(bytes);
  require(scaler.save() == saved);
}

}  // namespace

void test_input(std::string_view bytes) {
  test_state(bytes);
  test_state(resealed(bytes));
}

}  // namespace fp8rt::fuzz
