// For a kernel that is compiled for a family of formats, and told at run time which one to write.
#pragma once

#include "common/intrinsics.cuh"

namespace fp8rt::portable {

template <DType Ocp, DType Fnuz>
struct FormatTag {
  static constexpr DType kFormat = FP8RT_FNUZ ? Fnuz : Ocp;
};

constexpr bool kConvertsNatively =
    has_native_conversion(FP8RT_FNUZ ? DType::e4m3fnuz : DType::e4m3fn);

template <class Work>
FP8RT_DEVICE void with_format(bool is_e5m2, Work work) {
  if (is_e5m2) {
    work(FormatTag<DType::e5m2, DType::e5m2fnuz>{});
  } else {
    work(FormatTag<DType::e4m3fn, DType::e4m3fnuz>{});
  }
}

}  // namespace fp8rt::portable
