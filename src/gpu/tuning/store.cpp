#include "gpu/tuning/store.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "gpu/tuning/winner.hpp"

namespace fp8rt::gpu {
namespace {

using matmul::Choice;
using tuning::Key;

/// Part of each record's key, so releases of different formats share a folder and ignore each
/// other's results. Raise it when a key's or a winner's line changes its meaning.
constexpr std::string_view kFormat = "matmul tuning 1";

std::optional<Choice> winner_in(const jit::Record& record, const Traits& traits) {
  try {
    return matmul::parse_choice(record.payload, traits);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<Choice> TuningStore::find(const Matmul& step) {
  const Key key = Key::of(step, traits_);
  std::optional<Entry> entry = entry_of(key);
  if (!entry) return std::nullopt;
  if (!entry->has_kernels) {
    const std::vector<Kernel> needed = tuning::winner_kernels(entry->config, step);
    const auto can_get = [&](const Kernel& kernel) { return kernels_.can_get(kernel); };
    entry->has_kernels = !needed.empty() && std::ranges::all_of(needed, can_get);
    const std::scoped_lock lock(mutex_);
    if (Entry& kept = entries_.at(key); kept.config == entry->config) kept = *entry;
  }
  return *entry->has_kernels ? std::optional(entry->config) : std::nullopt;
}

std::vector<Choice> TuningStore::incumbents(const Matmul& step) {
  const Key key = Key::of(step, traits_);
  std::vector<Choice> configs;
  if (const auto entry = entry_of(key)) configs.push_back(entry->config);
  if (const auto record = cache_.find(jit::Part::tuning, record_key(key))) {
    if (const auto config = winner_in(*record, traits_)) configs.push_back(*config);
  }
  return configs;
}

void TuningStore::store(const Matmul& step, const Choice& winner) {
  const Key key = Key::of(step, traits_);
  load();
  cache_.store(jit::Part::tuning, {record_key(key), "", concat(winner)});
  const std::scoped_lock lock(mutex_);
  entries_.insert_or_assign(key, Entry{winner});
}

void TuningStore::load() {
  std::call_once(loaded_, [&] {
    for (const jit::Record& record : cache_.read_all(jit::Part::tuning)) {
      if (record.key.target != traits_.name || record.key.inputs != kFormat) continue;
      const std::optional<Key> key = Key::parse(record.key.subject);
      const std::optional<Choice> config = winner_in(record, traits_);
      if (key && config) entries_.insert_or_assign(*key, Entry{*config});
    }
  });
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

}  // namespace fp8rt::gpu
