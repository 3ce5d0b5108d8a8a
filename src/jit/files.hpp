// The POSIX file calls that the cache and the search for a compiler share.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/types.h"

namespace fp8rt::jit {

/// Makes a system call again for as long as signals interrupt it.
template <class Function, class... Arguments>
auto retrying(Function* function, Arguments... arguments) {
  auto result = function(arguments...);
  while (result == -1 && errno == EINTR) result = function(arguments...);
  return result;
}

/// An open file or folder. A call that fails leaves its reason in errno.
class File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  /// Opens for reading, without waiting on a pipe.
  static File open(const std::string& path);
  File open_inside(const std::string& name) const;

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  std::optional<struct stat> status() const;
  /// 0 on failure.
  u64 size() const;
  /// Fewer bytes than asked for only at the end of the file.
  std::optional<std::string> read(u64 offset, u64 bytes) const;
  bool write(std::string_view bytes) const;

  /// The names in a folder, sorted.
  std::optional<std::vector<std::string>> names() const;
  /// Of a name in a folder. A symbolic link is not followed.
  std::optional<struct stat> status_of(const std::string& name) const;
  /// It succeeds if there is no such name.
  bool remove(const std::string& name) const;

 private:
  int descriptor_;
};

/// Without symbolic links; "" if there is no such file.
std::string real_path(const std::string& path);
std::string parent_of(std::string_view path);

/// errno, in words.
std::string last_error();
/// FP8RT_FILE_FAILED, with "cannot ACTION PATH: REASON".
[[noreturn]] void fail_on_file(const char* action, std::string_view path, int reason = errno);

/// Sixteen hexadecimal digits.
std::string hex_digits(u64 value);

}  // namespace fp8rt::jit
