#include "gpu/elementwise/strategies.hpp"

#include <algorithm>
#include <bit>

#include "gpu/elementwise/amax.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

using Kind = Strategy::Kind;
using portable::kPatchThreads;

/// A warp for each of a multiprocessor's schedulers. More only take turns.
constexpr int kFewestThreads = 128;

int largest_cluster(const Traits& traits) {
  int size = Traits::kMaxCluster;
  while (size > 1 && traits.cluster_reach.at(static_cast<size_t>(size)) == 0) --size;
  return size;
}

/// The kernel's launch bounds promise room for kPatchThreads on a multiprocessor, but on AMD's only
/// as one block.
int most_blocks(Kind kind, int threads, const Traits& traits) {
  if (kind == Kind::split) return kMostParts;
  if (kind == Kind::cluster) return largest_cluster(traits);
  return traits.multiprocessors * (traits.is_amd() ? 1 : kPatchThreads / threads);
}

/// AMD's cooperative launches cannot be recorded in a graph, so there they must be asked for.
bool may_choose_cooperative(const Traits& traits) { return traits.cooperative && !traits.is_amd(); }

/// Two strategies then differ only if their launches do. One that has a block for all the work gets
/// the most, which a launch leaves out if idle, so that a winner also suits a few more rows.
Strategy canonical(Strategy strategy, const Patches& patches, const Traits& traits) {
  const i64 busy = ceil_div(patches.count(), strategy.threads);
  if (strategy.kind == Kind::split) return strategy;
  if (busy == 1 || strategy.blocks == 1) strategy.kind = Kind::cluster;
  if (busy <= strategy.blocks) {
    if (strategy.kind == Kind::reread && !patches.are_delayed()) strategy.kind = Kind::resident;
    strategy.blocks = most_blocks(strategy.kind, strategy.threads, traits);
  }
  return strategy;
}

/// The fewest with which `blocks` take every patch in one turn, if any do.
int threads_to_cover(i64 patches, int blocks) {
  const u64 needed = std::bit_ceil(static_cast<u64>(ceil_div(patches, blocks)));
  return static_cast<int>(std::clamp<u64>(needed, kFewestThreads, kPatchThreads));
}

/// Over many turns, a persistent grid's blocks drift apart, and memory serves them up to 12% more
/// slowly than blocks that start in order. From here on that costs more than a second launch and,
/// for a dynamic scale, than reading again what was kept.
bool is_too_long_to_persist(const Patches& patches, const Traits& traits) {
  const i64 turns = ceil_div(patches.count(), i64{traits.multiprocessors} * kPatchThreads);
  if (patches.are_delayed()) return turns > (patches.are_transposed() ? 3 : 7);
  return turns > (patches.are_transposed() ? 24 : 48);
}

Strategy cooperative_for(i64 patches, bool delayed, const Traits& traits) {
  if (delayed) {
    return {Kind::reread, most_blocks(Kind::reread, kFewestThreads, traits), kFewestThreads};
  }
  return {Kind::resident, traits.multiprocessors,
          threads_to_cover(patches, traits.multiprocessors)};
}

Strategy likeliest(const Patches& patches, const Traits& traits) {
  const i64 count = patches.count();
  const int cluster = largest_cluster(traits);
  // A grid takes about 1.5 us longer to agree on an amax, which a seeded scaler need not do.
  const int cluster_threads = patches.are_delayed() ? kFewestThreads : 2 * kFewestThreads;
  if (count <= std::max(cluster * cluster_threads, kPatchThreads)) {
    return {Kind::cluster, cluster, threads_to_cover(count, cluster)};
  }
  if (!may_choose_cooperative(traits) || !patches.are_countable() ||
      !patches.have_aligned_outputs() || is_too_long_to_persist(patches, traits)) {
    return {Kind::split, kUsualParts};
  }
  return cooperative_for(count, patches.are_delayed(), traits);
}

}  // namespace

bool has_strategies(const Quantize& step) {
  const std::optional<Quantized>& out = step.outs[0] ? step.outs[0] : step.outs[1];
  return out && out->block.is_tensor() && step.scaler.recipe.scaling != Scaling::fixed &&
         !step.amaxes[0] && !step.amaxes[1] && !step.x.empty();
}

std::string obstacle(const Strategy& strategy, const Patches& patches, const Traits& traits) {
  if (strategy.kind != Kind::split && !patches.are_countable()) {
    return "x is too large for any strategy but split";
  }
  if (strategy.is_cooperative() && !traits.cooperative) {
    return "this GPU has no cooperative launch";
  }
  const int most = most_blocks(strategy.kind, strategy.threads, traits);
  return strategy.blocks <= most ? "" : concat("it can have at most ", most, " such blocks here");
}

Strategy heuristic_strategy(const Patches& patches, const Traits& traits) {
  return canonical(likeliest(patches, traits), patches, traits);
}

std::vector<Strategy> strategies_for(const Patches& patches, const Traits& traits, Space space) {
  std::vector<Strategy> found{heuristic_strategy(patches, traits)};
  const auto add = [&](const Strategy& given) {
    const Strategy strategy = canonical(given, patches, traits);
    if (std::ranges::find(found, strategy) == found.end() &&
        obstacle(strategy, patches, traits).empty()) {
      found.push_back(strategy);
    }
  };
  const bool is_exhaustive = space == Space::exhaustive;
  for (int parts = kMostParts; parts >= (is_exhaustive ? 16 : 128); parts /= 2) {
    add({Kind::split, parts});
  }
  for (const Kind kind : {Kind::cluster, Kind::resident, Kind::reread}) {
    if (kind != Kind::cluster && !may_choose_cooperative(traits)) continue;
    if (kind == Kind::resident && patches.are_delayed()) continue;
    for (int threads = kPatchThreads; threads >= (is_exhaustive ? 64 : 128); threads /= 2) {
      const int most = most_blocks(kind, threads, traits);
      // A cluster is hopeless long before each of its threads has this many turns.
      if (kind == Kind::cluster && patches.count() > i64{most} * threads * 4) continue;
      for (int quarters = 4; quarters >= (is_exhaustive ? 1 : 4); --quarters) {
        add({kind, ceil_div(most * quarters, 4), threads});
      }
    }
  }
  return found;
}

Crew crew_of(const Strategy& strategy) {
  return {strategy.is_cooperative() ? portable::Venue::grid : portable::Venue::cluster,
          strategy.blocks, strategy.threads, strategy.kind != Kind::reread};
}

std::optional<Crew> crew_for_both(const Patches& first, const Patches& second,
                                  const Traits& traits) {
  if (!first.can_join(second)) return std::nullopt;
  const i64 larger = std::max(first.count(), second.count());
  if (larger <= kPatchThreads) {
    return Crew{portable::Venue::block, 2, threads_to_cover(larger, 1)};
  }
  // More would have to be read again, where each alone might not.
  const i64 on_chip = i64{traits.multiprocessors} * traits.shared_bytes_per_block;
  if (!may_choose_cooperative(traits) || traits.multiprocessors < 2 ||
      first.bytes() + second.bytes() > on_chip || !first.have_aligned_outputs() ||
      !second.have_aligned_outputs()) {
    return std::nullopt;
  }
  return crew_of(cooperative_for(first.count() + second.count(), first.are_delayed(), traits));
}

}  // namespace fp8rt::gpu::elementwise
