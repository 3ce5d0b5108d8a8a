// Stands between the library and the C library's file calls, by way of the linker's --wrap.
#pragma once

#include <functional>

namespace fp8rt::test {

enum class Call {
  open,
  create,
  read,
  write,
  close,
  duplicate,
  sync,
  lock,
  rename,
  mkdir,
  stat,
  chmod,
  unlink,
  list,
};

constexpr int kCallKinds = static_cast<int>(Call::list) + 1;

// What a hook can answer, besides an errno for the call to fail with.
constexpr int kProceed = 0;
constexpr int kHalf = -1;     ///< A read or a write moves half of its bytes.
constexpr int kNothing = -2;  ///< A write or a sync returns 0, and does nothing.

/// While it lives, its hook hears of each file call first, except of those that the hook makes.
/// For one thread. A close or a sync that fails loses what was written before it, as on NFS.
class Intercept {
 public:
  using Hook = std::function<int(Call call)>;

  explicit Intercept(Hook hook);
  Intercept(const Intercept&) = delete;
  Intercept& operator=(const Intercept&) = delete;
  ~Intercept();

 private:
  Hook hook_;
};

}  // namespace fp8rt::test
