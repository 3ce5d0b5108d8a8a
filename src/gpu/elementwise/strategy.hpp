// One way to quantize a tensor whose amax may have to be found. docs/quantizing.md explains its
// line.
#pragma once

#include <string>
#include <string_view>

#include "portable/patches.h"

namespace fp8rt::gpu::elementwise {

struct Strategy {
  enum class Kind : u8 {
    cluster,   ///< One block, or one cluster of them.
    resident,  ///< A cooperative grid, which keeps what it can of x in shared memory.
    reread,    ///< A cooperative grid, which keeps only what its registers hold.
    split,     ///< One launch for the amaxes of x's parts, and another to cast.
  };

  Kind kind = Kind::split;
  int blocks = 1;                         ///< The most that reduce x.
  int threads = portable::kPatchThreads;  ///< `split` has no choice of them.

  bool operator==(const Strategy&) const = default;
  bool is_cooperative() const { return kind == Kind::resident || kind == Kind::reread; }
};

/// Prints the strategy's line.
void append(std::string& text, const Strategy& strategy);

/// Invalid, naming the word, unless `line` is well formed.
Strategy parse_strategy(std::string_view line);

}  // namespace fp8rt::gpu::elementwise
