#include "jit/files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <memory>
#include <system_error>

#include "core/error.hpp"

namespace fp8rt::jit {
namespace {

constexpr int kReadFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;

struct CloseListing {
  void operator()(DIR* listing) const { closedir(listing); }
};

}  // namespace

File::~File() {
  if (descriptor_ < 0) return;
  const int reason = errno;
  close(descriptor_);
  errno = reason;
}

File File::open(const std::string& path) {
  return File(retrying(::open, path.c_str(), kReadFlags));
}

File File::open_inside(const std::string& name) const {
  return File(retrying(openat, descriptor_, name.c_str(), kReadFlags));
}

std::optional<struct stat> File::status() const {
  struct stat status{};
  if (retrying(fstat, descriptor_, &status) != 0) return std::nullopt;
  return status;
}

u64 File::size() const {
  const std::optional<struct stat> known = status();
  return known ? static_cast<u64>(known->st_size) : 0;
}

std::optional<std::string> File::read(u64 offset, u64 bytes) const {
  std::string text(bytes, '\0');
  size_t done = 0;
  while (done < bytes) {
    const ssize_t count =
        pread(descriptor_, &text[done], bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) done += static_cast<size_t>(count);
  }
  text.resize(done);
  return text;
}

bool File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = retrying(::write, descriptor_, bytes.data(), bytes.size());
    if (count == 0) errno = ENOSPC;
    if (count <= 0) return false;
    bytes.remove_prefix(static_cast<size_t>(count));
  }
  return true;
}

std::optional<std::vector<std::string>> File::names() const {
  // The listing takes over its descriptor and moves its position, so it gets one of its own.
  File again = open_inside(".");
  if (!again) return std::nullopt;
  std::unique_ptr<DIR, CloseListing> listing;
  while (!listing) {
    listing.reset(fdopendir(again.descriptor_));
    if (!listing && errno != EINTR) return std::nullopt;
  }
  again.descriptor_ = -1;
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    if (const dirent* entry = readdir(listing.get())) {
      names.emplace_back(entry->d_name);
    } else if (errno == 0) {
      std::ranges::sort(names);
      return names;
    } else if (errno != EINTR) {
      return std::nullopt;
    }
  }
}

std::optional<struct stat> File::status_of(const std::string& name) const {
  struct stat status{};
  if (retrying(fstatat, descriptor_, name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) {
    return std::nullopt;
  }
  return status;
}

bool File::remove(const std::string& name) const {
  return retrying(unlinkat, descriptor_, name.c_str(), 0) == 0 || errno == ENOENT;
}

std::string real_path(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  return realpath(path.c_str(), resolved.data()) != nullptr ? resolved.data() : "";
}

std::string parent_of(std::string_view path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, std::max<size_t>(slash, 1)));
}

std::string last_error() { return std::generic_category().message(errno); }

void fail_on_file(const char* action, std::string_view path, int reason) {
  fail(FP8RT_FILE_FAILED, "cannot ", action, ' ', path, ": ",
       std::generic_category().message(reason));
}

std::string hex_digits(u64 value) {
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[(value >> shift) & 15];
  return digits;
}

}  // namespace fp8rt::jit
