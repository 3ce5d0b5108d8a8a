// One part of the cache on disk: which files are ours, and which of them stay.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fp8rt.h"
#include "jit/folders.hpp"
#include "jit/record.hpp"

namespace fp8rt::jit {

enum class Part : i32 { kernels = FP8RT_CACHE_KERNELS, tuning = FP8RT_CACHE_TUNING };

/// `chosen`, or else the default; "" if the environment names no place for one.
std::string cache_root(std::string_view chosen);

/// The folder is held open, so what was checked is what is used. Failures are FP8RT_FILE_FAILED.
class RecordFolder {
 public:
  struct Contents : Decoded {
    u64 bytes = 0;
    bool may_be_sound = false;  ///< The damage is only that it could not be read.
  };

  /// Nothing if the folder does not exist.
  static std::optional<RecordFolder> open(const std::string& root, Part part);
  /// Makes what is missing, and fails unless the folder can be trusted.
  static RecordFolder create(const std::string& root, Part part, Audience audience);

  /// Why someone else could have put code here, or "".
  const std::string& distrust() const { return distrust_; }

  std::string path_of(std::string_view name) const;
  std::string name_of(const RecordKey& key, std::string_view compiler) const;
  /// The names of all records, or of those of one key from any compiler.
  std::vector<std::string> names() const;
  std::vector<std::string> names(const RecordKey& key) const;

  /// Nothing if there is no such file. One that cannot be read or trusted counts as damaged.
  std::optional<Contents> read(const std::string& name) const;
  /// A baked file is replaced by a baked one. Kernels that are not baked are kept within the limit
  /// by deleting the oldest, and one that exceeds it alone is not written.
  void write(const Record& record, Audience audience, u64 limit_bytes) const;
  /// Whether every user can read the file, which is what marks it as baked.
  bool is_baked(const std::string& name) const;

  /// Deletes the temporary files of writers that died.
  void sweep() const;
  void clear() const;

 private:
  RecordFolder(const std::string& root, Part part, const File& root_folder, File folder);

  std::vector<std::string> all_names() const;
  /// Nothing unless it is a plain file.
  std::optional<struct stat> status_of(const std::string& name) const;
  void remove(const std::string& name) const;
  void trim(u64 limit_bytes) const;

  Part part_;
  std::string path_;
  File folder_;
  std::string distrust_;
};

}  // namespace fp8rt::jit
