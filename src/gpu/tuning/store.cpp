#include "gpu/tuning/store.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace fp8rt::gpu {
namespace {

using elementwise::Fragments;
using elementwise::Strategy;
using matmul::Choice;
using tuning::Key;

/// Part of each record's key, so releases of different formats share a folder and ignore each
/// other's results. Raise it when a key's or a winner's line changes its meaning.
constexpr std::string_view kFormat = "matmul tuning 1";
constexpr std::string_view kQuantizeFormat = "quantize tuning 1";

std::optional<Choice> winner_in(const jit::Record& record, const Traits& traits) {
  try {
    return Choice::parse(record.payload, traits);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Strategy> strategy_in(const jit::Record& record) {
  try {
    return elementwise::parse_strategy(record.payload);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<Choice> TuningStore::find(matmul::AnyMatmul step) {
  if (is_empty()) return std::nullopt;
  const Key key = Key::of(step, traits_);
  std::optional<Entry> entry = entry_of(key);
  if (!entry) return std::nullopt;
  if (!entry->has_kernels) {
    const std::vector<Kernel> needed = entry->config.kernels_as_winner(step, traits_);
    const auto can_get = [&](const Kernel& kernel) { return kernels_.can_get(kernel); };
    entry->has_kernels = !needed.empty() && std::ranges::all_of(needed, can_get);
    const std::scoped_lock lock(mutex_);
    if (Entry& kept = entries_.at(key); kept.config == entry->config) kept = *entry;
  }
  return *entry->has_kernels ? std::optional(entry->config) : std::nullopt;
}

std::vector<Choice> TuningStore::stored(matmul::AnyMatmul step) {
  const Key key = Key::of(step, traits_);
  std::vector<Choice> configs;
  if (const auto entry = entry_of(key)) configs.push_back(entry->config);
  if (const auto record = cache_.find(jit::Part::tuning, record_key(key))) {
    if (const auto config = winner_in(*record, traits_)) configs.push_back(*config);
  }
  return configs;
}

void TuningStore::store(matmul::AnyMatmul step, const Choice& winner) {
  const Key key = Key::of(step, traits_);
  load();
  cache_.store(jit::Part::tuning, {record_key(key), "", concat(winner)});
  const std::scoped_lock lock(mutex_);
  entries_.insert_or_assign(key, Entry{winner});
  known_empty_ = false;
}

std::optional<Strategy> TuningStore::find(const Fragments& fragments) {
  if (is_empty()) return std::nullopt;
  const std::shared_lock lock(mutex_);
  if (strategies_.empty()) return std::nullopt;
  const auto found = strategies_.find(tuning::key_of(fragments, traits_));
  return found == strategies_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Strategy> TuningStore::stored(const Fragments& fragments) {
  std::vector<Strategy> strategies;
  if (const auto own = find(fragments)) strategies.push_back(*own);
  if (const auto record = cache_.find(jit::Part::tuning, record_key(fragments))) {
    if (const auto strategy = strategy_in(*record)) strategies.push_back(*strategy);
  }
  return strategies;
}

void TuningStore::store(const Fragments& fragments, const Strategy& winner) {
  const jit::RecordKey key = record_key(fragments);
  load();
  cache_.store(jit::Part::tuning, {key, "", concat(winner)});
  const std::scoped_lock lock(mutex_);
  strategies_.insert_or_assign(key.subject, winner);
  known_empty_ = false;
}

void TuningStore::load() {
  std::call_once(loaded_, [&] {
    for (const jit::Record& record : cache_.read_all(jit::Part::tuning)) {
      if (record.key.target != traits_.name) continue;
      if (record.key.inputs == kQuantizeFormat) {
        if (const auto strategy = strategy_in(record)) strategies_[record.key.subject] = *strategy;
      } else if (record.key.inputs == kFormat) {
        const std::optional<Key> key = Key::parse(record.key.subject);
        const std::optional<Choice> config = winner_in(record, traits_);
        if (key && config) entries_.insert_or_assign(*key, Entry{*config});
      }
    }
    known_empty_ = entries_.empty() && strategies_.empty();
  });
}

bool TuningStore::is_empty() {
  if (!known_empty_) load();
  return known_empty_;
}

std::optional<TuningStore::Entry> TuningStore::entry_of(const Key& key) {
  load();
  const std::shared_lock lock(mutex_);
  const auto found = entries_.find(key);
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

jit::RecordKey TuningStore::record_key(const Key& key) const {
  return {concat(key), traits_.name, std::string(kFormat)};
}

jit::RecordKey TuningStore::record_key(const Fragments& fragments) const {
  return {tuning::key_of(fragments, traits_), traits_.name, std::string(kQuantizeFormat)};
}

}  // namespace fp8rt::gpu
