#pragma once

#include "portable/layout.h"

namespace fp8rt::portable {

struct FillParams {
  View out;  ///< One row of float32.
  float value;
  i64 kept = -1;  ///< The index of one that stays as it is.
};

}  // namespace fp8rt::portable
