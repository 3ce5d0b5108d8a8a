#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace fp8rt::gpu {

/// Remembers recent results of a pure function, in bounded memory. For one thread.
template <class Key, class Value>
class Memo {
 public:
  template <class Compute>
  Value get(const Key& key, size_t hash, Compute compute) {
    std::vector<Entry>& bucket = buckets_.at(hash % buckets_.size());
    const auto found = std::ranges::find(bucket, key, &Entry::first);
    if (found != bucket.end()) return found->second;
    Value value = compute();
    if (bucket.size() == kMostPerBucket) bucket.erase(bucket.begin());
    bucket.emplace_back(key, value);
    return value;
  }

 private:
  using Entry = std::pair<Key, Value>;

  static constexpr size_t kMostPerBucket = 8;
  /// A prime, because sizes are often multiples of a power of two.
  std::array<std::vector<Entry>, 61> buckets_;
};

/// `compute()`, from a memo of this thread's. Each lambda has a type, and so a memo, of its own.
template <class Key, class Compute>
auto remembered(const Key& key, size_t hash, Compute compute) {
  // A caller's destructors and exit handlers may run after the thread's memos are gone.
  thread_local bool is_gone = false;
  if (is_gone) return compute();
  thread_local struct Own {
    Memo<Key, decltype(compute())> memo;
    ~Own() { is_gone = true; }
  } own;
  return own.memo.get(key, hash, compute);
}

}  // namespace fp8rt::gpu
