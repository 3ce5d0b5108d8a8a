#include "gpu/matmul/portable.hpp"

#include <algorithm>

#include "gpu/elementwise/layout.hpp"
#include "gpu/matmul/problem.hpp"
#include "portable/matmul.h"

namespace fp8rt::gpu {
namespace {

using namespace elementwise;

std::vector<Kernel> list_kernels(const Traits& /*traits*/, Space /*space*/) {
  return {Kernel{&kPortableMatmul}};
}

portable::MatmulOperand operand_of(const Quantized& operand) {
  return {view_of(operand.codes), view_of(operand.scales), shape_of(operand.block),
          operand.codes.dtype, is_real(operand.codes.dtype) ? 1 : 0};
}

portable::MatmulParams params_of(const Matmul& step) {
  return {
      .a = operand_of(step.a),
      .b = operand_of(step.b),
      .out = view_of(step.out),
      .bias = step.bias ? view_of(*step.bias) : portable::View{},
      .tiles = tiles_of(step.out, portable::kMatmulTile),
      .out_dtype = step.out.dtype,
      .bias_dtype = step.bias ? step.bias->dtype : DType::float32,
      .epilogue = matmul::epilogue_params(step, false, 1),
  };
}

}  // namespace

const KernelFamily kPortableMatmul{"portable_matmul", "portable/matmul.cu", {}, list_kernels};

void lower_portable(const Matmul& step, Sequence& sequence) {
  const portable::MatmulParams params = params_of(step);
  sequence.launch(Kernel{&kPortableMatmul}, grid_for(params.tiles, portable::kMatmulThreads),
                  params);
  sequence.note("multiplies in float32, without tensor cores");
}

void lower_repair(const Matmul& step, Sequence& sequence) {
  // The blocks nearly always end at once, so there are only enough to keep the rare case short.
  constexpr double kProductsOfBlock = 0x1p30;
  const double wanted =
      static_cast<double>(step.out.elements()) * static_cast<double>(step.k()) / kProductsOfBlock;
  const double blocks = std::clamp<double>(wanted, 1, 2 * sequence.traits().multiprocessors);
  portable::MatmulParams params = params_of(step);
  params.only_repairs = 1;
  sequence.launch(Kernel{&kPortableMatmul},
                  grid_for(params.tiles, portable::kMatmulThreads, static_cast<i64>(blocks)),
                  params);
}

}  // namespace fp8rt::gpu
