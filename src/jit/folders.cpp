#include "jit/folders.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <ctime>

#include "core/checksum.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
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

/// For file systems without locks, and for a lock that a forked child has inherited.
constexpr time_t kStaleSeconds = 3600;
constexpr int kAttempts = 8;

/// Containers that share a folder may share process numbers too, hence the clock.
std::string temporary_name(std::string_view name) {
  static std::atomic<u64> count;
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return concat(name, '.', hex_digits(checksum(concat(getpid(), ' ', now, ' ', ++count))), ".tmp");
}

/// Some file systems have no fsync.
bool make_lasting(const File& file) {
  return retrying(fsync, file.descriptor()) == 0 || errno == EINVAL;
}

/// NFS reports a failed write at a close. Closing a duplicate hears of it and keeps the lock.
bool flush(const File& file) {
  const int duplicate = retrying(fcntl, file.descriptor(), F_DUPFD_CLOEXEC, 0L);
  return duplicate >= 0 && (close(duplicate) == 0 || errno == EINTR);
}

int try_to_replace(const File& folder, const std::string& name, std::string_view bytes,
                   Audience audience, Durability durability) {
  const std::string temporary = temporary_name(name);
  const int at = folder.descriptor();
  const File file(
      retrying(openat, at, temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return errno;
  retrying(flock, file.descriptor(), LOCK_EX | LOCK_NB);
  const bool lasts = durability == Durability::lasting;
  if (file.write(bytes) &&
      (audience == Audience::owner || retrying(fchmod, file.descriptor(), 0644) == 0) &&
      (!lasts || make_lasting(file)) && flush(file) &&
      retrying(renameat, at, temporary.c_str(), at, name.c_str()) == 0) {
    return !lasts || make_lasting(folder) ? 0 : errno;
  }
  const int reason = errno;
  folder.remove(temporary);
  return reason;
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

bool is_allowed_size(u64 bytes) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur;
}

int replace_file(const File& folder, const std::string& name, std::string_view bytes,
                 Audience audience, Durability durability) {
  // Until it has its lock a writer looks dead, and another process may delete its file.
  int result = ENOENT;
  for (int attempt = 0; attempt < kAttempts && result == ENOENT; ++attempt) {
    result = try_to_replace(folder, name, bytes, audience, durability);
  }
  return result;
}

void remove_if_abandoned(const File& folder, const std::string& temporary) {
  const std::optional<struct stat> status = folder.status_of(temporary);
  if (!status || !S_ISREG(status->st_mode)) return;
  const File file = folder.open_inside(temporary);
  const bool is_unlocked = file && retrying(flock, file.descriptor(), LOCK_SH | LOCK_NB) == 0;
  if (is_unlocked || std::time(nullptr) - status->st_mtim.tv_sec > kStaleSeconds) {
    folder.remove(temporary);
  }
}

}  // namespace fp8rt::jit
