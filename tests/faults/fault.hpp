// The one fault that a process is armed with.
#pragma once

#include <cstdint>

namespace fp8rt::test {

enum class Source : uint8_t { heap, driver, compiler };

struct Fault {
  const char* name = "none";
  Source source = Source::heap;
  int code = 0;        ///< What a call of the driver or the compiler then returns.
  bool lasts = false;  ///< Every later call fails too.
};

/// Which calls count. In a loop they are much alike, so two turns can stand for all.
enum class Count : uint8_t { every_call, two_turns };

/// Call number `position` of the fault's source will fail, counting from 0.
void arm(const Fault& fault, int64_t position, Count count);
/// Tells whether the fault struck.
bool disarm();

/// Counts one call, from the code at `caller`. Gives the fault if the call is to fail, or null.
const Fault* strike(Source source, const void* caller);

/// While it lives, this thread's allocations are not the library's: they neither fail nor count.
class Aside {
 public:
  Aside();
  Aside(const Aside&) = delete;
  Aside& operator=(const Aside&) = delete;
  ~Aside();

  static bool is_active();
};

/// Allocations of the library and of its caller that are not yet freed.
int64_t live_allocations();

}  // namespace fp8rt::test
