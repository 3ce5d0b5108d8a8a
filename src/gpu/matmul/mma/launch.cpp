#include "gpu/matmul/mma/launch.hpp"

#include <algorithm>

#include "gpu/matmul/mma/families.hpp"
#include "gpu/matmul/mma/fit.hpp"
#include "mma/matmul.h"

namespace fp8rt::gpu::matmul {
namespace {

/// HIP counts a grid's threads in 32 bits.
constexpr i64 kMostBlocks = i64{1} << 22;

mma::Operand operand_of(const Quantized& operand, const std::optional<Matrix>& bias) {
  const Matrix& scales = operand.scales;
  return {.codes = operand.codes.address,
          .pitch = operand.codes.pitch_bytes(),
          .scales = scales.address,
          .scale_row_bytes = operand.block.down == Block::kWhole ? 0 : scales.pitch_bytes(),
          .scale_k_bytes =
              operand.block.across == Block::kWhole ? 0 : scales.transposed().pitch_bytes(),
          .bias = bias ? bias->address : 0,
          .bias_bytes = bias ? bias->transposed().pitch_bytes() : 0,
          .bias_dtype = bias ? bias->dtype : DType::float32,
          .scale_row_shift = operand.block.down == Block::kLength ? 7 : 0,
          .rows = static_cast<i32>(operand.codes.rows)};
}

mma::Output output_of(const Matrix& out, bool accumulate) {
  return {.address = out.address,
          .row_bytes = out.pitch_bytes(),
          .col_bytes = out.transposed().pitch_bytes(),
          .dtype = out.dtype,
          .aligned = out.has_aligned_rows(mma::kRunLength * size_of(out.dtype)) ? 1 : 0,
          .accumulate = accumulate ? 1 : 0};
}

}  // namespace

void launch_mma(const Matmul& step, const MmaConfig& config, Sequence& sequence) {
  const Traits& traits = sequence.traits();
  const Problem problem = Problem::of(step);
  const Oriented view(step);
  const mma::Tile tile = tile_of(config, problem, traits);
  const i64 tiles_down = ceil_div(problem.m, config.rows);
  const mma::MatmulParams params{
      .lhs = operand_of(view.a, view.exchanged ? step.bias : std::nullopt),
      .rhs = operand_of(view.b, view.exchanged ? std::nullopt : step.bias),
      .out = output_of(view.out, step.accumulate),
      .k = static_cast<u32>(problem.k),
      .tiles_down = static_cast<u32>(tiles_down),
      .tiles_across = static_cast<u32>(ceil_div(problem.n, config.cols)),
      .band = static_cast<u32>(std::min<i64>(config.band, tiles_down))};

  const i64 blocks =
      std::min(tile_count(config, problem), traits.limited ? traits.multiprocessors : kMostBlocks);
  sequence.launch(kernel_for(config, problem),
                  {.grid = {static_cast<u32>(blocks), 1, 1},
                   .threads = static_cast<u32>(tile.threads()),
                   .shared_bytes = config.amd ? 0 : static_cast<u32>(tile.shared_bytes()),
                   .dependent = true},
                  params);
  sequence.note(config);
}

}  // namespace fp8rt::gpu::matmul
