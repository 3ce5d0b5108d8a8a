// The exact conversion of e4m3fn to e4m3fnuz, shared by the host and the kernels.
#pragma once

#include "common/types.h"

namespace fp8rt {

/// The same bits mean half as much in e4m3fnuz, whose exponent has a bias of one more.
constexpr float kFnuzScaleFactor = 2;

constexpr u32 as_fnuz(u32 code) {
  if (code == 0x80) return 0;
  return (code & 0x7F) == nan_code(DType::e4m3fn) ? nan_code(DType::e4m3fnuz) : code;
}

}  // namespace fp8rt
