#pragma once

#include <vector>

#include "core/backend.hpp"

namespace fp8rt {

/// The temporaries of one call: pieces of the caller's workspace, or else stream-ordered memory
/// that is released when the call has been queued.
class Scratch : public Pinned {
 public:
  /// Only counts, and gives aligned addresses that lead nowhere.
  Scratch() = default;
  /// A `workspace` of 0 means none.
  Scratch(Backend& backend, Stream stream, Address workspace, u64 workspace_bytes);
  ~Scratch() override;

  /// Uninitialized memory, aligned to Backend::kAlignment. Do not touch it before `check_fits`.
  Address take(u64 bytes);
  /// The same, but never from the workspace, and not counted.
  Address take_stream_ordered(u64 bytes);
  /// A matrix with a padded pitch.
  Matrix take_matrix(DType dtype, i64 rows, i64 cols);
  Quantized take_quantized(DType format, i64 rows, i64 cols, Block block) {
    return take_like(padded_quantized(format, rows, cols, block));
  }
  /// For a layout whose addresses are 0 and whose strides are positive.
  Quantized take_like(Quantized taken);

  u64 taken_bytes() const { return taken_; }
  /// Gives back what was taken since `taken_bytes` was that.
  void rewind(u64 taken_bytes) { taken_ = taken_bytes; }
  /// The workspace that would hold all that was taken, wherever it starts.
  u64 needed_bytes() const;
  /// False if the caller's workspace cannot hold all that was taken.
  bool fits() const;
  /// Invalid unless it fits.
  void check_fits() const;

 private:
  Backend* backend_ = nullptr;
  Stream stream_ = 0;
  Address workspace_ = 0;
  u64 workspace_bytes_ = 0;
  u64 taken_ = 0;
  std::vector<Address> owned_;
};

}  // namespace fp8rt
