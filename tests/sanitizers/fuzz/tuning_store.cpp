// Stored winners, as a key's line and then a winner's. No stored line makes a call fail, and a
// caller who pins the same line is either served or refused.
#include "../../jit/tuning_support.hpp"
#include "gpu/elementwise/strategy.hpp"
#include "gpu/tuning/key.hpp"
#include "target.hpp"

namespace fp8rt::fuzz {
namespace {

using gpu::tuning::Key;
using gpu::tuning::Layout;

/// A step that looks for that key, unless the key is no call's.
std::optional<Matmul> step_of(const Key& key) {
  constexpr i64 kLongest = i64{1} << 22;
  const auto in_range = [](i64 size) { return size > 0 && size <= kLongest; };
  if (!in_range(key.m.first) || !in_range(key.n) || !in_range(key.k)) return std::nullopt;
  if (is_fnuz(key.a) != is_fnuz(key.b)) return std::nullopt;
  Matmul step = test::matmul_of(key.m.first, key.n, key.k, key.out, key.a_block, key.b_block);
  step.a.codes.dtype = key.a;
  step.b.codes.dtype = key.b;
  step.accumulate = key.accumulate;
  step.fast_accum = key.fast_accum;
  if (key.bias) step.bias = Matrix::dense(step.out.address, DType::float32, 1, key.n);
  if (key.layout != Layout::rows) {
    step.out.row_stride = key.layout == Layout::columns ? 1 : 2;
    step.out.col_stride = 2 * step.m();
  }
  return step;
}

std::unique_ptr<Backend> open(const std::string& architecture) {
  return test::open_stubbed({.offline_architecture = architecture, .cache_dir = cache_dir()});
}

PlantedFile plant(const jit::Record& record) {
  static const auto kFolder =
      jit::RecordFolder::create(cache_dir(), jit::Part::tuning, jit::Audience::owner);
  return {kFolder.path_of(kFolder.name_of(record.key, "")), jit::encode(record)};
}

void test_winner(const std::string& architecture, const std::string& subject,
                 const std::string& winner) {
  const auto backend = open(architecture);
  const char* format = subject.starts_with("quantize") ? "quantize tuning 1" : "matmul tuning 1";
  const PlantedFile file = plant({{subject, backend->info().name, format}, "", winner});

  const std::optional<Key> key = Key::parse(subject);
  Matmul step = (key ? step_of(*key) : std::nullopt).value_or(test::matmul_of(300, 500, 700));
  require(!test::explain(*backend, step).empty());
  step.config = winner;
  const Error refusal = test::failure_of([&] { test::explain(*backend, step); });
  require(refusal.status() <= FP8RT_UNSUPPORTED, refusal.what());
}

/// Stores the line as the winner of a quantizing, and explains that.
std::string explain_with_strategy(const std::string& line) {
  const Matmul operands = test::matmul_of(3072, 4096, 4096);
  const Quantize step{
      .scaler = {.recipe = {.format = DType::e4m3fn}}, .x = operands.out, .outs = {operands.a}};
  const std::string subject =
      gpu::tuning::key_of(gpu::elementwise::Fragments(step), test::traits());
  const PlantedFile file = plant({{subject, test::traits().name, "quantize tuning 1"}, "", line});
  return test::explain(*open("sm_90"), step);
}

void test_strategy(const std::string& line) {
  static const bool kFindsWinners =
      explain_with_strategy("strategy=split blocks=128").find("(tuned)") != std::string::npos;
  require(kFindsWinners && !explain_with_strategy(line).empty());

  using gpu::elementwise::parse_strategy;
  gpu::elementwise::Strategy strategy;
  const Error refusal = test::failure_of([&] { strategy = parse_strategy(line); });
  require(refusal.status() <= FP8RT_INVALID, refusal.what());
  require(parse_strategy(concat(strategy)) == strategy);
}

}  // namespace

void test_input(std::string_view bytes) {
  const size_t end = bytes.find('\n');
  const std::string subject(bytes.substr(0, end));
  const std::string winner(bytes.substr(end + 1));
  for (const char* architecture : {"sm_90", "sm_89", "gfx942"}) {
    test_winner(architecture, subject, winner);
  }
  test_strategy(winner);
}

}  // namespace fp8rt::fuzz
