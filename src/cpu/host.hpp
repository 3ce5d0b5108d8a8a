// What the back end asks of the operating system: memory, the machine's description, and word of a
// fork, in whose child only the forking thread exists.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "common/types.h"
#include "core/matrix.hpp"

namespace fp8rt::cpu {

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Address address_of(const void* data) { return reinterpret_cast<Address>(data); }

/// Uninitialized memory, aligned to Backend::kAlignment.
Address allocate_memory(u64 bytes);
void release_memory(Address address) noexcept;

/// Keeps an allocation past its `release_memory`, for as long as the result lives.
std::shared_ptr<const void> share_memory(Address address);

/// The cores in the calling thread's affinity mask, held to the process's cgroup quota.
int usable_cores();

std::string processor_name();

u64 physical_memory_bytes();

/// Whether every page of `extent` is mapped into this process.
bool is_mapped(Extent extent);

/// Differs between a process and each of its ancestors.
u64 fork_generation();

/// A mutex that `fork` waits for, so that no child inherits it locked. Hold it briefly.
std::mutex& fork_safe_mutex();

}  // namespace fp8rt::cpu
