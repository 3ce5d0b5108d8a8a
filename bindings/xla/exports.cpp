// What fp8rt/jax/_handlers.py calls through ctypes. It is private to that package.
#include <cstdio>

#include "devices.hpp"

namespace {

template <class Body>
fp8rt_status reporting_to(fp8rt_error* error, const Body& body) noexcept {
  try {
    body();
    return FP8RT_OK;
  } catch (const std::exception& exception) {
    const auto* failure = dynamic_cast<const fp8rt::ffi::Failure*>(&exception);
    std::snprintf(error->message, sizeof error->message, "%s", exception.what());
    return error->status = failure != nullptr ? failure->status() : FP8RT_INTERNAL;
  }
}

}  // namespace

extern "C" {

const char* fp8rt_xla_jaxlib_version() { return FP8RT_JAXLIB_VERSION; }

fp8rt_status fp8rt_xla_set_compiler_path(const char* path, fp8rt_error* error) {
  return reporting_to(error, [&] { fp8rt::ffi::Device::set_compiler_path(path); });
}

fp8rt_status fp8rt_xla_lend_context(fp8rt_context* context, fp8rt_error* error) {
  return reporting_to(error, [&] { fp8rt::ffi::Device::lend(context); });
}

/// Adds to a plan the very call that a handler would make.
fp8rt_status fp8rt_xla_plan(fp8rt_context* context, fp8rt_plan* plan, const int64_t* description,
                            uint64_t words, fp8rt_error* error) {
  return reporting_to(error, [&] {
    fp8rt::ffi::Call(context, {description, words}, nullptr)
        .submit({.struct_size = sizeof(fp8rt_run), .plan = plan});
  });
}

}  // extern "C"
