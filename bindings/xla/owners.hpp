// The C ABI's handles and statuses, as owners and exceptions.
#pragma once

#include <fp8rt.h>

#include <memory>
#include <stdexcept>
#include <string>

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

}  // namespace fp8rt::ffi
