#include "tuning_support.hpp"

#include "core/placeholder.hpp"
#include "core/scratch.hpp"
#include "gpu/cuda/devices.hpp"
#include "gpu/hip/targets.hpp"

namespace fp8rt::test {
namespace {

constexpr Address kNowhere = placeholder_address(256);

Quantized placeholder(i64 rows, i64 cols, Block block) {
  Quantized quantized = padded_quantized(DType::e4m3fn, rows, cols, block);
  quantized.codes.address = quantized.scales.address = kNowhere;
  return quantized;
}

}  // namespace

Matmul matmul_of(i64 m, i64 n, i64 k, DType out, Block a_block, Block b_block) {
  return {.a = placeholder(m, k, a_block),
          .b = placeholder(n, k, b_block),
          .out = Matrix::dense(kNowhere, out, m, n)};
}

GroupedMatmul grouped_of(Ragged ragged, i64 groups, i64 rows, i64 n, i64 k, Block a_block,
                         Block b_block) {
  GroupedMatmul step{.groups = {groups, rows, kNowhere, 0, rows}, .ragged = ragged};
  Matmul& product = step.product;
  if (ragged == Ragged::k) {
    product = matmul_of(n, k, step.groups.padded_rows(), DType::bfloat16, a_block, b_block);
  } else {
    product = matmul_of(rows, n, k, DType::bfloat16, a_block, b_block);
    product.b = product.b.stacked(groups);
  }
  if (ragged == Ragged::none) step.groups = {.count = groups};
  if (ragged != Ragged::rows) product.out = product.out.stacked(groups);
  return step;
}

Matmul with_fused_output(Matmul step) {
  const Quantized out = placeholder(step.m(), step.n(), kLineScales);
  step.out = out.codes;
  step.fused = FusedOutput{{.state = kNowhere}, out.scales, out.block};
  return step;
}

const gpu::Traits& traits() {
  static const gpu::Traits kTraits = gpu::cuda::typical_traits("sm_90");
  return kTraits;
}

std::unique_ptr<Backend> open_stubbed(const Settings& settings) {
  const std::string& named = settings.offline_architecture;
  gpu::Traits typical = traits();
  if (named.starts_with("sm_")) typical = gpu::cuda::typical_traits(named);
  if (named.starts_with("gfx")) typical = gpu::hip::typical_traits(named);
  return std::make_unique<gpu::GpuBackend>(nullptr, gpu::Device{"offline", 0, typical},
                                           std::make_unique<StubCompiler>(), settings);
}

void prepare(Backend& backend, const Step& step) { backend.prepare({&step, 1}); }

std::set<std::string> cached_kernels() {
  std::set<std::string> lines;
  for (const Entry& entry : cache_entries()) {
    if (!entry.is_tuning) lines.insert(entry.contents);
  }
  return lines;
}

std::string explain(Backend& backend, const Step& step) {
  Scratch scratch;
  return backend.explain({&step, 1}, scratch);
}

std::string kernel_of(Backend& backend, const Step& step) {
  const std::string text = explain(backend, step);
  const std::string_view last = split(text, '\n').back();
  return std::string(last.substr(0, last.find(" | ")));
}

Error failure_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& failure) {
    return failure;
  }
  return {FP8RT_OK, ""};
}

jit::Compiled StubCompiler::compile(const jit::Program& program) const {
  if (broken_.contains(program.label)) fail(FP8RT_COMPILE_FAILED, "the stub refuses it");
  return {concat(kMagic, program.label), ""};
}

}  // namespace fp8rt::test
