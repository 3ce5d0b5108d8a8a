#include "api/boundary.hpp"

#include <array>
#include <cstddef>
#include <new>
#include <span>

namespace fp8rt::api {
namespace {

static_assert(sizeof(void*) == 8, "the ABI's structs have no padding only with 64-bit pointers");

// No struct will grow this long, so a larger size is an uninitialized one.
constexpr u32 kLongestStruct = 4096;

// Allocates nothing, so that it can report a lack of memory.
fp8rt_status report(const char* function, fp8rt_status status, std::string_view message,
                    fp8rt_error* error) noexcept {
  constexpr size_t kHeader = offsetof(fp8rt_error, message);
  if (error == nullptr || error->struct_size < kHeader) return status;
  error->status = status;
  std::span<char> room(error->message,
                       std::min(error->struct_size - kHeader, sizeof error->message));
  for (const std::string_view piece : {std::string_view(function), {": "}, message}) {
    if (room.empty()) break;
    write_field(room.data(), room.size(), piece);
    room = room.subspan(std::min(piece.size(), room.size()));
  }
  return status;
}

}  // namespace

fp8rt_status report_exception(const char* function, fp8rt_error* error) noexcept {
  try {
    throw;
  } catch (const Error& failure) {
    return report(function, failure.status(), failure.what(), error);
  } catch (const std::bad_alloc&) {
    return report(function, FP8RT_OUT_OF_MEMORY, "the host is out of memory", error);
  } catch (const std::exception& failure) {
    return report(function, FP8RT_INTERNAL, failure.what(), error);
  } catch (...) {
    return report(function, FP8RT_INTERNAL, "a callback threw an exception", error);
  }
}

void check_struct_size(const char* name, u32 given, size_t first, size_t known) {
  if (given < first || given > kLongestStruct || given % sizeof(u32) != 0) {
    invalid(name, "->struct_size is ", given, ", but must be the struct's sizeof, ", known);
  }
}

void check_zero_tail(const char* name, const void* given, size_t known, size_t size) {
  const std::string_view bytes(static_cast<const char*>(given), size);
  const size_t set = bytes.find_first_not_of('\0', known);
  if (set != std::string_view::npos) {
    unsupported(name, " has struct_size ", size, " and sets byte ", set, ", but this fp8rt knows ",
                "only the first ", known, "; leave the rest zero, or use a newer library");
  }
}

void write_field(char* field, size_t capacity, std::string_view text) {
  field[text.copy(field, capacity - 1)] = '\0';
}

bool wants_bytes(u64 needed, const void* buffer, u64 capacity, u64* size) {
  if (buffer == nullptr && size == nullptr) invalid("buffer and size are both NULL");
  if (size != nullptr) *size = needed;
  if (buffer != nullptr && capacity < needed) {
    invalid("capacity is ", capacity, ", but the buffer must hold ", needed, " bytes");
  }
  return buffer != nullptr;
}

void write_text(const std::string& text, char* buffer, u64 capacity, u64* size) {
  if (wants_bytes(text.size() + 1, buffer, capacity, size)) write_field(buffer, capacity, text);
}

void write_lines(const std::vector<std::string>& lines, char* buffer, u64 capacity, u64* size) {
  std::string text;
  for (const std::string& line : lines) text += line + '\n';
  write_text(text, buffer, capacity, size);
}

}  // namespace fp8rt::api

FP8RT_EXPORT int32_t fp8rt_version(void) {
  return FP8RT_VERSION_MAJOR * 10000 + FP8RT_VERSION_MINOR * 100 + FP8RT_VERSION_PATCH;
}

FP8RT_EXPORT const char* fp8rt_status_name(fp8rt_status status) {
  constexpr std::array kNames{"ok",          "invalid",        "unsupported",   "out of memory",
                              "unavailable", "compile failed", "device failed", "file failed",
                              "cancelled",   "internal"};
  return status >= 0 && status <= FP8RT_INTERNAL ? kNames[static_cast<size_t>(status)] : "unknown";
}
