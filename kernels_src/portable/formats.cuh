// For a kernel that is compiled for a family of formats, and told at run time which one to write.
#pragma once

#include "common/intrinsics.cuh"

namespace fp8rt::portable {

constexpr DType kE4m3 = FP8RT_FNUZ ? DType::e4m3fnuz : DType::e4m3fn;
constexpr DType kE5m2 = FP8RT_FNUZ ? DType::e5m2fnuz : DType::e5m2;

template <DType Format>
struct FormatTag {
  static constexpr DType kFormat = Format;
};

template <class Work>
FP8RT_DEVICE void with_format(bool is_e5m2, Work work) {
  if (is_e5m2) {
    work(FormatTag<kE5m2>{});
  } else {
    work(FormatTag<kE4m3>{});
  }
}

}  // namespace fp8rt::portable
