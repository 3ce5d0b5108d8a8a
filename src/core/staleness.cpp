#include "core/staleness.hpp"

#include <algorithm>

#include "core/context.hpp"

namespace fp8rt {

ScaleAge::~ScaleAge() { context_->forget_age(state_); }

/// Each graph has its own, so that only its own launches read it.
struct GraphAges::Flag {
  explicit Flag(Context& context) : memory(context.allocate(sizeof(float))) {}

  std::shared_ptr<Allocation> memory;
  std::atomic<int> written = -1;
};

Address GraphAges::stale_flag(Context& context, const std::shared_ptr<ScaleAge>& age) {
  const std::scoped_lock lock(mutex_);
  Effect& effect = effects_[age];
  if (effect.renews) return 0;
  if (effect.flags.empty()) effect.flags.push_back(std::make_shared<Flag>(context));
  return effect.flags.front()->memory->address();
}

void GraphAges::record_quantizing(const std::shared_ptr<ScaleAge>& age) {
  const std::scoped_lock lock(mutex_);
  ++effects_[age].quantizings;
}

void GraphAges::record_renewal(const std::shared_ptr<ScaleAge>& age) {
  const std::scoped_lock lock(mutex_);
  Effect& effect = effects_[age];
  effect.renews = true;
  effect.quantizings = 0;
}

void GraphAges::record_launch_of(GraphAges& inner) {
  const std::scoped_lock lock(mutex_, inner.mutex_);
  for (const auto& [age, later] : inner.effects_) {
    Effect& effect = effects_[age];
    effect.flags.insert(effect.flags.end(), later.flags.begin(), later.flags.end());
    effect.renews |= later.renews;
    effect.quantizings = later.quantizings + (later.renews ? 0 : effect.quantizings);
  }
}

void GraphAges::prepare(Backend& backend, u64 stream) {
  const std::scoped_lock lock(mutex_);
  const auto has_flags = [](const auto& entry) { return !entry.second.flags.empty(); };
  if (!last_launch_ && std::ranges::any_of(effects_, has_flags))
    last_launch_ = backend.create_event();
  write_flags(backend, stream);
}

void GraphAges::launch(Graph& graph, Backend& backend, u64 stream) {
  const std::scoped_lock lock(mutex_);
  write_flags(backend, stream);
  graph.launch(stream);
  for (const auto& [age, effect] : effects_) {
    if (effect.renews) age->renew();
    age->add(effect.quantizings);
  }
  if (last_launch_) last_launch_->record(stream);
}

void GraphAges::write_flags(Backend& backend, u64 stream) {
  for (const auto& [age, effect] : effects_) {
    const int stale = age->is_stale() ? 1 : 0;
    for (const auto& flag : effect.flags) {
      if (flag->written == stale) continue;
      const auto value = static_cast<float>(stale);
      // All of a kernel's blocks must read the same value.
      if (last_launch_) last_launch_->make_wait(stream);
      flag->written = -1;
      backend.upload(flag->memory->address(), &value, sizeof value, stream);
      flag->written = stale;
    }
  }
}

}  // namespace fp8rt
