// Finds a compiler's files without loading them. docs/cache.md lists the places.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fp8rt::jit {

/// What a vendor's library is called, and where its installers put it.
struct Sought {
  const char* variable;               ///< Names the only place to look, or is "none".
  std::string_view stem;              ///< "libnvrtc.so".
  std::span<const int> majors;        ///< Best first. 0 stands for the bare stem.
  std::vector<std::string> toolkits;  ///< Folders.
  std::vector<std::string> wheels;    ///< Folders below site-packages.
};

struct FoundFile {
  std::string path;  ///< Without symbolic links, so that the libraries it needs lie beside it.
  int major = 0;     ///< From its name; 0 if that does not tell.
};

struct Search {
  std::vector<FoundFile> files;    ///< Best first.
  std::vector<std::string> tried;  ///< Where there was none.
  bool forced = false;             ///< The variable names a place, so no other was searched.
};

Search search_for(const Sought& sought, std::string_view compiler_path);

/// `folder` under each of those environment variables that is set, and then under `usual_root`.
std::vector<std::string> toolkit_folders(std::initializer_list<const char*> variables,
                                         std::string_view usual_root, std::string_view folder);

/// Tells one build of a library from another by reading little of it; "" if it cannot be read.
std::string fingerprint(const std::string& path);

}  // namespace fp8rt::jit
