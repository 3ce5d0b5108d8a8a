// One call of the C ABI, as a custom call's attribute describes it. fp8rt/jax/_description.py
// writes that attribute. It holds no addresses, so an executable may outlive its process.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "owners.hpp"

namespace fp8rt::ffi {

/// A header, then a record for each of the operation's tensors.
using Description = std::span<const int64_t>;

enum class Operation : int64_t { quantize, matmul, linear_backward, scaler_update };

struct Buffer {
  uint64_t address = 0;
  uint64_t bytes = 0;
};

/// XLA's buffers in order: each tensor's values, then its scales if it is FP8, and last any scaler
/// state. State that the call writes is a result, aliased to an argument.
struct Buffers {
  std::span<const Buffer> arguments;
  std::span<const Buffer> results;
};

class Call {
 public:
  static constexpr size_t kMostTensors = 6;

  /// Without buffers, the call has placeholders and can only be planned.
  Call(fp8rt_context* context, Description description, const Buffers* buffers);

  void submit(const fp8rt_run& run) const;

 private:
  void update_each_row(const fp8rt_run& run) const;

  Operation operation_;
  int32_t option_;
  int64_t state_length_;
  std::array<Owner<fp8rt_tensor>, kMostTensors> tensors_;
  Owner<fp8rt_scaler> scaler_;
};

}  // namespace fp8rt::ffi
