// The steps that treat each column on its own.
#include "portable/elementwise.h"

#include <algorithm>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {
namespace {

using namespace elementwise;

/// Enough to fill any GPU. It is the same for all, so that their sums have the same bits.
constexpr i64 kSummingBlocks = 512;
/// Fewer are not worth a second launch.
constexpr i64 kFewestRowsOfPart = 4 * portable::kSumRows;

void sum_ranges(const Matrix& x, const Matrix& out, bool accumulate, Sequence& sequence) {
  const portable::Tiling tiles{out.rows, ceil_div(x.cols, portable::kSumCols)};
  sequence.launch(
      sum_rows_kernel(x.dtype), grid_for(tiles),
      portable::SumRowsParams{view_of(x), view_of(out), tiles, ceil_div(x.rows, out.rows),
                              out.dtype, accumulate ? 1 : 0});
  sequence.note("sums ", x, " into ", out, x.has_contiguous_rows() ? "" : ", element by element");
}

}  // namespace

void lower(const SumRows& step, Sequence& sequence) {
  if (step.out.empty()) return;
  const i64 parts = std::min(step.x.rows / kFewestRowsOfPart,
                             ceil_div(kSummingBlocks, ceil_div(step.x.cols, portable::kSumCols)));
  Matrix rest = step.x;
  if (parts > 1) {
    rest = sequence.scratch().take_matrix(DType::float32, parts, step.x.cols);
    sum_ranges(step.x, rest, false, sequence);
  }
  sum_ranges(rest, step.out, step.accumulate, sequence);
}

void lower(const ScaleColumns& step, Sequence& sequence) {
  if (step.out.empty()) return;
  const portable::Teams teams = teams_for(step.out.rows, aligned_vectors(step.out));
  sequence.launch(scale_columns_kernel(step.x.dtype), grid_for(teams.tiles),
                  portable::ScaleColumnsParams{view_of(step.x), view_of(step.factors),
                                               view_of(step.out), teams});
  sequence.note("folds the weight's row scales into ", step.x);
}

void lower(const LiveScales& step, Sequence& sequence) {
  if (step.out.empty()) return;
  sequence.launch(live_scales_kernel(),
                  thread_for_each(step.out.cols * sequence.traits().warp_size),
                  portable::LiveScalesParams{view_of(step.x.codes), view_of(step.x.scales),
                                             view_of(step.out), step.value_bits()});
  sequence.note("leaves out the scales of the weight's rows of zeros");
}

}  // namespace fp8rt::gpu
