#pragma once

#include <cstddef>

#include "../fp8rt.h"

namespace fp8rt::inline v1 {

enum class DType : fp8rt_dtype {
  float32 = FP8RT_FLOAT32,
  float16 = FP8RT_FLOAT16,
  bfloat16 = FP8RT_BFLOAT16,
  uint8 = FP8RT_UINT8,
  int32 = FP8RT_INT32,  ///< For offsets and ids.
  int64 = FP8RT_INT64,  ///< For ids.
  e4m3fn = FP8RT_E4M3FN,
  e5m2 = FP8RT_E5M2,
  e4m3fnuz = FP8RT_E4M3FNUZ,
  e5m2fnuz = FP8RT_E5M2FNUZ,
  e8m0fnu = FP8RT_E8M0FNU,  ///< For MXFP8's scales.
};

/// The bytes of one element, or 0 for a dtype that this header does not know.
[[nodiscard]] constexpr std::size_t size_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::int64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::uint8:
    case DType::e4m3fn:
    case DType::e5m2:
    case DType::e4m3fnuz:
    case DType::e5m2fnuz:
    case DType::e8m0fnu:
      return 1;
  }
  return 0;
}

}  // namespace fp8rt::inline v1
