// Replacing a file in one step, and clearing up after writers that died.
//
// A writer holds a lock on its temporary file, which the system releases however the process ends.
#pragma once

#include <string>
#include <string_view>

#include "jit/folders.hpp"

namespace fp8rt::jit {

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
