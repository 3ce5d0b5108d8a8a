// For the targets that use the public header, whose names the library's own headers would hide.
#pragma once

#include "fp8rt.hpp"
#include "target.hpp"

namespace fp8rt::fuzz {

/// Whether the calls in `body` were accepted. Bad input may only be invalid or unsupported.
template <class Body>
bool is_accepted(Body body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    require(error.status() == Status::invalid || error.status() == Status::unsupported,
            error.what());
    return false;
  }
}

inline const Context& cpu() {
  static const Context kContext({.device = "cpu", .cpu_threads = 1});
  return kContext;
}

}  // namespace fp8rt::fuzz
