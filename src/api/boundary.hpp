// The rules of the C boundary: no exception leaves, and a struct is read or written only as far as
// its struct_size says.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"

// Everything else is compiled with hidden visibility.
#define FP8RT_EXPORT extern "C" __attribute__((visibility("default")))

namespace fp8rt::api {

/// Turns the exception in flight into a status and an error record.
fp8rt_status report_exception(const char* function, fp8rt_error* error) noexcept;

template <class Body>
fp8rt_status guard(const char* function, fp8rt_error* error, Body body) noexcept {
  try {
    body();
    return FP8RT_OK;
  } catch (...) {
    return report_exception(function, error);
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) invalid(name, " is NULL");
  return *pointer;
}

/// A struct's size in the release that brought it. One that grows gets a specialization.
template <class T>
constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<fp8rt_context_options> =
    offsetof(fp8rt_context_options, batch_invariant);
template <>
inline constexpr size_t kFirstSize<fp8rt_matmul_options> = offsetof(fp8rt_matmul_options, ends);
template <>
inline constexpr size_t kFirstSize<fp8rt_linear_options> =
    offsetof(fp8rt_linear_options, grad_y_transposed);
template <>
inline constexpr size_t kFirstSize<fp8rt_tensor_desc> = offsetof(fp8rt_tensor_desc, matrices);
template <>
inline constexpr size_t kFirstSize<fp8rt_quantize_options> = offsetof(fp8rt_quantize_options, ends);

void check_struct_size(const char* name, u32 given, size_t first, size_t known);

/// Invalid unless some release could have a struct of that size. To accept a shorter one would let
/// the size of a pointer pass, and drop the caller's options in silence.
template <class T>
void check_struct_size(const char* name, const T& given) {
  check_struct_size(name, given.struct_size, kFirstSize<T>, sizeof(T));
}

void check_zero_tail(const char* name, const void* given, size_t known, size_t size);

/// A copy in which what the caller's version lacks is zero. NULL gives all zeros.
template <class T>
T read_struct(const char* name, const T* given) {
  T copy{};
  if (given == nullptr) return copy;
  const u32 size = given->struct_size;
  if (size != sizeof(T)) {
    check_struct_size(name, *given);
    check_zero_tail(name, given, sizeof(T), size);
  }
  std::memcpy(&copy, given, std::min<size_t>(size, sizeof(T)));
  if constexpr (requires { copy.reserved; }) {
    if (copy.reserved != 0) invalid(name, "->reserved is ", copy.reserved, ", but must be 0");
  }
  return copy;
}

template <class T>
T read_required_struct(const char* name, const T* given) {
  return read_struct(name, &required(name, given));
}

/// Writes what both versions know, zeroes what only the caller's does, and keeps its struct_size.
template <class T>
void write_struct(const char* name, T* out, T value) {
  const u32 size = value.struct_size = required(name, out).struct_size;
  check_struct_size(name, *out);
  std::memset(out, 0, size);
  std::memcpy(out, &value, std::min<size_t>(size, sizeof(T)));
}

/// Copies as much as fits, and always ends with a zero.
void write_field(char* field, size_t capacity, std::string_view text);

/// The (buffer, capacity, size) convention. Returns whether there is a buffer to fill.
bool wants_bytes(u64 needed, const void* buffer, u64 capacity, u64* size);
void write_text(const std::string& text, char* buffer, u64 capacity, u64* size);
void write_lines(const std::vector<std::string>& lines, char* buffer, u64 capacity, u64* size);

inline std::string_view text_or_empty(const char* text) { return text != nullptr ? text : ""; }

}  // namespace fp8rt::api
