#include "played_gpu.hpp"

#include <cmath>
#include <utility>

#include "tuning_support.hpp"

namespace fp8rt::test {
namespace {

std::string line_in(const std::string& image) { return image.substr(StubCompiler::kMagic.size()); }

double root_mean_square(const portable::View& view) {
  double squares = 0;
  for (i64 row = 0; row < view.rows; ++row) {
    for (i64 col = 0; col < view.cols; ++col) {
      squares += std::pow(*reinterpret_cast<const float*>(view.at<sizeof(float)>(row, col)), 2);
    }
  }
  return std::sqrt(squares / static_cast<double>(view.rows * view.cols));
}

}  // namespace

CUresult PlayedGpu::run(const std::string& image, const CUlaunchConfig& config,
                        const void* params) {
  const std::string kernel = line_in(image);
  const Grid grid{{config.gridDimX, config.gridDimY}, config.blockDimX};
  const bool follows_reference = std::exchange(is_in_references_, kernel == "portable_matmul");
  if (kernel == "random") {
    last_fill_ = *static_cast<const portable::RandomParams*>(params);
    run_on_host(grid, last_fill_);
  } else if (kernel == "compare") {
    run_on_host(grid, *static_cast<const portable::CompareParams*>(params));
  } else if (kernel == "portable_matmul") {
    const auto& reference = *static_cast<const portable::MatmulParams*>(params);
    if (!follows_reference) references_.clear();
    references_.push_back(
        {reference, grid, (reference.out.address - last_fill_.address) / sizeof(float)});
    run_on_host(grid, reference);
    typical_answer = root_mean_square(reference.out);
  } else {
    return play(roles[kernel]);
  }
  return CUDA_SUCCESS;
}

double PlayedGpu::seconds_of(const std::string& image) { return roles[line_in(image)].seconds; }

CUresult PlayedGpu::play(const Role& role) const {
  for (auto [params, grid, first_element] : references_) {
    params.out_dtype = last_fill_.dtype;
    params.out.address = last_fill_.address + first_element * size_of(last_fill_.dtype);
    if (Residual& residual = params.epilogue.residual; residual.exists()) {
      residual.address = params.out.address;
      residual.row_bytes = params.out.row_stride * size_of(params.out_dtype);
      residual.col_bytes = params.out.col_stride * size_of(params.out_dtype);
    }
    if (role.flaw) role.flaw(params);
    if (role.launch == CUDA_SUCCESS) run_on_host(grid, params);
  }
  return role.launch;
}

}  // namespace fp8rt::test
