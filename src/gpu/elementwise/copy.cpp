#include "portable/copy.h"

#include <algorithm>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"
#include "portable/fill.h"

namespace fp8rt::gpu {
namespace {

using namespace elementwise;

Copy transposed_if(bool condition, const Copy& step) {
  return condition ? Copy{step.x.transposed(), step.out.transposed()} : step;
}

void copy_rows(const Copy& step, Sequence& sequence) {
  const bool dense = step.x.is_dense() && step.out.is_dense();
  const Matrix x = dense ? as_one_row(step.x) : step.x;
  const Matrix out = dense ? as_one_row(step.out) : step.out;
  const int size = size_of(x.dtype);
  const portable::Teams teams = teams_for(x.rows, aligned_runs(out, portable::kVectorBytes / size));
  sequence.launch(copy_rows_kernel(size), grid_for(teams.cells),
                  portable::CopyRowsParams{view_of(x), view_of(out), teams});
}

void copy_tiles(const Copy& step, Sequence& sequence) {
  const int size = size_of(step.x.dtype);
  const portable::Cells cells = tiles_of(step.x);
  sequence.launch(
      copy_tiles_kernel(size), grid_for(cells),
      portable::CopyTilesParams{view_of(step.x), view_of(step.out.transposed()), cells});
  if (sequence.purpose() == Purpose::prepare) sequence.also_prepare(copy_rows_kernel(size));
}

}  // namespace

void lower(const Copy& step, Sequence& sequence) {
  const Matrix& x = step.x;
  if (x.empty()) return;
  if (runs_down(x) == runs_down(step.out)) {
    copy_rows(transposed_if(runs_down(x), step), sequence);
  } else if (std::min(x.rows, x.cols) < portable::kRunLength) {
    // Tiles would be nearly empty, and steps along the long side are short in both matrices.
    copy_rows(transposed_if(x.rows > x.cols, step), sequence);
  } else {
    copy_tiles(transposed_if(runs_down(x), step), sequence);
  }
  sequence.note("copies ", x, " of ", x.dtype);
}

void lower(const ToFnuz& step, Sequence& sequence) {
  for (const Matrix& given : {step.x.codes, step.x.scales}) {
    if (given.empty()) continue;
    const Matrix x = runs_down(given) ? given.transposed() : given;
    const portable::Teams teams = teams_for(x.rows, aligned_runs(x));
    const bool holds_scales = is_real(x.dtype);
    sequence.launch(to_fnuz_kernel(), grid_for(teams.cells),
                    portable::ToFnuzParams{view_of(x), teams, holds_scales ? 1 : 0});
    sequence.note(holds_scales ? "doubles the scales" : "turns the codes into e4m3fnuz");
  }
}

void lower(const Fill& step, Sequence& sequence) {
  if (step.count == 0) return;
  const Matrix out = Matrix::dense(step.address, DType::float32, 1, step.count);
  sequence.launch(fill_kernel(), thread_for_each(step.count),
                  portable::FillParams{view_of(out), step.value, step.kept});
  sequence.note("sets ", step.count, step.count == 1 ? " float" : " floats");
}

}  // namespace fp8rt::gpu
