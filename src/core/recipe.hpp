// The part of a scaler that never changes.
#pragma once

#include "common/scaler_state.h"
#include "common/types.h"

namespace fp8rt {

/// The values are those of fp8rt_scaling.
enum class Scaling : i32 { dynamic = 0, delayed = 1, fixed = 2 };

struct Recipe {
  Scaling scaling = Scaling::dynamic;
  DType format = DType::e4m3fn;
  int margin = 0;
  bool power_of_two = false;
  int history = 0;  ///< 0 unless delayed.
  bool most_recent = false;
  bool overflow_to_nan = false;

  bool operator==(const Recipe&) const = default;

  /// What a block's amax is scaled to. The division is exact in every rounding mode.
  float ceiling() const { return largest_value(format) / static_cast<float>(1 << margin); }
  i64 state_length() const { return kStateHistory + history; }

  Recipe made_dynamic() const {
    return {.format = format, .margin = margin, .power_of_two = power_of_two};
  }

  /// A static scale never adapts, so a saturated gradient would hide its overflow from a loss
  /// scaler.
  void suit_gradients() { overflow_to_nan = scaling == Scaling::fixed; }
};

/// A scaler as back ends see it. A dynamic one never reads its state, which may be absent.
struct ScalerView {
  Recipe recipe;
  Address state = 0;
  /// Nobody has kept this delayed scaler up. Unless it is frozen, it acts as it does before it is
  /// seeded: it takes each tensor's own amax, and records it.
  bool stale = false;
  /// 0 unless a graph records the step. Then `stale` tells only how its replays begin.
  Address replay_counter = 0;
  /// Of a static scaler whose state holds a scale of 0, as zeroed memory does.
  float static_scale = 0;

  ScalerEntry entry() const {
    return {state, recipe.history, recipe.ceiling(), recipe.most_recent ? 1 : 0,
            recipe.power_of_two ? 1 : 0};
  }
};

}  // namespace fp8rt
