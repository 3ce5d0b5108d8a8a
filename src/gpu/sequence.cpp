#include "gpu/sequence.hpp"

#include "gpu/driver.hpp"

namespace fp8rt::gpu {

TensorMap Sequence::tensor_map(const Matrix& matrix, int box_rows, int box_bytes, int rank) const {
  // An empty matrix has no valid map, and no kernel moves a box of one.
  if (purpose_ != Purpose::run || matrix.empty()) return {};
  return driver_->tensor_map(matrix, box_rows, box_bytes, rank);
}

}  // namespace fp8rt::gpu
