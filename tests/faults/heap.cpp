// The program's operator new, which counts and fails.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "fault.hpp"

namespace fp8rt::test {
namespace {

/// Lies just before the memory that is handed out.
struct Header {
  void* block;
  bool is_counted;
};

std::atomic<int64_t> live = 0;

void* try_to_allocate(size_t bytes, std::align_val_t wanted, const void* caller) {
  const bool is_counted = !Aside::is_active();
  if (is_counted && strike(Source::heap, caller) != nullptr) return nullptr;
  const size_t alignment = std::max(static_cast<size_t>(wanted), sizeof(Header));
  void* block = nullptr;
  if (posix_memalign(&block, alignment, alignment + bytes) != 0) return nullptr;
  void* memory = static_cast<char*>(block) + alignment;
  static_cast<Header*>(memory)[-1] = {block, is_counted};
  live += is_counted ? 1 : 0;
  return memory;
}

void* allocate(size_t bytes, std::align_val_t alignment, const void* caller) {
  void* memory = try_to_allocate(bytes, alignment, caller);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void release(void* memory) {
  if (memory == nullptr) return;
  const Header header = static_cast<Header*>(memory)[-1];
  live -= header.is_counted ? 1 : 0;
  std::free(header.block);
}

}  // namespace

int64_t live_allocations() { return live; }

}  // namespace fp8rt::test

using fp8rt::test::allocate;
using fp8rt::test::release;

// NOLINTBEGIN(readability-named-parameter,readability-inconsistent-declaration-parameter-name)
void* operator new(size_t bytes) { return allocate(bytes, {}, __builtin_return_address(0)); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, alignment, __builtin_return_address(0));
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return fp8rt::test::try_to_allocate(bytes, {}, __builtin_return_address(0));
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, size_t) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { release(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { release(memory); }
// NOLINTEND(readability-named-parameter,readability-inconsistent-declaration-parameter-name)
