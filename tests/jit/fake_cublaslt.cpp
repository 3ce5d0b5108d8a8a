// Written against cublasLt.h, so it reads our arguments as the library would.
#include "fake_cublaslt.hpp"

#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

// The host's intrinsics have versions of their own.
#undef __global__
#undef __shared__
#undef __launch_bounds__
#include "common/convert.cuh"

namespace {

using fp8rt::Address, fp8rt::DType;

fp8rt::test::FakeCublasLt state;

/// An operation or a preference.
struct Attributes {
  std::map<int, uint64_t> values;

  uint64_t operator[](int name) const { return values.contains(name) ? values.at(name) : 0; }
};

struct Layout {
  DType dtype;
  uint64_t rows;
  uint64_t cols;
  int64_t pitch;

  Address at(const void* matrix, uint64_t row, uint64_t col) const {
    return reinterpret_cast<Address>(matrix) + (col * pitch + row) * size_of(dtype);
  }
  bool is_aligned() const {
    return rows * size_of(dtype) % 16 == 0 && pitch * size_of(dtype) % 16 == 0 &&
           std::cmp_greater_equal(pitch, rows);
  }
};

const Attributes& attributes_of(const void* handle) {
  return *static_cast<const Attributes*>(handle);
}
const Layout& layout_of(const void* handle) { return *static_cast<const Layout*>(handle); }

template <class Handle, class T>
cublasStatus_t create(Handle* handle, T* made) {
  ++state.live_descriptors;
  *handle = reinterpret_cast<Handle>(made);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(void* handle) {
  --state.live_descriptors;
  delete static_cast<T*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(void* handle, int name, const void* value, size_t size, size_t right_size) {
  if (size != right_size) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&static_cast<Attributes*>(handle)->values[name], value, size);
  return CUBLAS_STATUS_SUCCESS;
}

/// It acts on the current GPU, and may load kernels, which a global capture forbids.
bool can_use_gpu() {
  return !state.cuda->context_stack.empty() && state.cuda->mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}

bool is_supported(const Attributes& operation, const Layout& a, const Layout& b, const Layout& c,
                  const Layout& d) {
  return can_use_gpu() && operation[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T &&
         operation[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_N && is_fp8(a.dtype) &&
         is_fp8(b.dtype) && (a.dtype != DType::e5m2 || b.dtype != DType::e5m2) && a.is_aligned() &&
         b.is_aligned() && c.is_aligned() && d.is_aligned() && d.rows % 16 == 0 &&
         a.rows == b.rows && a.cols == d.rows && b.cols == d.cols && c.dtype == d.dtype &&
         c.rows == d.rows && c.cols == d.cols &&
         (operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER] == 0 || d.dtype != DType::float32);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

fp8rt::test::FakeCublasLt* fake_cublaslt() { return &state; }

size_t cublasLtGetVersion() { return state.version; }
const char* cublasLtGetStatusName(cublasStatus_t) { return "AS_THE_TEST_ASKED"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (state.lacks_memory) return CUBLAS_STATUS_ALLOC_FAILED;
  *handle = reinterpret_cast<cublasLtHandle_t>(&state);
  return can_use_gpu() ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create(operation, new Attributes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
  static const std::map<int, size_t> kSizes{
      {CUBLASLT_MATMUL_DESC_TRANSA, 4},          {CUBLASLT_MATMUL_DESC_EPILOGUE, 4},
      {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8},    {CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 4},
      {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 8}, {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 8},
      {CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1}};
  return set(operation, name, value, size, kSizes.at(name));
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<Attributes>(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t pitch) {
  static const std::map<cudaDataType, DType> kTypes{{CUDA_R_32F, DType::float32},
                                                    {CUDA_R_16F, DType::float16},
                                                    {CUDA_R_16BF, DType::bfloat16},
                                                    {CUDA_R_8F_E4M3, DType::e4m3fn},
                                                    {CUDA_R_8F_E5M2, DType::e5m2}};
  return create(layout, new Layout{kTypes.at(type), rows, cols, pitch});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, new Attributes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
  return set(preference, name, value, size,
             name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Attributes>(preference);
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t*,
                                       cublasLtMatmulHeuristicResult_t* result) {
  result->workspaceSize = state.workspace_bytes;
  result->state =
      is_supported(attributes_of(operation), layout_of(a), layout_of(b), layout_of(c), layout_of(d))
          ? CUBLAS_STATUS_SUCCESS
          : CUBLAS_STATUS_NOT_SUPPORTED;
  return result->state;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  ++state.searches;
  const uint64_t reductions = attributes_of(preference)[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK];
  if (reductions != CUBLASLT_REDUCTION_SCHEME_NONE &&
      reductions != CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  for (*count = 0; *count < std::min(wanted, state.suggestions); ++*count) {
    cublasLtMatmulHeuristicResult_t& result = results[*count];
    result.algo.data[0] = static_cast<uint64_t>(*count);
    result.algo.data[1] = reductions != CUBLASLT_REDUCTION_SCHEME_NONE ? state.splits : 1;
    if (cublasLtMatmulAlgoCheck(handle, operation, a, b, c, d, &result.algo, &result) != 0) {
      return result.state;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t name,
                                                    void* value, size_t size, size_t* /*written*/) {
  if (name != CUBLASLT_ALGO_CONFIG_SPLITK_NUM || size != 4) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(value, &algorithm->data[1], size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t described, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Attributes& operation = attributes_of(described);
  const Layout& of_a = layout_of(a_layout);
  const Layout& of_b = layout_of(b_layout);
  const Layout& of_c = layout_of(c_layout);
  const Layout& of_d = layout_of(d_layout);
  const Address a_scale = operation[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER];
  const Address b_scale = operation[CUBLASLT_MATMUL_DESC_B_SCALE_POINTER];
  const Address bias = operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER];
  const Address all = of_a.at(a, 0, 0) | of_b.at(b, 0, 0) | of_c.at(c, 0, 0) | of_d.at(d, 0, 0) |
                      a_scale | b_scale | bias;
  if (!is_supported(operation, of_a, of_b, of_c, of_d) || all % 16 != 0 ||
      reinterpret_cast<Address>(workspace) % 256 != 0 || workspace_bytes < state.workspace_bytes) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (state.fails_to_multiply) return CUBLAS_STATUS_EXECUTION_FAILED;
  state.gemms.push_back({algorithm->data[0], algorithm->data[1], a_scale != 0,
                         operation[CUBLASLT_MATMUL_DESC_FAST_ACCUM] != 0,
                         static_cast<int>(operation[CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET])});
  if (state.cuda->captures.contains(stream)) return CUBLAS_STATUS_SUCCESS;

  std::fill_n(static_cast<char*>(workspace), workspace_bytes, -1);
  const auto scale_at = [](Address scale) { return scale != 0 ? fp8rt::global<float>(scale) : 1; };
  const float factor = *static_cast<const float*>(alpha) * scale_at(a_scale) * scale_at(b_scale);
  const float c_factor = *static_cast<const float*>(beta);
  const fp8rt::Decoder decode_a(of_a.dtype);
  const fp8rt::Decoder decode_b(of_b.dtype);
  for (uint64_t col = 0; col < of_d.cols; ++col) {
    for (uint64_t row = 0; row < of_d.rows; ++row) {
      float value = 0;
      for (uint64_t k = 0; k < of_a.rows; ++k) {
        value += decode_a(fp8rt::global<uint8_t>(of_a.at(a, k, row))) *
                 decode_b(fp8rt::global<uint8_t>(of_b.at(b, k, col)));
      }
      value *= factor;
      if (c_factor != 0) value += c_factor * fp8rt::load_real(of_c.at(c, row, col), of_c.dtype);
      if (operation[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS) {
        value += fp8rt::load_real(bias + row * size_of(of_d.dtype), of_d.dtype);
      }
      fp8rt::store_real(of_d.at(d, row, col), of_d.dtype, value);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
