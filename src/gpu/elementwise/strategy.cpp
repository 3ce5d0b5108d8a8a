#include "gpu/elementwise/strategy.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "gpu/elementwise/amax.hpp"
#include "gpu/elementwise/cast.hpp"
#include "gpu/elementwise/fragments.hpp"
#include "gpu/setting.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

using Kind = Strategy::Kind;
using portable::kFragmentThreads;

constexpr std::array<std::string_view, 4> kKinds{"cluster", "resident", "reread", "split"};
constexpr int kMostPinnedBlocks = 1 << 16;

/// A warp for each of an SM's schedulers. More only take turns.
constexpr int kFewestThreads = 128;

int largest_cluster(const Traits& traits) {
  int size = Traits::kMaxCluster;
  while (size > 1 && traits.cluster_reach.at(static_cast<size_t>(size)) == 0) --size;
  return size;
}

int most_blocks(Kind kind, int threads, const Traits& traits) {
  if (kind == Kind::split) return kMostParts;
  if (kind == Kind::cluster) return largest_cluster(traits);
  return traits.multiprocessors * (portable::kAlignedThreads / threads);
}

/// The blocks that reduce for an unseeded scaler should start together, since a late one repeats
/// the work. So they are few, at some cost to that rare launch.
Strategy delayed_grid(int threads, const Traits& traits) {
  return {Kind::reread, traits.multiprocessors, threads};
}

/// Two strategies then differ only if their launches do. One that has a block for all the work gets
/// the most, which a launch leaves out if idle, so that a winner also suits a few more rows.
Strategy canonical(Strategy strategy, const Fragments& fragments, const Traits& traits) {
  const i64 tiles = ceil_div(fragments.count(), strategy.threads);
  if (strategy.kind == Kind::split || fragments.are_rowwise()) return strategy;
  if (tiles == 1 || strategy.blocks == 1) strategy.kind = Kind::cluster;
  if (strategy.kind != Kind::cluster && fragments.are_delayed()) {
    return delayed_grid(strategy.threads, traits);
  }
  if (tiles <= strategy.blocks) {
    if (strategy.kind == Kind::reread) strategy.kind = Kind::resident;
    strategy.blocks = most_blocks(strategy.kind, strategy.threads, traits);
  }
  return strategy;
}

/// The fewest with which `blocks` take every fragment at once, if any do.
int threads_to_cover(i64 fragments, int blocks) {
  const u64 needed = std::bit_ceil(static_cast<u64>(ceil_div(fragments, blocks)));
  return static_cast<int>(std::clamp<u64>(needed, kFewestThreads, kFragmentThreads));
}

Strategy likeliest_grid(const Fragments& fragments, i64 count, const Traits& traits) {
  const auto grid = [&](int blocks_each, int threads) {
    return Strategy{Kind::resident, blocks_each * traits.multiprocessors, threads};
  };
  const i64 each = ceil_div(count, traits.multiprocessors);
  if (fragments.are_delayed()) {
    return delayed_grid(fragments.are_transposed() || each <= kFewestThreads ? 128 : 256, traits);
  }
  if (each <= (fragments.are_rowwise() ? kFragmentThreads : kFewestThreads)) {
    return grid(1, threads_to_cover(each, 1));
  }
  // 768 threads fill an SM's registers, and so hold the most on chip. But where all of
  // 512 get a second fragment, that is more even than a few of 768 getting one.
  if (each > 768 && each <= 1024 && !fragments.are_transposed()) return grid(2, 256);
  // In a long launch, small blocks hide the latency of transposed stores better.
  const bool small =
      fragments.are_many(traits) && fragments.are_transposed() && !fragments.are_rowwise();
  return small ? grid(6, 128) : grid(3, 256);
}

bool suits_a_grid(const Fragments& fragments, const Traits& traits) {
  return traits.has_counters() && fragments.are_countable() && fragments.have_aligned_outputs();
}

Strategy likeliest(const Fragments& fragments, const Traits& traits) {
  const i64 count = fragments.count();
  const int cluster = largest_cluster(traits);
  const bool has_grid = suits_a_grid(fragments, traits);
  // A cluster reduces sooner than a grid, but a grid spares a seeded scaler the reduction.
  if (!fragments.are_rowwise() && !(has_grid && fragments.are_delayed()) &&
      count <= std::max(cluster * 2 * kFewestThreads, kFragmentThreads)) {
    return {Kind::cluster, cluster, threads_to_cover(count, cluster)};
  }
  return has_grid ? likeliest_grid(fragments, count, traits) : Strategy{Kind::split, kUsualParts};
}

}  // namespace

void append(std::string& text, const Strategy& strategy) {
  text += concat("strategy=", kKinds.at(static_cast<size_t>(strategy.kind)),
                 " blocks=", strategy.blocks);
  if (strategy.kind != Kind::split) text += concat(" threads=", strategy.threads);
}

Strategy parse_strategy(std::string_view line) {
  Strategy strategy{.blocks = 0};
  bool has_kind = false;
  for (const Setting& setting : settings_in(line)) {
    if (setting.name() == "strategy") {
      strategy.kind = static_cast<Kind>(setting.index_in(kKinds));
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

bool has_strategies(const Quantize& step) {
  return (step.outs[0] || step.outs[1]) && has_one_scale(step) &&
         step.scaler.recipe.scaling != Scaling::fixed && !step.amaxes[0] && !step.amaxes[1] &&
         !step.x.empty();
}

std::string obstacle(const Strategy& strategy, const Fragments& fragments, const Traits& traits) {
  if (strategy.kind != Kind::split && !fragments.are_countable()) {
    return "x is too large for any strategy but split";
  }
  if (strategy.kind == Kind::cluster && fragments.are_rowwise()) {
    return "a cluster finds only the whole tensor's amax";
  }
  const int most = most_blocks(strategy.kind, strategy.threads, traits);
  return strategy.blocks <= most ? "" : concat("it can have at most ", most, " such blocks here");
}

Strategy heuristic_strategy(const Fragments& fragments, const Traits& traits) {
  return canonical(likeliest(fragments, traits), fragments, traits);
}

std::vector<Strategy> strategies_for(const Fragments& fragments, const Traits& traits,
                                     Space space) {
  std::vector<Strategy> found{heuristic_strategy(fragments, traits)};
  const auto add = [&](const Strategy& given) {
    const Strategy strategy = canonical(given, fragments, traits);
    if (std::ranges::find(found, strategy) == found.end() &&
        obstacle(strategy, fragments, traits).empty()) {
      found.push_back(strategy);
    }
  };
  const bool is_exhaustive = space == Space::exhaustive;
  for (int parts = kMostParts; parts >= (is_exhaustive ? 16 : 128); parts /= 2) {
    add({Kind::split, parts});
  }
  for (const Kind kind : {Kind::cluster, Kind::resident, Kind::reread}) {
    if (kind != Kind::cluster && !traits.has_counters()) continue;
    for (int threads = kFragmentThreads; threads >= (is_exhaustive ? 64 : 128); threads /= 2) {
      const int most = most_blocks(kind, threads, traits);
      // A cluster is hopeless long before each of its blocks has this many tiles.
      if (kind == Kind::cluster && fragments.count() > i64{most} * threads * 4) continue;
      // A grid is worth trying with 512 threads on each SM as well as with 768.
      const int usual = kind == Kind::cluster || threads == kFragmentThreads ? 3 : 2;
      for (int thirds = 3; thirds >= (is_exhaustive ? 1 : usual); --thirds) {
        add({kind, ceil_div(most * thirds, 3), threads});
      }
    }
  }
  return found;
}

std::optional<Strategy> strategy_for_both(const Fragments& first, const Fragments& second,
                                          const Traits& traits) {
  if (!first.can_join(second)) return std::nullopt;
  const bool has_grid = suits_a_grid(first, traits) && suits_a_grid(second, traits);
  const i64 larger = std::max(first.count(), second.count());
  if (larger <= kFragmentThreads && !first.are_rowwise()) {
    return Strategy{Kind::cluster, 2, threads_to_cover(larger, 1)};
  }
  // More would have to be read again, where each alone might not.
  const i64 on_chip = i64{traits.multiprocessors} * traits.shared_bytes_per_block;
  if (!has_grid || first.bytes() + second.bytes() > on_chip) return std::nullopt;
  return likeliest_grid(first, first.count() + second.count(), traits);
}

}  // namespace fp8rt::gpu::elementwise
