#include "jit/replace.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <ctime>

#include "core/checksum.hpp"
#include "core/text.hpp"

namespace fp8rt::jit {
namespace {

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
