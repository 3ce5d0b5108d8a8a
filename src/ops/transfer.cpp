// Moves a tensor of any layout to and from dense host memory.
#include <algorithm>

#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

// A tensor that is not dense passes through device scratch, this much at a time.
constexpr i64 kStagingBytes = i64{64} << 20;

u64 dense_bytes(const Matrix& matrix) {
  return static_cast<u64>(matrix.matrices * matrix.elements() * size_of(matrix.dtype));
}

void check_transfer(Call& call, const Tensor& tensor, Access access, const void* host, u64 bytes,
                    const Run& run) {
  const Matrix& matrix = tensor.matrix();
  if (bytes != dense_bytes(matrix)) {
    invalid("bytes is ", bytes, ", but a ", matrix, ' ', matrix.dtype, " tensor has ",
            dense_bytes(matrix));
  }
  if (is_fp8(matrix.dtype)) {
    call.use("the tensor", tensor.context(), matrix, access);  // Its scales stay out of it.
  } else {
    call.use("the tensor", tensor, access, Form::stack);
  }
  if (call.is_planned()) return;
  if (host == nullptr && bytes != 0) invalid("host is NULL");
  if (call.backend().is_recording(run.stream)) {
    invalid("the stream is recording a graph, which cannot capture a transfer");
  }
}

/// Calls move(rows, staging, host offset) for ranges of rows. `staging` is dense and of their
/// shape.
template <class Move>
void for_each_piece(Call& call, const Matrix& matrix, Move move) {
  const i64 row_bytes = matrix.cols * size_of(matrix.dtype);
  const i64 most_rows = std::clamp<i64>(kStagingBytes / row_bytes, 1, matrix.rows);
  const Address staging = call.scratch().take(static_cast<u64>(most_rows * row_bytes));
  call.scratch().check_fits();
  for (i64 i = 0; i < matrix.matrices; ++i) {
    for (i64 first = 0; first < matrix.rows; first += most_rows) {
      const i64 rows = std::min(most_rows, matrix.rows - first);
      move(matrix.matrix(i).row_range(first, rows),
           Matrix::dense(staging, matrix.dtype, rows, matrix.cols),
           (i * matrix.rows + first) * row_bytes);
    }
  }
}

}  // namespace

void upload(const Tensor& tensor, const void* host, u64 bytes, const Run& run) {
  Call call("upload", tensor.context(), run);
  check_transfer(call, tensor, Access::write, host, bytes, run);
  const Matrix matrix = tensor.matrix().folded().value_or(tensor.matrix());
  if (matrix.empty()) return;
  if (matrix.is_dense() && !matrix.is_stack()) {
    if (!call.is_planned()) call.backend().upload(matrix.address, host, bytes, run.stream);
    return;
  }
  for_each_piece(call, matrix, [&](const Matrix& rows, const Matrix& staging, i64 offset) {
    if (!call.is_planned()) {
      call.backend().upload(staging.address, static_cast<const std::byte*>(host) + offset,
                            dense_bytes(staging), run.stream);
    }
    add_copy(call, staging, rows);
    call.submit();
  });
  if (!call.is_planned()) call.backend().synchronize(run.stream);
}

void download(const Tensor& tensor, void* host, u64 bytes, const Run& run) {
  Call call("download", tensor.context(), run);
  check_transfer(call, tensor, Access::read, host, bytes, run);
  const Matrix matrix = tensor.matrix().folded().value_or(tensor.matrix());
  if (matrix.empty()) return;
  if (matrix.is_dense() && !matrix.is_stack()) {
    if (!call.is_planned()) call.backend().download(host, matrix.address, bytes, run.stream);
    return;
  }
  for_each_piece(call, matrix, [&](const Matrix& rows, const Matrix& staging, i64 offset) {
    add_copy(call, rows, staging);
    call.submit();
    if (!call.is_planned()) {
      call.backend().download(static_cast<std::byte*>(host) + offset, staging.address,
                              dense_bytes(staging), run.stream);
    }
  });
}

}  // namespace fp8rt::ops
