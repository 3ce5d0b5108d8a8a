// What fp8rt uses of cuBLASLt 12 and 13. tests/jit checks it against NVIDIA's header.
#pragma once

#include <array>
#include <cstddef>

#include "gpu/runtime/api.hpp"

namespace fp8rt::gpu::matmul::cublaslt {

using Status = int;
using Handle = struct OpaqueHandle*;
using Operation = struct OpaqueOperation*;
using Layout = struct OpaqueLayout*;
using Preference = struct OpaquePreference*;
using runtime::StreamHandle;

struct Algorithm {
  std::array<u64, 8> words;
};

struct Suggestion {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status status;
  float waves;
  std::array<int, 4> reserved;
};

// clang-format off
#define FP8RT_CUBLASLT_FUNCTIONS(X) \
  X(version, cublasLtGetVersion, size_t()) \
  X(status_name, cublasLtGetStatusName, const char*(Status)) \
  X(create, cublasLtCreate, Status(Handle*)) \
  X(operation_create, cublasLtMatmulDescCreate, Status(Operation*, int, int)) \
  X(operation_set, cublasLtMatmulDescSetAttribute, Status(Operation, int, const void*, size_t)) \
  X(operation_destroy, cublasLtMatmulDescDestroy, Status(Operation)) \
  X(layout_create, cublasLtMatrixLayoutCreate, Status(Layout*, int, u64, u64, i64)) \
  X(layout_destroy, cublasLtMatrixLayoutDestroy, Status(Layout)) \
  X(preference_create, cublasLtMatmulPreferenceCreate, Status(Preference*)) \
  X(preference_set, cublasLtMatmulPreferenceSetAttribute, \
    Status(Preference, int, const void*, size_t)) \
  X(preference_destroy, cublasLtMatmulPreferenceDestroy, Status(Preference)) \
  X(suggest, cublasLtMatmulAlgoGetHeuristic, \
    Status(Handle, Operation, Layout, Layout, Layout, Layout, Preference, int, Suggestion*, int*)) \
  X(examine, cublasLtMatmulAlgoCheck, \
    Status(Handle, Operation, Layout, Layout, Layout, Layout, const Algorithm*, Suggestion*)) \
  X(algorithm_get, cublasLtMatmulAlgoConfigGetAttribute, \
    Status(const Algorithm*, int, void*, size_t, size_t*)) \
  X(matmul, cublasLtMatmul, \
    Status(Handle, Operation, const void*, const void*, Layout, const void*, Layout, const void*, \
           const void*, Layout, void*, Layout, const Algorithm*, void*, size_t, StreamHandle))

#define FP8RT_CUBLASLT_CONSTANTS(X) \
  X(kSuccess, CUBLAS_STATUS_SUCCESS, 0) \
  X(kAllocationFailed, CUBLAS_STATUS_ALLOC_FAILED, 3) \
  X(kFloat32, CUDA_R_32F, 0) \
  X(kFloat16, CUDA_R_16F, 2) \
  X(kBfloat16, CUDA_R_16BF, 14) \
  X(kE4m3, CUDA_R_8F_E4M3, 28) \
  X(kE5m2, CUDA_R_8F_E5M2, 29) \
  X(kComputeFloat32, CUBLAS_COMPUTE_32F, 68) \
  X(kTransposed, CUBLAS_OP_T, 1) \
  X(kAddsBias, CUBLASLT_EPILOGUE_BIAS, 4) \
  X(kDoesNotSplit, CUBLASLT_REDUCTION_SCHEME_NONE, 0) \
  X(kReducesInFloat32, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2) \
  X(kSplitsOfK, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 2) \
  X(kTransformOfA, CUBLASLT_MATMUL_DESC_TRANSA, 3) \
  X(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE, 7) \
  X(kBias, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8) \
  X(kMultiprocessors, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 15) \
  X(kScaleOfA, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 17) \
  X(kScaleOfB, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 18) \
  X(kFastAccum, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 25) \
  X(kMostWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
  X(kReductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3) \
  X(kAlignmentOfA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) \
  X(kAlignmentOfB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
  X(kAlignmentOfC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) \
  X(kAlignmentOfD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a name.
#define FP8RT_DEFINE(name, theirs, value) constexpr int name = value;
FP8RT_CUBLASLT_CONSTANTS(FP8RT_DEFINE)
#undef FP8RT_DEFINE

struct Api {
#define FP8RT_DECLARE(name, symbol, type) runtime::Pointer<type> name = nullptr;
  FP8RT_CUBLASLT_FUNCTIONS(FP8RT_DECLARE)
#undef FP8RT_DECLARE
};

}  // namespace fp8rt::gpu::matmul::cublaslt
