#include "file_calls.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace fp8rt::test {
namespace {

const Intercept::Hook* current_hook = nullptr;
bool has_unflushed_bytes = false;

int ask(Call call) {
  const Intercept::Hook* hook = std::exchange(current_hook, nullptr);
  if (hook == nullptr) return kProceed;
  const int answer = (*hook)(call);
  current_hook = hook;
  if (answer > 0) errno = answer;
  return answer;
}

bool fails(Call call) { return ask(call) > 0; }

/// Does to a written file what the answer to its close or sync means.
void settle(int descriptor, int answer) {
  if (!has_unflushed_bytes || answer == EINTR || answer == EINVAL) return;
  has_unflushed_bytes = false;
  if (answer > 0 && ftruncate(descriptor, 0) != 0) std::abort();
}

}  // namespace

Intercept::Intercept(Hook hook) : hook_(std::move(hook)) {
  current_hook = &hook_;
  has_unflushed_bytes = false;
}

Intercept::~Intercept() {
  current_hook = nullptr;
  has_unflushed_bytes = false;
}

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses,misc-use-internal-linkage,modernize-avoid-variadic-functions,readability-identifier-naming)
// The linker chooses these names, and the C library these signatures.
#define WRAP(name, ...)                    \
  extern "C" decltype(name) __real_##name; \
  extern "C" auto __wrap_##name(__VA_ARGS__)

WRAP(open, const char* path, int flags, mode_t mode) {
  const bool creates = (flags & O_CREAT) != 0;
  if (fails(creates ? Call::create : Call::open)) return -1;
  return __real_open(path, flags, creates ? mode : 0);
}

WRAP(openat, int folder, const char* name, int flags, mode_t mode) {
  const bool creates = (flags & O_CREAT) != 0;
  if (fails(creates ? Call::create : Call::open)) return -1;
  return __real_openat(folder, name, flags, creates ? mode : 0);
}

WRAP(pread, int descriptor, void* bytes, size_t count, off_t offset)->ssize_t {
  const int answer = ask(Call::read);
  if (answer > 0) return -1;
  return __real_pread(descriptor, bytes, answer == kHalf ? (count + 1) / 2 : count, offset);
}

WRAP(write, int descriptor, const void* bytes, size_t count)->ssize_t {
  const int answer = ask(Call::write);
  if (answer > 0) return -1;
  if (answer == kNothing) return 0;
  if (current_hook != nullptr) has_unflushed_bytes = true;
  return __real_write(descriptor, bytes, answer == kHalf ? (count + 1) / 2 : count);
}

WRAP(close, int descriptor) {
  const int answer = ask(Call::close);
  settle(descriptor, answer);
  // Linux frees the descriptor even when it reports a failure.
  const int result = __real_close(descriptor);
  return answer > 0 ? -1 : result;
}

WRAP(fsync, int descriptor) {
  const int answer = ask(Call::sync);
  settle(descriptor, answer);
  if (answer > 0) return -1;
  return answer == kNothing ? 0 : __real_fsync(descriptor);
}

WRAP(fcntl, int descriptor, int command, long argument) {
  return fails(Call::duplicate) ? -1 : __real_fcntl(descriptor, command, argument);
}

extern "C" int __real_flock(int descriptor, int operation);
extern "C" int __wrap_flock(int descriptor, int operation) {
  return fails(Call::lock) ? -1 : __real_flock(descriptor, operation);
}

WRAP(renameat, int from_folder, const char* from, int to_folder, const char* to) {
  return fails(Call::rename) ? -1 : __real_renameat(from_folder, from, to_folder, to);
}

WRAP(mkdir, const char* path, mode_t mode) {
  return fails(Call::mkdir) ? -1 : __real_mkdir(path, mode);
}

WRAP(fstat, int descriptor, struct stat* status) {
  return fails(Call::stat) ? -1 : __real_fstat(descriptor, status);
}

WRAP(fstatat, int folder, const char* name, struct stat* status, int flags) {
  return fails(Call::stat) ? -1 : __real_fstatat(folder, name, status, flags);
}

WRAP(chmod, const char* path, mode_t mode) {
  return fails(Call::chmod) ? -1 : __real_chmod(path, mode);
}

WRAP(fchmod, int descriptor, mode_t mode) {
  return fails(Call::chmod) ? -1 : __real_fchmod(descriptor, mode);
}

WRAP(unlinkat, int folder, const char* name, int flags) {
  return fails(Call::unlink) ? -1 : __real_unlinkat(folder, name, flags);
}

WRAP(fdopendir, int descriptor) {
  return fails(Call::list) ? nullptr : __real_fdopendir(descriptor);
}

WRAP(readdir, DIR* listing) { return fails(Call::list) ? nullptr : __real_readdir(listing); }
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses,misc-use-internal-linkage,modernize-avoid-variadic-functions,readability-identifier-naming)

}  // namespace fp8rt::test
