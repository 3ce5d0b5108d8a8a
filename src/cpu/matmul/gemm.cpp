#include "cpu/matmul/gemm.hpp"

#include <array>

namespace fp8rt::cpu {
namespace {

/// Calls `use` with the method that suits the product or its transpose. The choice never depends on
/// the number of threads.
template <class Use>
auto with_method(const Machine& machine, const Matmul& step, const Use& use) {
  const Gemm given = Gemm::of(step);
  const Gemm flipped = given.transposed();
  for (const Gemm* gemm : {&given, &flipped}) {
    if (!is_fp8(gemm->b.codes.dtype)) continue;
    // The other two methods add in the order of K, and so give the same bits as each other.
    if (!machine.batch_invariant && DotGemv::suits(*gemm)) return use(DotGemv(machine, *gemm));
    if (AxpyGemv::suits(*gemm)) return use(AxpyGemv(machine, *gemm));
  }
  return use(BlockedGemm(machine, prefers_transpose(given.out) ? flipped : given));
}

}  // namespace

u64 scratch_bytes(const Machine& machine, const Matmul& step) {
  return with_method(machine, step, [](const auto& method) { return method.scratch_bytes(); });
}

void run(const Machine& machine, const Matmul& step, Address scratch) {
  with_method(machine, step, [scratch](const auto& method) { method.run(scratch); });
}

std::string explain(const Machine& machine, const Matmul& step) {
  return concat("matmul ", step.m(), 'x', step.n(), 'x', step.k(), " isa=", machine.kernels.name,
                ' ',
                with_method(machine, step, [](const auto& method) { return method.explain(); }));
}

Gemm Gemm::of(const Matmul& step) {
  Gemm gemm{step.a,        step.b,     step.out,  step.bias,
            step.addend(), step.alpha, step.beta, step.activation};
  if (gemm.bias) {
    gemm.bias->rows = step.m();
    gemm.bias->row_stride = 0;
  }
  return gemm;
}

Gemm Gemm::transposed() const {
  const auto flipped = [](const std::optional<Matrix>& matrix) {
    return matrix ? std::optional(matrix->transposed()) : matrix;
  };
  return {b, a, out.transposed(), flipped(bias), flipped(residual), alpha, beta, activation};
}

void decode_operand(const Kernels& kernels, DType dtype, Address first, i64 count, float factor,
                    float* values) {
  if (is_fp8(dtype)) {
    kernels.format(dtype).decode(pointer<const u8>(first), count, {.all = factor}, values);
    return;
  }
  kernels.real(dtype).widen(pointer<const void>(first), count, values);
  if (factor == 1) return;
  for (float& value : std::span(values, static_cast<size_t>(count))) value *= factor;
}

void run_epilogue(const Kernels& kernels, const Gemm& gemm, const Tile& tile, const double* totals,
                  i64 totals_pitch) {
  // An empty sum is 0 whatever the scales are.
  const bool needs_scales = !gemm.scales_each_block() && gemm.k() > 0;
  std::array<double, kMostTileCols> col_scales;
  std::array<float, kMostTileCols> bias;
  std::array<float, kMostTileCols> values;
  for (i64 col = 0; col < tile.cols; ++col) {
    col_scales[col] = needs_scales ? scale_at(gemm.b, tile.col + col, 0) : 1;
    bias[col] = 0;
  }

  for (i64 row = 0; row < tile.rows; ++row) {
    const Tile line{tile.row + row, tile.col, 1, tile.cols};
    const Matrix out = line.of(gemm.out);
    if (gemm.bias && (row == 0 || gemm.bias->row_stride != 0)) {
      read_row(kernels, line.of(*gemm.bias), bias.data());
    }
    if (gemm.residual) {
      read_row(kernels, line.of(*gemm.residual), values.data());
    } else {
      std::fill_n(values.data(), tile.cols, 0.0F);
    }
    const double row_scale = gemm.alpha * (needs_scales ? scale_at(gemm.a, line.row, 0) : 1);
    kernels.epilogue_row({totals + row * totals_pitch, row_scale, col_scales.data(), bias.data(),
                          gemm.beta, values.data()},
                         tile.cols);
    if (gemm.activation) {
      with_activation(*gemm.activation, [&]<class Tag>(Tag) {
        for (float& value : std::span(values).first(static_cast<size_t>(tile.cols))) {
          value = activate<Tag::kKind, HostMath>(value).value;
        }
      });
    }
    write_row(kernels, values.data(), out);
  }
}

}  // namespace fp8rt::cpu
