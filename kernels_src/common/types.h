// Types that the host and the kernels share. Run-time compilers have no standard headers, so
// nothing under kernels_src/ includes one.
#pragma once

namespace fp8rt {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
#if defined(__INT64_TYPE__) && !defined(__CUDACC_RTC__)
using u64 = __UINT64_TYPE__;
using i64 = __INT64_TYPE__;
#else
using u64 = unsigned long long;
using i64 = long long;
#endif

/// A device address. On the CPU it is a host pointer's value.
using Address = u64;

/// The values are those of fp8rt_dtype.
enum class DType : i32 {
  float32 = 1,
  float16 = 2,
  bfloat16 = 3,
  uint8 = 4,
  int32 = 5,
  int64 = 6,
  e4m3fn = 16,
  e5m2 = 17,
  e4m3fnuz = 18,
  e5m2fnuz = 19,
  e8m0 = 32,
};

enum class DTypeKind : u8 {
  real,  ///< Holds values as they are.
  ocp,   ///< FP8 codes, as the Open Compute Project defines them.
  fnuz,  ///< FP8 codes with no infinity, one NaN and no -0.
  bytes,
  index,
  scale,  ///< Powers of two: see mx.h.
};

struct DTypeTraits {
  const char* name;
  DTypeKind kind;
  int size;
  float largest = 0;  ///< Of an FP8 format.
  u8 nan_code = 0;    ///< Of an FP8 format.
};

/// All that depends on a dtype. `name` is null for a value that is none.
constexpr DTypeTraits traits_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return {"float32", DTypeKind::real, 4};
    case DType::float16:
      return {"float16", DTypeKind::real, 2};
    case DType::bfloat16:
      return {"bfloat16", DTypeKind::real, 2};
    case DType::uint8:
      return {"uint8", DTypeKind::bytes, 1};
    case DType::int32:
      return {"int32", DTypeKind::index, 4};
    case DType::int64:
      return {"int64", DTypeKind::index, 8};
    case DType::e4m3fn:
      return {"e4m3fn", DTypeKind::ocp, 1, 448.0F, 0x7F};
    case DType::e5m2:
      return {"e5m2", DTypeKind::ocp, 1, 57344.0F, 0x7F};
    case DType::e4m3fnuz:
      return {"e4m3fnuz", DTypeKind::fnuz, 1, 240.0F, 0x80};
    case DType::e5m2fnuz:
      return {"e5m2fnuz", DTypeKind::fnuz, 1, 57344.0F, 0x80};
    case DType::e8m0:
      return {"e8m0fnu", DTypeKind::scale, 1};
  }
  return {nullptr, DTypeKind::bytes, 1};
}

constexpr bool is_real(DType dtype) { return traits_of(dtype).kind == DTypeKind::real; }
constexpr bool is_index(DType dtype) { return traits_of(dtype).kind == DTypeKind::index; }
constexpr bool is_fnuz(DType dtype) { return traits_of(dtype).kind == DTypeKind::fnuz; }
constexpr bool is_fp8(DType dtype) {
  return traits_of(dtype).kind == DTypeKind::ocp || is_fnuz(dtype);
}
constexpr bool is_e5m2(DType dtype) { return dtype == DType::e5m2 || dtype == DType::e5m2fnuz; }
constexpr int size_of(DType dtype) { return traits_of(dtype).size; }
constexpr float largest_value(DType format) { return traits_of(format).largest; }
constexpr u8 nan_code(DType format) { return traits_of(format).nan_code; }

template <class T>
constexpr T ceil_div(T value, decltype(+value) divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, decltype(+value) multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace fp8rt
