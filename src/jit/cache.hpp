// A context's view of the cache on disk, for kernels and for tuning results. Thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/settings.hpp"
#include "jit/record_folder.hpp"

namespace fp8rt::jit {

/// Trouble with the folder costs one warning and never fails a call, except while baking, whose
/// whole purpose is the files.
class Cache {
 public:
  explicit Cache(const Settings& settings);

  /// A damaged record is a miss.
  std::optional<Record> find(Part part, const RecordKey& key, std::string_view compiler = "");
  /// Those for which there is a sound record of that key.
  std::vector<std::string> compilers_of(Part part, const RecordKey& key);
  /// Every sound record of a part.
  std::vector<Record> read_all(Part part);

  /// Replaces the record of the same key and compiler. Only kernels are ever trimmed. A tuning
  /// result that the last `find` could not read stays, since it may be the better one.
  void store(Part part, const Record& record);

  /// A line for people: where it is, and what it holds or why it is not used.
  std::string describe() const;

 private:
  /// These two return whether nothing failed.
  template <class Body>
  bool tolerate(Body body);
  template <class Body>
  bool if_trusted(Part part, Body body);
  void write(Part part, const Record& record) const;
  std::optional<Record> read(const RecordFolder& folder, const std::string& name,
                             bool* may_be_sound = nullptr) const;
  void warn_once(std::string_view reason);

  std::shared_ptr<const Log> log_;
  std::string root_;
  u64 limit_bytes_;
  Audience audience_;
  std::atomic<bool> warned_ = false;
  std::mutex mutex_;
  std::set<u64> unread_;  ///< The digests of those tuning results.
};

}  // namespace fp8rt::jit
