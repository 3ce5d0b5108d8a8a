// The steps that treat each column on its own.
#include "portable/elementwise.h"

#include <algorithm>
#include <bit>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {
namespace {

using namespace elementwise;

/// Enough to fill any GPU. It is the same for all, so that their sums have the same bits.
constexpr i64 kSummingBlocks = 512;
/// Four reads for each thread of a wide tile.
constexpr i64 kFewestRowsOfPart = 128;
/// Up to so many rows, narrow tiles are quicker than a second launch.
constexpr i64 kMostRowsOfNarrowTile = 1024;
constexpr int kNarrowTileBytes = 128;

void sum_ranges(const Matrix& x, const Matrix& out, bool accumulate, Sequence& sequence) {
  const bool is_narrow =
      out.rows == 1 && x.rows > kFewestRowsOfPart / 2 && x.rows <= kMostRowsOfNarrowTile;
  const int width = is_narrow ? kNarrowTileBytes / size_of(x.dtype) : portable::kThreads;
  const portable::Tiling tiles{out.rows, ceil_div(x.cols, width)};
  sequence.launch(
      sum_rows_kernel(x.dtype), grid_for(tiles),
      portable::SumRowsParams{view_of(x), view_of(out), tiles, ceil_div(x.rows, out.rows),
                              std::countr_zero(static_cast<u32>(width / portable::kVectorLength)),
                              out.dtype, accumulate ? 1 : 0});
  sequence.note("sums ", x, " into ", out, x.has_contiguous_rows() ? "" : ", element by element");
}

}  // namespace

void lower(const SumRows& step, Sequence& sequence) {
  if (step.out.empty()) return;
  const i64 parts = std::min(step.x.rows / kFewestRowsOfPart,
                             ceil_div(kSummingBlocks, ceil_div(step.x.cols, portable::kThreads)));
  Matrix rest = step.x;
  if (parts > 1 && step.x.rows > kMostRowsOfNarrowTile) {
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
