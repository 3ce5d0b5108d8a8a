// The cases of tests/vectors/README.md.
#include "support.hpp"

namespace {

using Bytes = std::vector<std::byte>;

Bytes stored(const std::string& name) {
  const std::string contents = read_file("tests/vectors/data/" + name);
  const auto bytes = std::as_bytes(std::span(contents));
  return {bytes.begin(), bytes.end()};
}

struct Inputs {
  Context cpu{{.device = "cpu"}};
  Tensor x = load("x.f32", {.rows = 5, .cols = 136});
  Tensor w = load("w.bf16", {.dtype = DType::bfloat16, .rows = 130, .cols = 136});
  Tensor bias = load("bias.f32", {.rows = 1, .cols = 130});

  Tensor load(const std::string& name, const TensorDesc& desc) const {
    Tensor tensor(cpu, desc);
    tensor.upload(stored(name));
    return tensor;
  }

  Tensor quantized(Scaler& scaler, const Tensor& input, Block block = Block::tensor) const {
    const TensorDesc shape = input.desc();
    Tensor out(
        cpu,
        {.dtype = scaler.desc().format, .rows = shape.rows, .cols = shape.cols, .block = block});
    quantize(scaler, input, out);
    return out;
  }
};

void assert_stored(const Bytes& actual, const std::string& name) {
  if (actual != stored(name)) fail_msg("the bytes differ from %s", name.c_str());
}

void assert_stored(const Tensor& quantized, const std::string& name) {
  assert_stored(quantized.to_vector<std::byte>(), name + ".codes");
  assert_stored(quantized.scales().to_vector<std::byte>(), name + ".scales");
}

void formats() {
  const Inputs in;
  for (const auto& [format, name] : {std::pair{DType::e4m3fn, "e4m3fn"},
                                     {DType::e5m2, "e5m2"},
                                     {DType::e4m3fnuz, "e4m3fnuz"},
                                     {DType::e5m2fnuz, "e5m2fnuz"}}) {
    Scaler dynamic(in.cpu, {.format = format});
    assert_stored(in.quantized(dynamic, in.x, Block::row), name);
  }
}

void product() {
  const Inputs in;
  Scaler dynamic(in.cpu, {.power_of_two = true});
  Tensor y(in.cpu, {.rows = 5, .cols = 130});
  matmul(in.quantized(dynamic, in.x, Block::tile_1x128),
         in.quantized(dynamic, in.w, Block::tile_128x128).transposed(), y, {.bias = in.bias});
  assert_stored(y.to_vector<std::byte>(), "product.f32");
}

void saving() {
  const Inputs in;
  Scaler scaler(in.cpu,
                {.scaling = Scaling::delayed, .format = DType::e5m2, .margin = 1, .history = 4});
  in.quantized(scaler, in.x);
  scaler.update();
  in.quantized(scaler, in.w);
  assert_stored(scaler.save(), "scaler.saved");
}

void resuming() {
  const Inputs in;
  Scaler scaler = Scaler::load(in.cpu, stored("scaler.saved"));
  scaler.update();
  assert_stored(in.quantized(scaler, in.x), "resumed");
}

}  // namespace

int test_vectors() {
  const CMUnitTest tests[] = {TEST(formats), TEST(product), TEST(saving), TEST(resuming)};
  return cmocka_run_group_tests_name("vectors", tests, nullptr, nullptr);
}
