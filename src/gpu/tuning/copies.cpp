#include "gpu/tuning/copies.hpp"

#include <algorithm>

namespace fp8rt::gpu::tuning {
namespace {

/// Three times the L2 cache of an H100.
constexpr i64 kRotatedBytes = i64{150} << 20;
/// With one copy, a configuration could keep a part of it in the cache from call to call.
constexpr i64 kFewestCopies = 2;
/// Each is a node of every graph. Operands that would need more are so small that launching takes
/// all the time.
constexpr i64 kMostCopies = 512;

u64 bytes_of(const Matrix& matrix) { return matrix.extent().end - matrix.extent().first; }

}  // namespace

Copies::Copies(Backend& backend, const Matrix& like, i64 count)
    : like_(like),
      count_(count),
      spacing_(round_up(like.extent().first % Backend::kAlignment + bytes_of(like),
                        Backend::kAlignment)),
      buffer_(backend, spacing_ * static_cast<u64>(count)) {}

Matrix Copies::operator[](i64 index) const {
  const Address first = like_.extent().first;
  Matrix matrix = like_;
  matrix.address = buffer_.address() + static_cast<u64>(index) * spacing_ +
                   first % Backend::kAlignment + (like_.address - first);
  return matrix;
}

Extent Copies::extent() const {
  return {(*this)[0].extent().first, (*this)[count_ - 1].extent().end};
}

i64 copies_to_rotate(i64 bytes) {
  return std::clamp(ceil_div(kRotatedBytes, bytes), kFewestCopies, kMostCopies);
}

Matrix unless_sparse(const Matrix& matrix, const Matrix& packed) {
  return bytes_of(matrix) <= 4 * bytes_of(packed) ? matrix : packed;
}

}  // namespace fp8rt::gpu::tuning
