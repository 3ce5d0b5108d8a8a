#pragma once

#include "portable/layout.h"

namespace fp8rt::portable {

struct CopyRowsParams {
  View x;
  View out;
  Teams teams;
};

struct CopyTilesParams {
  View x;
  View out;  ///< Has x's columns as its rows.
  Cells cells;
};

struct ToFnuzParams {
  View x;
  Teams teams;
  i32 holds_scales;
};

}  // namespace fp8rt::portable
