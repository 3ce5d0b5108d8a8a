// Our own declarations of the parts of NVRTC and hiprtc that fp8rt uses. The tests check them
// against the vendors' headers.
#pragma once

#include <cstddef>

namespace fp8rt::jit::rtc {

using Result = int;
using Handle = struct OpaqueProgram*;

// X(our name, NVRTC's name, hiprtc's name, value)
#define FP8RT_RTC_CONSTANTS(X)                  \
  X(kSuccess, NVRTC_SUCCESS, HIPRTC_SUCCESS, 0) \
  X(kOutOfMemory, NVRTC_ERROR_OUT_OF_MEMORY, HIPRTC_ERROR_OUT_OF_MEMORY, 1)

// X(our name, NVRTC's symbol, hiprtc's symbol, type)
#define FP8RT_RTC_FUNCTIONS(X)                                                              \
  X(error_string, nvrtcGetErrorString, hiprtcGetErrorString, const char*(Result))           \
  X(create_program, nvrtcCreateProgram, hiprtcCreateProgram,                                \
    Result(Handle*, const char*, const char*, int, const char* const*, const char* const*)) \
  X(destroy_program, nvrtcDestroyProgram, hiprtcDestroyProgram, Result(Handle*))            \
  X(compile_program, nvrtcCompileProgram, hiprtcCompileProgram,                             \
    Result(Handle, int, const char* const*))                                                \
  X(log_size, nvrtcGetProgramLogSize, hiprtcGetProgramLogSize, Result(Handle, size_t*))     \
  X(get_log, nvrtcGetProgramLog, hiprtcGetProgramLog, Result(Handle, char*))                \
  X(code_size, nvrtcGetCUBINSize, hiprtcGetCodeSize, Result(Handle, size_t*))               \
  X(get_code, nvrtcGetCUBIN, hiprtcGetCode, Result(Handle, char*))

// X(our name, symbol, type)
#define FP8RT_NVRTC_FUNCTIONS(X)                                  \
  X(version, nvrtcVersion, Result(int*, int*))                    \
  X(count_architectures, nvrtcGetNumSupportedArchs, Result(int*)) \
  X(get_architectures, nvrtcGetSupportedArchs, Result(int*))

// comgr is the compiler behind hiprtc.
#define FP8RT_COMGR_FUNCTIONS(X)                             \
  X(count_targets, amd_comgr_get_isa_count, Result(size_t*)) \
  X(target_name, amd_comgr_get_isa_name, Result(size_t, const char**))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments make up a declaration.
#define FP8RT_DECLARE(name, nvrtc, hiprtc, value) constexpr int name = value;
FP8RT_RTC_CONSTANTS(FP8RT_DECLARE)
#undef FP8RT_DECLARE

template <class Function>
using Pointer = Function*;

#define FP8RT_DECLARE(name, symbol, type) Pointer<type> name = nullptr;
#define FP8RT_DECLARE_SHARED(name, nvrtc, hiprtc, type) FP8RT_DECLARE(name, , type)
struct Api {
  FP8RT_RTC_FUNCTIONS(FP8RT_DECLARE_SHARED)
};

struct NvrtcApi {
  FP8RT_NVRTC_FUNCTIONS(FP8RT_DECLARE)
};

struct ComgrApi {
  FP8RT_COMGR_FUNCTIONS(FP8RT_DECLARE)
};
#undef FP8RT_DECLARE_SHARED
#undef FP8RT_DECLARE

}  // namespace fp8rt::jit::rtc
