#include "gpu/sequence.hpp"

#include "gpu/driver.hpp"

namespace fp8rt::gpu {

TensorMap Sequence::tensor_map(const Matrix& matrix, int box_rows, int box_bytes, int rank) const {
  // An empty matrix has no valid map, and no kernel moves a box of one.
  if (purpose_ != Purpose::run || matrix.empty()) return {};
  return driver_->tensor_map(matrix, box_rows, box_bytes, rank);
}

Address Sequence::library_scratch(u64 bytes) {
  if (bytes > library_bytes_) {
    library_address_ =
        library_avoids_workspace_ ? scratch_.take_stream_ordered(bytes) : scratch_.take(bytes);
    library_bytes_ = bytes;
  }
  return library_address_;
}

}  // namespace fp8rt::gpu
