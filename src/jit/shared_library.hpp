// Vendors' libraries, opened at run time.
#pragma once

#include <string>

namespace fp8rt::jit {

/// Never closed: these libraries start threads and register exit handlers.
class SharedLibrary {
 public:
  /// `name` is a path, or a bare name for the loader to search for.
  explicit SharedLibrary(const std::string& name);

  /// Whether the process already has a library of that name.
  static bool is_loaded(const std::string& name);

  bool is_open() const { return handle_ != nullptr; }
  /// Why it is not open, in the loader's words.
  const std::string& failure() const { return failure_; }
  /// Of an open library, without symbolic links.
  std::string path() const;

  /// Leaves `function` null and gives false if there is no such symbol.
  template <class Function>
  bool bind(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(find(symbol));
    return function != nullptr;
  }

  /// FP8RT_UNAVAILABLE, with the reason, if the library is not open or has no such symbol.
  template <class Function>
  void require(const char* symbol, Function*& function) const {
    if (!is_open() || !bind(symbol, function)) report_missing(symbol);
  }

 private:
  [[noreturn]] void report_missing(const char* symbol) const;
  void* find(const char* symbol) const;

  void* handle_;
  std::string failure_;
};

/// The file that holds fp8rt's own code: the shared library, or the program that it is linked into.
std::string own_file();

}  // namespace fp8rt::jit
