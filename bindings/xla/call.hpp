// One call of the C ABI, as a custom call's attribute describes it. fp8rt/jax/_custom_call.py
// writes that attribute. It holds no addresses, so an executable may outlive its process.
#pragma once

#include <fp8rt.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fp8rt::ffi {

class Failure : public std::runtime_error {
 public:
  Failure(fp8rt_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  fp8rt_status status() const { return status_; }

 private:
  fp8rt_status status_;
};

/// Calls a function of the C ABI, giving it its last argument.
template <class Function, class... Arguments>
void checked(Function function, Arguments... arguments) {
  fp8rt_error error;  // Only a failure writes or reads its 2 KB.
  error.struct_size = sizeof error;
  if (function(arguments..., &error) != FP8RT_OK) throw Failure(error.status, error.message);
}

struct Destroy {
  void operator()(fp8rt_tensor* tensor) const { fp8rt_tensor_destroy(tensor); }
  void operator()(fp8rt_scaler* scaler) const { fp8rt_scaler_destroy(scaler); }
  void operator()(fp8rt_plan* plan) const { fp8rt_plan_destroy(plan); }
};

template <class Handle>
using Owner = std::unique_ptr<Handle, Destroy>;

template <class Handle, class Function, class... Arguments>
Owner<Handle> create(Function function, Arguments... arguments) {
  Handle* handle = nullptr;
  checked(function, arguments..., &handle);
  return Owner<Handle>(handle);
}

struct Buffer {
  uint64_t address = 0;
  uint64_t bytes = 0;
};

/// XLA's buffers in order: each tensor's values, then its scales if it is FP8, and last any
/// scalers' states. State that the call writes is a result, aliased to an argument.
struct Buffers {
  std::span<const Buffer> arguments;
  std::span<const Buffer> results;
};

class Call {
 public:
  static constexpr size_t kMostTensors = 10;
  static constexpr size_t kMostScalers = 2;

  /// The description has a clause for the operation, one for the scaler and one for each tensor:
  ///
  ///     fp8rt_matmul version=2 fast_accum=1; none; read dtype=16 rows=8 ...; write dtype=1 ...
  ///
  /// A field is left out at its default of 0, so a new one changes no existing call. An
  /// activation's backward call has a second scaler, for the result that it gives again. Tensors
  /// that few calls have, such as `ends`, come last and may be left out.
  Call(fp8rt_context* context, std::string_view description);

  /// Without buffers, the call has placeholders and can only be planned.
  void submit(const Buffers* buffers, const fp8rt_run& run) const;

 private:
  enum class Operation : uint8_t {
    quantize,
    matmul,
    linear_backward,
    scaler_update,
    norm_forward,
    norm_backward,
    activation_forward,
    activation_backward
  };

  struct Operand {
    fp8rt_tensor_desc desc{};  ///< All zeros if the call lacks this tensor.
    bool is_result = false;
    bool has_scales = false;
    uint64_t bytes = 0;
    uint64_t scales_bytes = 0;
  };

  using Tensors = std::array<Owner<fp8rt_tensor>, kMostTensors>;
  using Scalers = std::array<Owner<fp8rt_scaler>, kMostScalers>;

  Operand parse_operand(const std::string& text) const;
  void invoke(const Tensors& tensors, const Scalers& scalers, const fp8rt_run& run) const;
  void update_each_row(fp8rt_scaler* scaler, const fp8rt_tensor* states,
                       const fp8rt_run& run) const;

  fp8rt_context* context_;
  Operation operation_{};
  fp8rt_matmul_options matmul_{.struct_size = sizeof matmul_};
  fp8rt_linear_options linear_{.struct_size = sizeof linear_};
  fp8rt_norm_options norm_{.struct_size = sizeof norm_};
  fp8rt_activation_options activation_{.struct_size = sizeof activation_};
  std::vector<fp8rt_scaler_desc> scalers_;
  std::vector<Operand> operands_;
};

}  // namespace fp8rt::ffi
