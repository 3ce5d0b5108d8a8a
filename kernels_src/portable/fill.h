#pragma once

#include "portable/layout.h"

namespace fp8rt::portable {

struct FillParams {
  View out;  ///< One row of float32.
  float value;
  i64 kept;  ///< The index of one that stays as it is, or -1.
};

}  // namespace fp8rt::portable
