// Our declarations of the HIP runtime, hiprtc and comgr, against the vendor's headers.
// NOLINTBEGIN(bugprone-reserved-identifier): these are HIP's names.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
// NOLINTEND(bugprone-reserved-identifier)
#include <amd_comgr/amd_comgr.h>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include "../jit/declarations.hpp"
#include "gpu/hip/api.hpp"
#include "jit/rtc_api.hpp"

namespace fp8rt::test {

namespace hip = gpu::hip;

SPELL(hipModule_t, hip::Module);
SPELL(hipStream_t, hip::StreamHandle);
SPELL(hipMemPool_t, hip::Pool);
SPELL(hipGraph_t, hip::Recording);
SPELL(hipUserObject_t, hip::UserObject);
SPELL(hipGraphNode_t, void*);
SPELL(hipGraphExec_t, gpu::GraphHandle);
SPELL(hipEvent_t, gpu::EventHandle);
SPELL(hipFunction_t, gpu::Function);
SPELL(hipMemPoolProps, hip::PoolProperties);
SPELL(hipDeviceProp_tR0600, hip::DeviceProperties);
SPELL(hipPointerAttribute_t, hip::PointerProperties);
SPELL(hiprtcProgram, jit::rtc::Handle);

// The header overloads this one with a template, so the C function has to be picked by its type.
using PoolMalloc = hipError_t(void**, size_t, hipMemPool_t, hipStream_t);
static_assert(requires { static_cast<PoolMalloc*>(::hipMallocFromPoolAsync); });
PoolMalloc hipMallocFromPoolAsync;  // NOLINT(misc-use-internal-linkage): it is never defined

namespace {

/// Without what makes no difference to a call: const, which ROCm 7 added in places, and whether an
/// address is a pointer or an integer.
template <class T>
struct Plain {
  using Type = T;
};
template <class T>
using PlainOf = Plain<std::remove_const_t<T>>::Type;

template <class T>
struct Plain<T*> {
  using Type = std::conditional_t<std::is_void_v<T>, Address, PlainOf<T>*>;
};
template <class Result, class... Parameters>
struct Plain<Result(Parameters...)> {
  using Type = PlainOf<Result>(PlainOf<Parameters>...);
};

template <class Theirs, class Declared>
constexpr bool kCallsAlike = std::is_same_v<PlainOf<OursOf<Theirs>>, PlainOf<Declared>>;

#define CHECK_CALL(symbol, spelled, type)                             \
  check(kCallsAlike<decltype(symbol), type>, "the type of " spelled); \
  check(std::string_view(EXPANDED(symbol)) == (spelled), "the name " spelled);
#define CHECK_OWN(name, symbol, type) CHECK_CALL(symbol, #symbol, type)
#define CHECK_SHARED(name, nvidia, symbol, type) CHECK_CALL(symbol, #symbol, type)
#define CHECK_HIP_CONSTANT(name, nvidia, theirs, value) CHECK_CONSTANT(name, theirs, value)

void the_comparison_tells_types_and_names_apart(void** /*state*/) {
  assert_true((kCallsAlike<decltype(hipFree), int(u64)>));
  assert_false((kCallsAlike<decltype(hipFree), int(u32)>));
  assert_false((kCallsAlike<decltype(hipEventRecord), int(hip::StreamHandle, gpu::EventHandle)>));
#define EXPAND_AGAIN(symbol) EXPANDED(symbol)
  assert_string_equal(EXPAND_AGAIN(hipGetDeviceProperties), "hipGetDevicePropertiesR0600");
}

void hip_functions_and_constants_agree(void** /*state*/) {
  using namespace hip;
  using gpu::EventHandle, gpu::Function, gpu::GraphHandle;
  FP8RT_RUNTIME_FUNCTIONS(CHECK_SHARED)
  FP8RT_RUNTIME_CONSTANTS(CHECK_HIP_CONSTANT)
  FP8RT_HIP_FUNCTIONS(CHECK_OWN)
  FP8RT_HIP_CONSTANTS(CHECK_CONSTANT)
  assert_int_equal(kPerThreadStream, reinterpret_cast<uintptr_t>(hipStreamPerThread));
}

void hip_structs_agree(void** /*state*/) {
  using hip::DeviceProperties, hip::PointerProperties, hip::PoolProperties;
  assert_int_equal(sizeof(DeviceProperties), sizeof(hipDeviceProp_tR0600));
  assert_int_equal(alignof(DeviceProperties), alignof(hipDeviceProp_tR0600));
  CHECK_OFFSET(DeviceProperties, target, hipDeviceProp_tR0600, gcnArchName);

  assert_int_equal(sizeof(PointerProperties), sizeof(hipPointerAttribute_t));
  CHECK_OFFSET(PointerProperties, type, hipPointerAttribute_t, type);
  CHECK_OFFSET(PointerProperties, owner, hipPointerAttribute_t, device);
  CHECK_OFFSET(PointerProperties, on_device, hipPointerAttribute_t, devicePointer);
  CHECK_OFFSET(PointerProperties, managed, hipPointerAttribute_t, isManaged);

  assert_int_equal(sizeof(PoolProperties), sizeof(hipMemPoolProps));
  CHECK_OFFSET(PoolProperties, allocation_type, hipMemPoolProps, allocType);
  CHECK_OFFSET(PoolProperties, handle_types, hipMemPoolProps, handleTypes);
  CHECK_OFFSET(PoolProperties, location_type, hipMemPoolProps, location.type);
  CHECK_OFFSET(PoolProperties, location_id, hipMemPoolProps, location.id);
}

void hiprtc_and_comgr_agree(void** /*state*/) {
  using namespace jit::rtc;
  FP8RT_RTC_FUNCTIONS(CHECK_SHARED)
  FP8RT_RTC_CONSTANTS(CHECK_HIP_CONSTANT)
  FP8RT_COMGR_FUNCTIONS(CHECK_OWN)
  assert_int_equal(kSuccess, AMD_COMGR_STATUS_SUCCESS);
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  const CMUnitTest tests[] = {
      cmocka_unit_test(the_comparison_tells_types_and_names_apart),
      cmocka_unit_test(hip_functions_and_constants_agree),
      cmocka_unit_test(hip_structs_agree),
      cmocka_unit_test(hiprtc_and_comgr_agree),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
