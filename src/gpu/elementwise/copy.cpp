// The steps that move or convert elements one by one.
#include <algorithm>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"
#include "portable/elementwise.h"

namespace fp8rt::gpu {
namespace {

using namespace elementwise;

Copy transposed_if(bool condition, const Copy& step) {
  return condition ? Copy{step.x.transposed(), step.out.transposed()} : step;
}

Geometry grid_for_stack(const portable::Tiling& tiles, const Copy& step) {
  Geometry geometry = grid_for(tiles);
  geometry.grid[2] = static_cast<u32>(step.out.matrices);
  return geometry;
}

portable::StackSteps stack_steps(const Copy& step) {
  return {step.x.matrix_bytes(), step.out.matrix_bytes()};
}

void copy_rows(const Copy& step, Sequence& sequence) {
  const bool dense = !step.out.is_stack() && step.x.is_dense() && step.out.is_dense();
  const Matrix x = dense ? as_one_row(step.x) : step.x;
  const Matrix out = dense ? as_one_row(step.out) : step.out;
  const int size = size_of(x.dtype);
  const int length = step.casts() ? portable::kVectorLength : portable::kAccessBytes / size;
  const portable::Teams teams = teams_for(x.rows, aligned_vectors(out, length));
  sequence.launch(step.casts() ? convert_rows_kernel(x.dtype, out.dtype) : copy_rows_kernel(size),
                  grid_for_stack(teams.tiles, step),
                  portable::CopyRowsParams{view_of(x), view_of(out), teams, stack_steps(step)});
}

void copy_tiles(const Copy& step, Sequence& sequence) {
  const int size = size_of(step.x.dtype);
  const portable::Tiling tiles = tiles_of(step.x);
  sequence.launch(copy_tiles_kernel(size), grid_for_stack(tiles, step),
                  portable::CopyTilesParams{view_of(step.x), view_of(step.out.transposed()), tiles,
                                            stack_steps(step)});
  if (sequence.purpose() == Purpose::prepare) sequence.also_prepare(copy_rows_kernel(size));
}

}  // namespace

void lower(const Copy& step, Sequence& sequence) {
  const Matrix& x = step.x;
  if (x.empty()) return;
  if (step.casts()) {
    copy_rows(transposed_if(is_column_major(step.out), step), sequence);
  } else if (is_column_major(x) == is_column_major(step.out)) {
    copy_rows(transposed_if(is_column_major(x), step), sequence);
  } else if (std::min(x.rows, x.cols) < portable::kVectorLength) {
    // Tiles would be nearly empty, and steps along the long side are short in both matrices.
    copy_rows(transposed_if(x.rows > x.cols, step), sequence);
  } else {
    copy_tiles(transposed_if(is_column_major(x), step), sequence);
  }
  sequence.note("copies ", x, " of ", x.dtype);
}

void lower_stack_copy(const Matrix& x, const Matrix& out, Sequence& sequence) {
  constexpr i64 kMostLayers = 65535;
  for (i64 first = 0; first < out.matrices; first += kMostLayers) {
    const i64 count = std::min(kMostLayers, out.matrices - first);
    lower(Copy{x.matrix_range(first, count), out.matrix_range(first, count)}, sequence);
  }
}

void lower(const ToFnuz& step, Sequence& sequence) {
  for (const Matrix& given : {step.x.codes, step.x.scales}) {
    if (given.empty()) continue;
    const Matrix x = is_column_major(given) ? given.transposed() : given;
    const portable::Teams teams = teams_for(x.rows, aligned_vectors(x));
    const bool holds_scales = !is_fp8(x.dtype);
    sequence.launch(to_fnuz_kernel(), grid_for(teams.tiles),
                    portable::ToFnuzParams{view_of(x), teams, x.dtype});
    sequence.note(holds_scales ? "doubles the scales" : "turns the codes into e4m3fnuz");
  }
}

void lower(const Dequantize& step, Sequence& sequence) {
  if (step.out.empty()) return;
  // The output has most of the bytes, so it decides the orientation.
  auto [x, out] =
      is_column_major(step.out) ? Dequantize{step.x.transposed(), step.out.transposed()} : step;
  if (x.block.is_tensor() && x.codes.is_dense() && out.is_dense()) {
    x.codes = as_one_row(x.codes);
    out = as_one_row(out);
  }
  const portable::Teams teams = teams_for(out.rows, aligned_vectors(out));
  sequence.launch(
      dequantize_kernel(out.dtype), grid_for(teams.tiles),
      portable::DequantizeParams{view_of(x.codes), view_of(x.scales), view_of(out), teams,
                                 shape_of(x.block), x.codes.dtype, x.block.is_mx() ? 1 : 0});
  sequence.note("dequantizes ", step.out, " from ", x.codes.dtype);
}

void lower(const Fill& step, Sequence& sequence) {
  if (step.count == 0) return;
  const Matrix out = Matrix::dense(step.address, DType::float32, 1, step.count);
  sequence.launch(fill_kernel(), thread_for_each(step.count),
                  portable::FillParams{view_of(out), step.value, step.kept});
  sequence.note("sets ", step.count, step.count == 1 ? " float" : " floats");
}

}  // namespace fp8rt::gpu
