#pragma once

#include "common/types.h"

namespace fp8rt::gpu::matmul {

/// Why a configuration cannot work.
struct Obstacle {
  enum class Kind : u8 { k_block, transfer, shared_memory, registers, unsuited };

  Kind kind;
  const char* reason;
};

}  // namespace fp8rt::gpu::matmul
