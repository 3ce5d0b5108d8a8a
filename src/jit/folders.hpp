// Making the cache's folders, and whom to trust with them.
#pragma once

#include <string>
#include <string_view>

#include "jit/files.hpp"

namespace fp8rt::jit {

enum class Audience : u8 { owner, everyone };

/// Why someone else could have put code in a file or folder, or "". `what` names it.
std::string distrust_of(const struct stat& status, std::string_view what);
std::string distrust_of(const File& folder, const std::string& path);

/// Takes the outcome of opening `path`. Not open if there is no such folder.
File checked_folder(File folder, const std::string& path);

/// Makes what is missing, and fails unless the folder can be trusted.
void prepare_for_writing(const std::string& path, Audience audience);

}  // namespace fp8rt::jit
