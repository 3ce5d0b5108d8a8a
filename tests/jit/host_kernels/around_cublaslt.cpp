#include "kernels.hpp"

#define FP8RT_OUTPUT DType::float32
#define FP8RT_SIZE 1
#include "portable/copy_rows.cu"
#include "portable/finish_sums.cu"

namespace fp8rt::test {

void run_on_host(const Grid& grid, const portable::CopyRowsParams& params) {
  run_grid_without_barriers(grid, [&] { portable::fp8rt_copy_rows(params); });
}

void run_on_host(const Grid& grid, const portable::FinishSumsParams& params) {
  run_grid_without_barriers(grid, [&] { portable::fp8rt_finish_sums(params); });
}

}  // namespace fp8rt::test
