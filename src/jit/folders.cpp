#include "jit/folders.hpp"

#include <unistd.h>

#include "core/error.hpp"
#include "jit/shared_library.hpp"

namespace fp8rt::jit {
namespace {

/// Root and the owner of fp8rt's own file can already make this process run any code.
bool is_trusted_user(uid_t user) {
  if (user == geteuid() || user == 0) return true;
  struct stat library{};
  return stat(own_file().c_str(), &library) == 0 && library.st_uid == user;
}

struct stat status_of_folder(const File& folder, const std::string& path) {
  const std::optional<struct stat> status = folder.status();
  if (!status) fail_on_file("examine", path);
  return *status;
}

// NOLINTNEXTLINE(misc-no-recursion): it goes as deep as the path.
void make_folders(const std::string& path, Audience audience) {
  const mode_t mode = audience == Audience::everyone ? 0755 : 0700;
  int result = retrying(mkdir, path.c_str(), mode);
  if (result != 0 && errno == ENOENT && parent_of(path) != path) {
    make_folders(parent_of(path), audience);
    result = retrying(mkdir, path.c_str(), mode);
  }
  if (result != 0 && errno != EEXIST) fail_on_file("create", path);
  // A strict umask must not hide a baked cache, now or when the next try finds the folder made.
  if (result == 0 && audience == Audience::everyone && retrying(chmod, path.c_str(), mode) != 0) {
    const int reason = errno;
    rmdir(path.c_str());
    fail_on_file("let others read", path, reason);
  }
}

}  // namespace

// Members of a folder's group gain nothing by writing to it: what they add is theirs, and each file
// is checked too.
std::string distrust_of(const struct stat& status, std::string_view what) {
  if ((status.st_mode & S_IWOTH) != 0) return concat("anyone can write to ", what);
  if (!is_trusted_user(status.st_uid)) return concat(what, " belongs to user ", status.st_uid);
  return "";
}

std::string distrust_of(const File& folder, const std::string& path) {
  return distrust_of(status_of_folder(folder, path), path);
}

File checked_folder(File folder, const std::string& path) {
  if (!folder && errno != ENOENT) fail_on_file("open", path);
  if (folder && !S_ISDIR(status_of_folder(folder, path).st_mode)) {
    fail(FP8RT_FILE_FAILED, path, " is not a folder");
  }
  return folder;
}

void prepare_for_writing(const std::string& path, Audience audience) {
  make_folders(path, audience);
  const File folder = checked_folder(File::open(path), path);
  if (!folder) fail(FP8RT_FILE_FAILED, path, " leads nowhere");
  const struct stat status = status_of_folder(folder, path);
  if (const std::string reason = distrust_of(status, path); !reason.empty()) {
    fail(FP8RT_FILE_FAILED, reason);
  }
  constexpr mode_t kOthersRead = 0055;
  if (audience == Audience::everyone && (status.st_mode & kOthersRead) != kOthersRead &&
      retrying(fchmod, folder.descriptor(), (status.st_mode & 07777) | kOthersRead) != 0) {
    fail_on_file("let others read", path);
  }
}

}  // namespace fp8rt::jit
