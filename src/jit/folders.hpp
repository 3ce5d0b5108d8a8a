// Making the cache's folders, whom to trust with them, and replacing a file in one step.
//
// A writer holds a lock on its temporary file, which the system releases however the process ends.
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

enum class Durability : u8 {
  /// A power cut may leave a part of the file, which its checksum turns into a miss.
  disposable,
  lasting
};

/// Ask first, since writing past `ulimit -f` would end the process with SIGXFSZ.
bool is_allowed_size(u64 bytes);

/// Others see the old file or the new one, and never a part of it. Gives 0 or an errno.
int replace_file(const File& folder, const std::string& name, std::string_view bytes,
                 Audience audience, Durability durability);

/// Deletes a temporary file of `replace_file`, unless its writer is still at work.
void remove_if_abandoned(const File& folder, const std::string& temporary);

}  // namespace fp8rt::jit
