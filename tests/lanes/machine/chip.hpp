// The GPUs that can be modelled.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace lanes {

struct Chip {
  std::string_view architecture;
  std::string_view features;
  std::string_view generation;  ///< As in the macro __GFX9__.
  int wave_size;
  int lds_bytes;
  bool is_fnuz = false;
  /// Its matrix instructions read a subnormal 16-bit operand as zero.
  bool flushes_operands = false;
};

constexpr int kComputeUnits = 4;
constexpr int kMostLdsBytes = 160 << 10;

inline constexpr std::array<Chip, 6> kChips{{
    {"gfx90a", ":sramecc+:xnack-", "GFX9", 64, 64 << 10, false, true},
    {"gfx942", ":sramecc+:xnack-", "GFX9", 64, 64 << 10, true},
    {"gfx950", ":sramecc+:xnack-", "GFX9", 64, kMostLdsBytes},
    {"gfx1100", "", "GFX11", 32, 64 << 10},  // Only to be refused.
    {"gfx1200", "", "GFX12", 32, 64 << 10},
    {"gfx1201", "", "GFX12", 32, 64 << 10},
}};

/// Null if there is none. Any features in the name are ignored.
inline const Chip* find_chip(std::string_view target) {
  const auto* chip =
      std::ranges::find(kChips, target.substr(0, target.find(':')), &Chip::architecture);
  return chip == kChips.end() ? nullptr : chip;
}

}  // namespace lanes
