#include "jit/cache.hpp"

#include "core/error.hpp"

namespace fp8rt::jit {
namespace {

constexpr u64 kDefaultLimitBytes = u64{1} << 30;

/// So that the cache stays where it is when the process changes its working folder.
std::string absolute(const std::string& path) {
  if (path.empty() || path.starts_with('/')) return path;
  const std::string here = real_path(".");
  return here.empty() ? path : concat(here, '/', path);
}

}  // namespace

Cache::Cache(const Settings& settings)
    : log_(settings.log),
      root_(absolute(cache_root(settings.cache_dir))),
      limit_bytes_(settings.cache_limit_bytes != 0 ? settings.cache_limit_bytes
                                                   : kDefaultLimitBytes),
      audience_(settings.bake_cache ? Audience::everyone : Audience::owner) {}

template <class Body>
bool Cache::tolerate(Body body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    if (audience_ == Audience::everyone) {
      fail(FP8RT_FILE_FAILED, "the cache cannot be baked: ", error.what());
    }
    warn_once(error.what());
    return false;
  }
}

template <class Body>
bool Cache::if_trusted(Part part, Body body) {
  return tolerate([&] {
    const std::optional<RecordFolder> folder = RecordFolder::open(root_, part);
    if (folder && !folder->distrust().empty()) fail(FP8RT_FILE_FAILED, folder->distrust());
    if (folder) body(*folder);
  });
}

std::optional<Record> Cache::find(Part part, const RecordKey& key, std::string_view compiler) {
  std::optional<Record> found;
  bool is_unread = false;
  const bool could_look = if_trusted(part, [&](const RecordFolder& folder) {
    const std::string name = folder.name_of(key, compiler);
    std::optional<Record> record = read(folder, name, &is_unread);
    if (!record || record->key != key || record->compiler != compiler) return;
    // What an earlier, ordinary run left here belongs in the baked cache too.
    if (audience_ == Audience::everyone && !folder.is_baked(name)) write(part, *record);
    found = std::move(record);
  });
  if (part == Part::tuning) {
    const std::scoped_lock lock(mutex_);
    unread_.erase(digest(key));
    if (is_unread || !could_look) unread_.insert(digest(key));
  }
  return found;
}

std::vector<std::string> Cache::compilers_of(Part part, const RecordKey& key) {
  std::vector<std::string> compilers;
  if_trusted(part, [&](const RecordFolder& folder) {
    for (const std::string& name : folder.names(key)) {
      std::optional<Record> record = read(folder, name);
      if (record && record->key == key) compilers.push_back(std::move(record->compiler));
    }
  });
  return compilers;
}

std::vector<Record> Cache::read_all(Part part) {
  std::vector<Record> records;
  if_trusted(part, [&](const RecordFolder& folder) {
    for (const std::string& name : folder.names()) {
      if (std::optional<Record> record = read(folder, name)) records.push_back(std::move(*record));
    }
  });
  return records;
}

void Cache::store(Part part, const Record& record) {
  tolerate([&] {
    if (const std::scoped_lock lock(mutex_); unread_.contains(digest(record.key))) {
      fail(FP8RT_FILE_FAILED, "the stored result for ", record.key.subject,
           " could not be read, and is kept");
    }
    write(part, record);
  });
}

std::string Cache::describe() const {
  if (root_.empty()) return "none, since FP8RT_CACHE_DIR, XDG_CACHE_HOME and HOME are not set";
  const auto count = [&](Part part) {
    const std::optional<RecordFolder> folder = RecordFolder::open(root_, part);
    if (folder && !folder->distrust().empty()) fail(FP8RT_FILE_FAILED, folder->distrust());
    return folder ? folder->names().size() : 0;
  };
  try {
    return concat(root_, " (kernels: ", count(Part::kernels),
                  ", tuning results: ", count(Part::tuning), ")");
  } catch (const Error& error) {
    return concat(root_, " is not used: ", error.what());
  }
}

void Cache::write(Part part, const Record& record) const {
  const RecordFolder folder = RecordFolder::create(root_, part, audience_);
  folder.sweep();
  folder.write(record, audience_, limit_bytes_);
}

std::optional<Record> Cache::read(const RecordFolder& folder, const std::string& name,
                                  bool* may_be_sound) const {
  std::optional<RecordFolder::Contents> contents = folder.read(name);
  if (!contents) return std::nullopt;
  if (contents->damage.empty()) return std::move(contents->record);
  if (may_be_sound != nullptr) *may_be_sound = contents->may_be_sound;
  log_->write(FP8RT_LOG_INFO, "ignoring ", folder.path_of(name), ": ", contents->damage);
  return std::nullopt;
}

void Cache::warn_once(std::string_view reason) {
  if (warned_.exchange(true)) return;
  log_->write(FP8RT_LOG_WARNING, "new kernels and tuning results stay in memory only: ", reason,
              "; set FP8RT_CACHE_DIR to a folder that only you can write to");
}

}  // namespace fp8rt::jit
