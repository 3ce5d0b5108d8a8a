// Inspecting and clearing a kernel cache. An empty `cache_dir` is the default one.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "call.hpp"

namespace fp8rt::inline v1 {

enum class CachePart : fp8rt_cache_part {
  kernels = FP8RT_CACHE_KERNELS,
  tuning = FP8RT_CACHE_TUNING,
};

/// Of a damaged file, only the path may be known.
struct CacheEntry {
  bool is_tuning = false;  ///< A tuning result, not a kernel.
  std::uint64_t bytes = 0;
  std::string path;
  std::string contents;  ///< The kernel's line, or the tuned problem and its winner.
  std::string target;    ///< The architecture, or the GPU model that was tuned.
  std::string compiler;
  std::string damage;  ///< What is wrong with the file, or empty.
};

namespace detail {

inline CacheEntry from_c(const fp8rt_cache_entry& entry) {
  return {.is_tuning = entry.is_tuning != 0,
          .bytes = entry.bytes,
          .path = entry.path,
          .contents = entry.contents,
          .target = entry.target,
          .compiler = entry.compiler,
          .damage = entry.damage};
}

struct EntryCollector {
  std::vector<CacheEntry> entries;
  std::exception_ptr thrown;  ///< Copying an entry can run out of memory.

  static void add(void* user, const fp8rt_cache_entry* entry) noexcept {
    auto& self = *static_cast<EntryCollector*>(user);
    try {
      self.entries.push_back(from_c(*entry));
    } catch (...) {
      self.thrown = std::current_exception();
    }
  }
};

}  // namespace detail

/// Reads and verifies every file.
[[nodiscard]] inline std::vector<CacheEntry> cache_entries(const std::string& cache_dir = {}) {
  detail::EntryCollector collector;
  detail::call(fp8rt_cache_visit, detail::null_if_empty("cache_dir", cache_dir),
               &detail::EntryCollector::add, &collector);
  if (collector.thrown) std::rethrow_exception(collector.thrown);
  return std::move(collector.entries);
}

/// Deletes the cache's own files of one part, and nothing else in the folder.
inline void clear_cache(CachePart part, const std::string& cache_dir = {}) {
  detail::call(fp8rt_cache_clear, detail::null_if_empty("cache_dir", cache_dir),
               detail::to_c(part));
}

}  // namespace fp8rt::inline v1
