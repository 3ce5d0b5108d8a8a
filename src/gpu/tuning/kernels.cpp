#include "gpu/tuning/kernels.hpp"

#include <array>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/matmul/portable.hpp"

namespace fp8rt::gpu {
namespace tuning {
namespace {

using namespace elementwise;

/// Enough to fill a GPU a few times over. Each then loops.
constexpr i64 kMostFillBlocks = 4096;

/// No heuristic launches these, so a cache that is baked for running does without them.
template <const KernelFamily* Family>
std::vector<Kernel> only_for_tuning(const Traits& /*traits*/, Space space) {
  if (space != Space::exhaustive) return {};
  return {Kernel{Family}};
}

const KernelFamily kRandom{"random", "portable/random.cu", {}, only_for_tuning<&kRandom>};
const KernelFamily kCompare{"compare", "portable/compare.cu", {}, only_for_tuning<&kCompare>};

/// The most that rounding to `dtype` moves a value, relative to it.
float rounding_of(DType dtype) {
  if (dtype == DType::float32) return 0;
  return dtype == DType::float16 ? 0x1p-11F : 0x1p-8F;
}

}  // namespace

std::vector<Kernel> matmul_support_kernels() {
  return {{&kPortableMatmul}, {&kRandom}, {&kCompare}};
}

std::vector<Kernel> quantize_support_kernels(DType input) {
  return {{&kRandom},
          {&kCompare},
          fill_kernel(),
          amax_rows_kernel(input),
          dequantize_kernel(DType::float32)};
}

void fill_random(Extent extent, DType dtype, portable::Distribution distribution, float factor,
                 u32 seed, Sequence& sequence) {
  const i64 count = static_cast<i64>(extent.end - extent.first) / size_of(dtype);
  const portable::Tiling tiles{1, ceil_div(count, portable::kThreads)};
  sequence.launch(Kernel{&kRandom}, grid_for(tiles, portable::kThreads, kMostFillBlocks),
                  portable::RandomParams{extent.first, count, dtype, distribution, factor, seed});
}

int compare(const Matrix& got, const Matrix& exact, Address error_sums, Sequence& sequence) {
  const bool flipped = is_column_major(got);
  const portable::View view = view_of(flipped ? got.transposed() : got);
  const portable::CompareParams params{
      .got = view,
      .exact = view_of(flipped ? exact.transposed() : exact),
      .tiles = {view.rows, ceil_div(view.cols, portable::kThreads)},
      .error_sums = error_sums,
      .dtype = got.dtype,
      .rounding = rounding_of(got.dtype),
      .flipped = flipped ? 1 : 0};
  const Geometry geometry = grid_for(params.tiles, portable::kThreads, kMostErrorSums);
  sequence.launch(Kernel{&kCompare}, geometry, params);
  return static_cast<int>(geometry.grid[0] * geometry.grid[1]);
}

}  // namespace tuning

std::span<const KernelFamily* const> tuning_families() {
  static constexpr std::array kFamilies{&tuning::kRandom, &tuning::kCompare};
  return kFamilies;
}

}  // namespace fp8rt::gpu
