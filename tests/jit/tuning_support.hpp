// What the tuner's suites share: matmul steps, and a compiler that takes no time.
#pragma once

#include <set>

#include "core/error.hpp"
#include "gpu/backend.hpp"
#include "support.hpp"

namespace fp8rt::test {

constexpr Block kRowScales{1, Block::kWhole};
constexpr Block kLineScales{1, Block::kLength};
constexpr Block kSquareScales{Block::kLength, Block::kLength};

/// Every matrix is a placeholder, so whatever touches one crashes.
Matmul matmul_of(i64 m, i64 n, i64 k, DType out = DType::bfloat16, Block a_block = {},
                 Block b_block = {});

/// With `rows` in all groups together, or in a batch in each. The weights are [groups, n, k].
GroupedMatmul grouped_of(Ragged ragged, i64 groups, i64 rows, i64 n, i64 k, Block a_block = {},
                         Block b_block = {});

/// The same product, with an FP8 output in blocks of 1x128.
Matmul with_fused_output(Matmul step);

/// Of a typical H100.
const gpu::Traits& traits();
/// An offline back end with a StubCompiler, for sm_90 unless the settings name an architecture.
std::unique_ptr<Backend> open_stubbed(const Settings& settings = {});
void prepare(Backend& backend, const Step& step);
std::set<std::string> cached_kernels();

std::string explain(Backend& backend, const Step& step);
/// The line of the last kernel that the step would launch.
std::string kernel_of(Backend& backend, const Step& step);

/// The failure of `body`, or one whose status is FP8RT_OK.
Error failure_of(const std::function<void()>& body);

/// Its machine code is kMagic and then the kernel's line.
class StubCompiler : public jit::Compiler {
 public:
  static constexpr std::string_view kMagic = "\177ELF";

  /// The kernels of those lines do not compile.
  explicit StubCompiler(std::set<std::string> broken = {}) : broken_(std::move(broken)) {}

  std::vector<std::string> options() const override { return {}; }
  std::string identity() override { return "stub"; }
  bool load() override { return true; }
  bool can_run_output_of(std::string_view identity) const override { return identity == "stub"; }
  std::string describe() override { return "a stub"; }
  jit::Compiled compile(const jit::Program& program) const override;

 private:
  std::set<std::string> broken_;
};

}  // namespace fp8rt::test
