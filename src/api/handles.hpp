// What the ABI's opaque handles are.
#pragma once

#include <memory>

#include "api/boundary.hpp"
#include "ops/operations.hpp"

struct fp8rt_context {
  std::shared_ptr<fp8rt::Context> shared;
};

struct fp8rt_tensor : fp8rt::Tensor {};

struct fp8rt_scaler {
  std::shared_ptr<fp8rt::Scaler> shared;
};

struct fp8rt_group : fp8rt::Group {
  using Group::Group;
};

struct fp8rt_plan : fp8rt::Plan {
  using Plan::Plan;
};

namespace fp8rt::api {

inline const std::shared_ptr<Context>& context_of(const fp8rt_context* context) {
  return required("context", context).shared;
}

inline Scaler& scaler_of(const fp8rt_scaler* scaler) { return *required("scaler", scaler).shared; }

inline const Scaler* scaler_or_null(const fp8rt_scaler* scaler) {
  return scaler != nullptr ? scaler->shared.get() : nullptr;
}

inline Run run_from(const fp8rt_run* given) {
  const fp8rt_run run = read_struct("run", given);
  if (run.workspace == 0 && run.workspace_bytes != 0) {
    invalid("workspace_bytes is ", run.workspace_bytes, ", but workspace is 0");
  }
  return {run.stream, run.workspace, run.workspace_bytes, run.plan};
}

inline Space space_from(fp8rt_space space) {
  check_enum("space", space, FP8RT_SPACE_EXHAUSTIVE, "fp8rt_space");
  return static_cast<Space>(space);
}

/// Stores a new handle. `make` runs only once `out` is known to be there.
template <class Handle, class Make>
void create(const char* name, Handle** out, Make make) {
  Handle*& slot = required(name, out);
  slot = new Handle(make());
}

}  // namespace fp8rt::api
