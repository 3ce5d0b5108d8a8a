// Compares our declarations of a vendor's library with its header.
#pragma once

#include <string_view>
#include <type_traits>

#include "common/types.h"
#include "support.hpp"

namespace fp8rt::test {

/// A vendor's type, as we spell it.
template <class T>
struct Ours {
  using Type = T;
};
template <class T>
  requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Ours<T> {
  using Type = int;
};
template <class T>
using OursOf = Ours<T>::Type;

template <class T>
struct Ours<T*> {
  using Type = OursOf<T>*;
};
template <class T>
struct Ours<const T> {
  using Type = const OursOf<T>;
};
template <class Result, class... Parameters>
struct Ours<Result(Parameters...)> {
  using Type = OursOf<Result>(OursOf<Parameters>...);
};

#define SPELL(theirs, ours) \
  template <>               \
  struct Ours<theirs> {     \
    using Type = ours;      \
  }
static_assert(sizeof(unsigned long long) == sizeof(u64));
SPELL(unsigned long long, u64);

template <class Theirs, class Declared>
constexpr bool kAgrees = std::is_same_v<OursOf<Theirs>, Declared>;

inline void check(bool holds, const char* what) {
  if (holds) return;
  print_error("%s differs from the vendor's header\n", what);
  _fail(__FILE__, __LINE__);
}

// The headers rename a function whose ABI changed, so a name that expands lacks its _v2.
#define EXPANDED(symbol) #symbol
#define CHECK_FUNCTION(symbol, spelled, type)                       \
  check(kAgrees<decltype(::symbol), type>, "the type of " spelled); \
  check(std::string_view(EXPANDED(symbol)) == (spelled), "the name " spelled);
#define CHECK_CONSTANT(name, theirs, value) check((name) == static_cast<int>(theirs), #theirs);
#define CHECK_SHARED_CONSTANT(name, theirs, hip, value) CHECK_CONSTANT(name, theirs, value)
#define CHECK_OFFSET(Our, field, Their, theirs) \
  assert_int_equal(offsetof(Our, field), offsetof(Their, theirs))

}  // namespace fp8rt::test
