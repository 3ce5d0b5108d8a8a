#pragma once

#include <csetjmp>
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "fp8rt.hpp"
#include "suites.hpp"

// Last, because it defines macros named `fail` and `skip`.
extern "C" {
#include <cmocka.h>
}

using namespace fp8rt;

using Floats = std::vector<float>;

/// An exception may not unwind through CMocka, which is C.
template <void (*Test)()>
void guarded(void**) {
  try {
    Test();
    return;
  } catch (const std::exception& error) {
    print_error("unexpected exception: %s\n", error.what());
  }
  fail();
}

#define TEST(function) \
  CMUnitTest { #function, guarded<function>, nullptr, nullptr, nullptr }

/// "status: message" of the Error that `call` throws.
template <class Call>
std::string refusal_of(Call call) {
  try {
    static_cast<void>(call());
  } catch (const Error& error) {
    return std::string(status_name(error.status())) + ": " + error.what();
  }
  return "nothing was thrown";
}

inline bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

#define assert_refused(expression, words)                                     \
  do {                                                                        \
    const std::string refusal = refusal_of([&] { return expression; });       \
    if (!has(refusal, words)) fail_msg("wrong refusal: %s", refusal.c_str()); \
  } while (false)

inline std::string read_file(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "rb");
  if (!file) throw std::runtime_error("cannot open " + path);
  std::string contents;
  char piece[4096];
  while (const std::size_t size = std::fread(piece, 1, sizeof piece, file)) {
    contents.append(piece, size);
  }
  std::fclose(file);
  return contents;
}

/// Shared, so that a GPU compiles each kernel once.
inline const Context& device() {
  static const Context context;
  return context;
}

inline Tensor floats(std::int64_t rows, std::int64_t cols, const Floats& values = {}) {
  Tensor tensor(device(), {.rows = rows, .cols = cols});
  if (!values.empty()) tensor.upload(values);
  return tensor;
}

inline Tensor fp8(std::int64_t rows, std::int64_t cols, Block block = Block::tensor) {
  return Tensor(device(), {.dtype = DType::e4m3fn, .rows = rows, .cols = cols, .block = block});
}

inline bool holds(const Tensor& tensor, const Floats& expected, const Run& run = {}) {
  const Floats actual = tensor.to_vector<float>(run);
  if (actual == expected) return true;
  for (const float value : actual) print_error("%g ", static_cast<double>(value));
  return false;
}
