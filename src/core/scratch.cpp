#include "core/scratch.hpp"

#include "core/error.hpp"

namespace fp8rt {

Scratch::Scratch(Backend& backend, Stream stream, Address workspace, u64 workspace_bytes)
    : backend_(&backend),
      stream_(stream),
      workspace_(workspace),
      workspace_bytes_(workspace_bytes) {}

Scratch::~Scratch() {
  for (const Address address : owned_) backend_->release_scratch(address, stream_);
}

Address Scratch::take(u64 bytes) {
  const u64 offset = taken_;
  taken_ += round_up(bytes, Backend::kAlignment);
  if (workspace_ != 0) return round_up(workspace_, Backend::kAlignment) + offset;
  if (backend_ == nullptr || bytes == 0) return Backend::kAlignment + offset;
  return take_stream_ordered(bytes);
}

Address Scratch::take_stream_ordered(u64 bytes) {
  owned_.reserve(owned_.size() + 1);
  return owned_.emplace_back(backend_->allocate_scratch(bytes, stream_));
}

Matrix Scratch::take_matrix(DType dtype, i64 rows, i64 cols) {
  Matrix matrix = padded_matrix(dtype, rows, cols);
  matrix.address = take(allocation_bytes(matrix));
  return matrix;
}

Quantized Scratch::take_like(Quantized taken) {
  // In one piece, since without a workspace each costs two calls of the driver.
  const u64 code_bytes = round_up(allocation_bytes(taken.codes), Backend::kAlignment);
  taken.codes.address = take(code_bytes + allocation_bytes(taken.scales));
  taken.scales.address = taken.codes.address + code_bytes;
  return taken;
}

u64 Scratch::needed_bytes() const { return taken_ == 0 ? 0 : taken_ + Backend::kAlignment - 1; }

bool Scratch::fits() const {
  if (workspace_ == 0 || taken_ == 0) return true;
  const u64 skipped = round_up(workspace_, Backend::kAlignment) - workspace_;
  return skipped + taken_ <= workspace_bytes_;
}

void Scratch::check_fits() const {
  if (!fits()) {
    invalid("the workspace has ", workspace_bytes_, " bytes, but this call needs ", needed_bytes(),
            "; ask fp8rt_plan_workspace, or pass no workspace");
  }
}

}  // namespace fp8rt
