// The tuner's own device memory, laid out like a planned call's.
#pragma once

#include "core/backend.hpp"

namespace fp8rt::gpu::tuning {

/// Device memory that is freed with its owner.
class Buffer : public Pinned {
 public:
  Buffer(Backend& backend, u64 bytes)
      : backend_(backend), address_(backend.allocate(bytes)), bytes_(bytes) {}
  ~Buffer() override { backend_.release(address_); }

  Address address() const { return address_; }
  u64 bytes() const { return bytes_; }

 private:
  Backend& backend_;
  Address address_;
  u64 bytes_;
};

class OwnedStream : public Pinned {
 public:
  explicit OwnedStream(Backend& backend) : backend_(backend), value_(backend.create_stream()) {}
  ~OwnedStream() override { backend_.destroy_stream(value_); }

  Stream value() const { return value_; }

 private:
  Backend& backend_;
  Stream value_;
};

/// Matrices with the strides of `like`, and its alignment up to Backend::kAlignment.
class Copies {
 public:
  Copies(Backend& backend, const Matrix& like, i64 count = 1);

  Matrix operator[](i64 index) const;
  /// From the first element of the first to the last element of the last.
  Extent extent() const;
  DType dtype() const { return like_.dtype; }

 private:
  Matrix like_;
  i64 count_;
  u64 spacing_;
  Buffer buffer_;
};

/// How many copies of inputs of this size calls must take in turn to find none in the L2 cache.
i64 copies_to_rotate(i64 bytes);

/// The copies of a narrow slice of a wide matrix would mostly be gaps, so `packed` stands for it.
Matrix unless_sparse(const Matrix& matrix, const Matrix& packed);

}  // namespace fp8rt::gpu::tuning
