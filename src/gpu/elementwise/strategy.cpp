#include "gpu/elementwise/strategy.hpp"

#include <array>

#include "gpu/setting.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

constexpr std::array<std::string_view, 4> kKinds{"cluster", "resident", "reread", "split"};
constexpr int kMostPinnedBlocks = 1 << 16;

}  // namespace

void append(std::string& text, const Strategy& strategy) {
  text += concat("strategy=", kKinds.at(static_cast<size_t>(strategy.kind)),
                 " blocks=", strategy.blocks);
  if (strategy.kind != Strategy::Kind::split) text += concat(" threads=", strategy.threads);
}

Strategy parse_strategy(std::string_view line) {
  Strategy strategy{.blocks = 0};
  bool has_kind = false;
  for (const Setting& setting : settings_in(line)) {
    if (setting.name() == "strategy") {
      strategy.kind = static_cast<Strategy::Kind>(setting.index_in(kKinds));
      has_kind = true;
    } else if (setting.name() == "blocks") {
      setting.read({&strategy.blocks}, 1, kMostPinnedBlocks);
    } else if (setting.name() == "threads") {
      strategy.threads = setting.one_of({64, 128, 256, 512});
    } else {
      setting.refuse("quantizing takes the names strategy, blocks and threads");
    }
  }
  if (!has_kind || strategy.blocks == 0) {
    refuse_incomplete(line, "a strategy and its blocks, as in strategy=split blocks=256");
  }
  return strategy;
}

}  // namespace fp8rt::gpu::elementwise
