#include "jit/search.hpp"

#include <algorithm>

#include "core/checksum.hpp"
#include "core/text.hpp"
#include "jit/files.hpp"
#include "jit/shared_library.hpp"

namespace fp8rt::jit {
namespace {

class Searcher {
 public:
  Searcher(const Sought& sought, Search& search) : sought_(sought), search_(search) {}

  /// `place` is the library, or a folder that holds it.
  void look_at(const std::string& place) {
    bool found = add_file(place);
    for (const int major : sought_.majors) {
      found = add_file(concat(place, '/', file_name(major))) || found;
    }
    if (!found && std::ranges::find(search_.tried, place) == search_.tried.end()) {
      search_.tried.push_back(place);
    }
  }

  void look_along(std::string_view places) {
    for (const std::string_view place : split(places, ':')) look_at(std::string(place));
  }

  /// Asking the loader would load 100 MB of compiler. Every format of its cache ends in a table of
  /// zero-terminated paths, which is all that is needed here.
  void look_in_loader_cache() {
    const std::string cache_path = "/etc/ld.so.cache";
    const File cache = File::open(cache_path);
    const std::string bytes = cache.read(0, cache.size()).value_or("");
    bool found = false;
    for (const int major : sought_.majors) {
      const std::string ending = concat('/', file_name(major), '\0');
      for (size_t at = bytes.find(ending); at != std::string::npos;
           at = bytes.find(ending, at + 1)) {
        const std::string path = &bytes[bytes.rfind('\0', at) + 1];
        found = (path.starts_with('/') && add_file(path)) || found;
      }
    }
    if (!found) search_.tried.push_back(cache_path);
  }

  void look_in_python_environment(const std::string& prefix) {
    if (prefix.empty()) return;
    const auto names = File::open(prefix + "/lib").names();
    if (!names) return;
    for (const std::string& name : *names) {
      if (name.starts_with("python3"))
        look_in_wheels(concat(prefix, "/lib/", name, "/site-packages"));
    }
    look_at(prefix + "/lib");
  }

  void look_beside_own_file() {
    const std::string own = own_file();
    if (own.empty()) return;
    look_at(parent_of(own));
    // Only inside an installed package: any other folder above ours may be open to strangers.
    for (const std::string_view packages : {"/site-packages/", "/dist-packages/"}) {
      const size_t at = own.rfind(packages);
      if (at != std::string::npos) look_in_wheels(own.substr(0, at + packages.size() - 1));
    }
  }

 private:
  std::string file_name(int major) const {
    return major == 0 ? std::string(sought_.stem) : concat(sought_.stem, '.', major);
  }

  int major_in_name(std::string_view path) const {
    const std::string name = concat(path.substr(path.rfind('/') + 1), '.');
    for (const int major : sought_.majors) {
      if (name.starts_with(file_name(major) + '.')) return major;
    }
    return 0;
  }

  bool add_file(const std::string& path) {
    const std::string real = real_path(path);
    const std::optional<struct stat> status = File::open(real).status();
    if (!status || !S_ISREG(status->st_mode)) return false;
    if (std::ranges::find(search_.files, real, &FoundFile::path) == search_.files.end()) {
      search_.files.push_back({real, std::max(major_in_name(real), major_in_name(path))});
    }
    return true;
  }

  void look_in_wheels(const std::string& site_packages) {
    for (const std::string& wheel : sought_.wheels) look_at(concat(site_packages, '/', wheel));
  }

  const Sought& sought_;
  Search& search_;
};

}  // namespace

Search search_for(const Sought& sought, std::string_view compiler_path) {
  Search search;
  Searcher searcher(sought, search);
  const std::string forced = environment(sought.variable);
  if (forced == "none") {
    search.tried.push_back(concat("nothing, because ", sought.variable, " is \"none\""));
    return search;
  }
  if (!forced.empty()) {
    search.forced = true;
    searcher.look_at(forced);
    return search;
  }
  searcher.look_along(compiler_path);
  searcher.look_along(environment("LD_LIBRARY_PATH"));
  searcher.look_in_loader_cache();
  for (const std::string& toolkit : sought.toolkits) searcher.look_at(toolkit);
  searcher.look_in_python_environment(environment("VIRTUAL_ENV"));
  searcher.look_in_python_environment(environment("CONDA_PREFIX"));
  searcher.look_beside_own_file();
  return search;
}

std::vector<std::string> toolkit_folders(std::initializer_list<const char*> variables,
                                         std::string_view usual_root, std::string_view folder) {
  std::vector<std::string> folders;
  for (const char* variable : variables) {
    const std::string root = environment(variable);
    if (!root.empty()) folders.push_back(concat(root, '/', folder));
  }
  folders.push_back(concat(usual_root, '/', folder));
  return folders;
}

std::string fingerprint(const std::string& path) {
  // The ends of an ELF file hold its build id, the size of every section and the address of every
  // exported function. The build id alone would not do, since NVRTC 12.1 has none.
  constexpr u64 kEndBytes = u64{64} << 10;
  const File file = File::open(path);
  const u64 size = file.size();
  const auto head = file.read(0, kEndBytes);
  const auto tail = file.read(size - std::min(size, kEndBytes), kEndBytes);
  return head && tail ? hex_digits(checksum(concat(size, ' ', *head, *tail))) : "";
}

}  // namespace fp8rt::jit
