// The entry points: XLA's, where each platform's serve every target since a call describes itself,
// and those that fp8rt/jax/_handlers.py alone calls through ctypes.
#include <xla/ffi/api/ffi.h>

#include <cstdio>

#include "devices.hpp"

namespace fp8rt::ffi {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::Error;
using xla::ffi::ErrorCode;
using xla::ffi::Ffi;
using xla::ffi::RemainingArgs;
using xla::ffi::RemainingRets;

enum class Platform { cpu, cuda, rocm };

/// Values and scales of each tensor, the scalers' states, and the workspace.
constexpr size_t kMostBuffers = 2 * Call::kMostTensors + Call::kMostScalers + 1;

Device& device_of(Platform platform, int32_t ordinal) {
  // XLA's host devices are all the one CPU.
  if (platform == Platform::cpu) return Device::named("cpu");
  return Device::named((platform == Platform::cuda ? "cuda:" : "hip:") + std::to_string(ordinal));
}

ErrorCode code_of(fp8rt_status status) {
  switch (status) {
    case FP8RT_INVALID:
      return ErrorCode::kInvalidArgument;
    case FP8RT_UNSUPPORTED:
      return ErrorCode::kUnimplemented;
    case FP8RT_OUT_OF_MEMORY:
      return ErrorCode::kResourceExhausted;
    case FP8RT_UNAVAILABLE:
      return ErrorCode::kFailedPrecondition;
    default:
      return ErrorCode::kInternal;
  }
}

template <class Body>
Error guarded(const Body& body) {
  try {
    body();
    return Error::Success();
  } catch (const Failure& failure) {
    return {code_of(failure.status()), failure.what()};
  } catch (const std::exception& exception) {
    return Error::Internal(std::string("libfp8rt_xla: ") + exception.what());
  }
}

template <class Body>
fp8rt_status reporting_to(fp8rt_error* error, const Body& body) noexcept {
  try {
    body();
    return FP8RT_OK;
  } catch (const std::exception& exception) {
    const auto* failure = dynamic_cast<const Failure*>(&exception);
    std::snprintf(error->message, sizeof error->message, "%s", exception.what());
    return error->status = failure != nullptr ? failure->status() : FP8RT_INTERNAL;
  }
}

Buffer buffer_of(const AnyBuffer& buffer) {
  return {reinterpret_cast<uint64_t>(buffer.untyped_data()), buffer.size_bytes()};
}

/// XLA calls it before every execution, and before it records any command buffer.
template <Platform platform>
Error initialize(int32_t ordinal, std::string_view call) {
  return guarded([&] { device_of(platform, ordinal).prepare(call); });
}

template <Platform platform>
Error execute(void* stream, int32_t ordinal, std::string_view call, RemainingArgs args,
              RemainingRets rets) {
  return guarded([&] {
    std::array<Buffer, kMostBuffers> arguments;
    std::array<Buffer, kMostBuffers> results;
    for (size_t i = 0; i < args.size(); ++i) arguments.at(i) = buffer_of(*args.get<AnyBuffer>(i));
    for (size_t i = 0; i < rets.size(); ++i) results.at(i) = buffer_of(**rets.get<AnyBuffer>(i));
    const Buffer workspace = results.at(rets.size() - 1);
    const Buffers buffers{{arguments.data(), args.size()}, {results.data(), rets.size() - 1}};
    device_of(platform, ordinal)
        .execute(call, buffers, workspace, reinterpret_cast<uint64_t>(stream));
  });
}

Error execute_on_cpu(std::string_view call, RemainingArgs args, RemainingRets rets) {
  return execute<Platform::cpu>(nullptr, 0, call, args, rets);
}

auto initialize_binding() {
  return Ffi::BindInitialize().Ctx<xla::ffi::DeviceOrdinal>().Attr<std::string_view>("call");
}

template <class Binding>
auto with_call(Binding binding) {
  return std::move(binding).template Attr<std::string_view>("call").RemainingArgs().RemainingRets();
}

auto gpu_binding() {
  return with_call(
      Ffi::Bind().Ctx<xla::ffi::PlatformStream<void*>>().Ctx<xla::ffi::DeviceOrdinal>());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(fp8rt_xla_cpu_execute, execute_on_cpu, with_call(Ffi::Bind()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(fp8rt_xla_cuda_initialize, initialize<Platform::cuda>,
                              initialize_binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(fp8rt_xla_cuda_execute, execute<Platform::cuda>, gpu_binding(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(fp8rt_xla_rocm_initialize, initialize<Platform::rocm>,
                              initialize_binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(fp8rt_xla_rocm_execute, execute<Platform::rocm>, gpu_binding(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

extern "C" {

const char* fp8rt_xla_jaxlib_version() { return FP8RT_JAXLIB_VERSION; }

fp8rt_status fp8rt_xla_set_compiler_path(const char* path, fp8rt_error* error) {
  return reporting_to(error, [&] { Device::set_compiler_path(path); });
}

fp8rt_status fp8rt_xla_lend_context(fp8rt_context* context, fp8rt_error* error) {
  return reporting_to(error, [&] { Device::lend(context); });
}

/// Adds to a plan the very call that a handler would make.
fp8rt_status fp8rt_xla_plan(fp8rt_context* context, fp8rt_plan* plan, const char* description,
                            fp8rt_error* error) {
  return reporting_to(error, [&] {
    Call(context, description).submit(nullptr, {.struct_size = sizeof(fp8rt_run), .plan = plan});
  });
}

}  // extern "C"

}  // namespace fp8rt::ffi
