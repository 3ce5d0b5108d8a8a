#include "jit/record_folder.hpp"

#include <algorithm>
#include <exception>
#include <tuple>

#include "core/checksum.hpp"
#include "core/error.hpp"

namespace fp8rt::jit {
namespace {

const char* folder_name(Part part) { return part == Part::kernels ? "kernels" : "tuning"; }
std::string_view extension(Part part) { return part == Part::kernels ? ".kernel" : ".tuning"; }

/// In `pattern`, each '#' stands for sixteen hexadecimal digits.
bool matches(std::string_view name, std::string_view pattern) {
  for (const char expected : pattern) {
    const size_t length = expected == '#' ? 16 : 1;
    const bool agrees = expected == '#' ? name.find_first_not_of("0123456789abcdef") >= length
                                        : name.starts_with(expected);
    if (!agrees || name.size() < length) return false;
    name.remove_prefix(length);
  }
  return name.empty();
}

bool is_record(std::string_view name, Part part) {
  return matches(name, concat("#-#", extension(part)));
}

bool is_temporary(std::string_view name, Part part) {
  return matches(name, concat("#-#", extension(part), ".#.tmp"));
}

bool has_baked_mode(const struct stat& status) {
  return (status.st_mode & (S_IROTH | S_IWOTH)) == S_IROTH;
}

}  // namespace

std::string cache_root(std::string_view chosen) {
  if (!chosen.empty()) return std::string(chosen);
  if (std::string root = environment("FP8RT_CACHE_DIR"); !root.empty()) return root;
  // The XDG specification says to ignore a relative path.
  const std::string caches = environment("XDG_CACHE_HOME");
  if (caches.starts_with('/')) return caches + "/fp8rt";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/fp8rt";
}

RecordFolder::RecordFolder(const std::string& root, Part part, const File& root_folder, File folder)
    : part_(part),
      path_(concat(root, '/', folder_name(part))),
      folder_(std::move(folder)),
      distrust_(distrust_of(root_folder, root)) {
  if (distrust_.empty()) distrust_ = distrust_of(folder_, path_);
}

std::optional<RecordFolder> RecordFolder::open(const std::string& root, Part part) {
  const File root_folder = checked_folder(File::open(root), root);
  if (!root_folder) return std::nullopt;
  const std::string path = concat(root, '/', folder_name(part));
  File folder = checked_folder(root_folder.open_inside(folder_name(part)), path);
  if (!folder) return std::nullopt;
  return RecordFolder(root, part, root_folder, std::move(folder));
}

RecordFolder RecordFolder::create(const std::string& root, Part part, Audience audience) {
  if (root.empty()) {
    fail(FP8RT_FILE_FAILED, "none of FP8RT_CACHE_DIR, XDG_CACHE_HOME and HOME is set");
  }
  prepare_for_writing(root, audience);
  prepare_for_writing(concat(root, '/', folder_name(part)), audience);
  std::optional<RecordFolder> folder = open(root, part);
  if (!folder) fail(FP8RT_FILE_FAILED, root, " was removed");
  return std::move(*folder);
}

std::string RecordFolder::path_of(std::string_view name) const { return concat(path_, '/', name); }

std::string RecordFolder::name_of(const RecordKey& key, std::string_view compiler) const {
  return concat(hex_digits(digest(key)), '-', hex_digits(checksum(compiler)), extension(part_));
}

std::vector<std::string> RecordFolder::names() const {
  std::vector<std::string> found = all_names();
  std::erase_if(found, [&](const std::string& name) { return !is_record(name, part_); });
  return found;
}

std::vector<std::string> RecordFolder::names(const RecordKey& key) const {
  const std::string prefix = hex_digits(digest(key));
  std::vector<std::string> found = names();
  std::erase_if(found, [&](const std::string& name) { return !name.starts_with(prefix); });
  return found;
}

std::optional<RecordFolder::Contents> RecordFolder::read(const std::string& name) const {
  const File file = folder_.open_inside(name);
  if (!file && errno == ENOENT) return std::nullopt;
  const auto unreadable = [](const char* action, u64 size) {
    const bool is_link = errno == ELOOP;
    return Contents{{{}, concat("it cannot be ", action, ": ", last_error())}, size, !is_link};
  };
  if (!file) return unreadable("opened", 0);
  const std::optional<struct stat> status = file.status();
  if (!status) return unreadable("examined", 0);
  const auto size = static_cast<u64>(status->st_size);
  const auto damaged = [&](std::string damage) { return Contents{{{}, std::move(damage)}, size}; };
  if (!S_ISREG(status->st_mode)) return damaged("it is not a file");
  if (size > Record::kMaxBytes) return damaged("it is too large to be a record");
  if (std::string reason = distrust_of(*status, "it"); !reason.empty()) return damaged(reason);

  const std::optional<std::string> bytes = file.read(0, size);
  if (!bytes) return unreadable("read", size);
  Contents contents{decode(*bytes), size};
  if (contents.damage.empty() && name != name_of(contents.record.key, contents.record.compiler)) {
    return damaged("it has another record's name");
  }
  return contents;
}

void RecordFolder::write(const Record& record, Audience audience, u64 limit_bytes) const {
  const std::string name = name_of(record.key, record.compiler);
  const std::string bytes = encode(record);
  if (is_baked(name)) audience = Audience::everyone;
  const bool is_capped = part_ == Part::kernels && audience == Audience::owner;
  if (is_capped && bytes.size() > limit_bytes) return;
  if (!is_allowed_size(bytes.size())) fail_on_file("write", path_of(name), EFBIG);
  // Before, so that the limit holds if the process dies. After, for what others wrote meanwhile.
  if (is_capped) trim(limit_bytes - bytes.size());
  const Durability durability = is_capped ? Durability::disposable : Durability::lasting;
  if (const int reason = replace_file(folder_, name, bytes, audience, durability)) {
    fail_on_file("write", path_of(name), reason);
  }
  if (is_capped) trim(limit_bytes);
}

bool RecordFolder::is_baked(const std::string& name) const {
  const auto status = status_of(name);
  return status && has_baked_mode(*status);
}

void RecordFolder::trim(u64 limit_bytes) const {
  struct Candidate {
    /// One that could never fit leaves first, so that it costs no other its place.
    std::tuple<bool, i64, i64> turn;
    u64 bytes;
    std::string name;
  };
  std::vector<Candidate> candidates;
  u64 total = 0;
  for (std::string& name : names()) {
    const auto status = status_of(name);
    if (!status || has_baked_mode(*status)) continue;
    const auto bytes = static_cast<u64>(status->st_size);
    candidates.push_back({{bytes <= limit_bytes, status->st_mtim.tv_sec, status->st_mtim.tv_nsec},
                          bytes,
                          std::move(name)});
    total += bytes;
  }
  std::ranges::sort(candidates, {}, &Candidate::turn);
  std::exception_ptr failure;
  for (const Candidate& next : candidates) {
    if (total <= limit_bytes) break;
    try {
      remove(next.name);
      total -= next.bytes;
    } catch (const Error&) {
      failure = std::current_exception();  // Another user's, say. A younger one may make the room.
    }
  }
  if (failure && total > limit_bytes) std::rethrow_exception(failure);
}

void RecordFolder::sweep() const {
  for (const std::string& name : all_names()) {
    if (is_temporary(name, part_)) remove_if_abandoned(folder_, name);
  }
}

void RecordFolder::clear() const {
  for (const std::string& name : names()) remove(name);
  sweep();
}

std::vector<std::string> RecordFolder::all_names() const {
  std::optional<std::vector<std::string>> found = folder_.names();
  if (!found) fail_on_file("list", path_);
  return std::move(*found);
}

std::optional<struct stat> RecordFolder::status_of(const std::string& name) const {
  const std::optional<struct stat> status = folder_.status_of(name);
  if (const int reason = errno; !status && reason != ENOENT) {
    fail_on_file("examine", path_of(name), reason);
  }
  return status && S_ISREG(status->st_mode) ? status : std::nullopt;
}

// A folder under a record's name is not ours to empty.
void RecordFolder::remove(const std::string& name) const {
  if (folder_.remove(name)) return;
  if (const int reason = errno; reason != EISDIR) fail_on_file("delete", path_of(name), reason);
}

}  // namespace fp8rt::jit
