// The parts of a context that use the cache, and ways to see what they left behind.
#pragma once

#include <memory>
#include <set>

#include "support.hpp"

namespace fp8rt::test {

struct Role {
  uint64_t limit_bytes = 0;
  bool bakes = false;
  bool has_compiler = true;
};

/// A Builder with a stand-in compiler, and a TuningStore. Kernels and problems go by number, up to
/// 99, and a problem's winners by version, from 1 to kVersions.
class CacheUser {
 public:
  static constexpr int kVersions = 1024;
  /// Kernels' files are all of one size, and this holds that many of them but no more.
  static constexpr uint64_t room_for(uint64_t kernels) { return kernels * 4500; }

  explicit CacheUser(const Role& role = {});
  CacheUser(const CacheUser&) = delete;
  CacheUser& operator=(const CacheUser&) = delete;
  ~CacheUser();

  /// Whether it got that kernel's code.
  bool builds(int kernel);
  uint64_t compiled() const;

  void tune(int problem, int version);
  /// The version that this context uses, and then the one on disk, as far as there are any.
  std::vector<int> winners(int problem);

  std::string describe() const;
  const std::vector<std::string>& warnings() const { return warnings_; }
  /// The warnings, and the notes on files that it ignored.
  size_t complaints() const { return warnings_.size() + ignored_; }

 private:
  struct Parts;

  std::vector<std::string> warnings_;
  size_t ignored_ = 0;
  std::unique_ptr<Parts> parts_;
};

/// Of the sound kernels in the cache.
std::set<int> kernel_numbers();
/// "" unless it is sound.
fs::path kernel_file(int kernel);
/// 0 if a new context finds none.
int stored_version(int problem);

unsigned mode_of(const fs::path& path);
/// The bytes of the kernels that count towards the limit.
uint64_t capped_bytes();
std::set<fs::path> temporary_files();
bool has_damage();

/// Puts files that are not the cache's, but nearly named so, in both of its folders.
void add_foreign_files();
bool foreign_files_are_intact();

/// What the process has allocated and not freed.
size_t heap_bytes();

}  // namespace fp8rt::test
