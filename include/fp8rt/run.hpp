// Where a call runs.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "owner.hpp"

// What cudaStream_t and hipStream_t point to. Naming them needs no vendor's header.
struct CUstream_st;
struct ihipStream_t;

namespace fp8rt::inline v1 {

namespace detail {

template <class Handle>
void takes_owner(const Owner<Handle>*);

/// A handle or its owner. A pointer to one is not the address of the memory that it stands for.
template <class T>
concept Opaque = requires(std::remove_cv_t<T>* pointer) { detail::kind_of(pointer); } ||
                 requires(T* pointer) { detail::takes_owner(pointer); };

}  // namespace detail

// NOLINTBEGIN(misc-explicit-constructor): converting is what these are for.

/// Memory on a context's device, from a pointer or an integer. A Tensor's is desc().address.
class Address {
 public:
  Address() = default;
  constexpr Address(std::uint64_t value) noexcept : value_(value) {}

  // A template, so that a literal 0 is an integer.
  template <class T>
    requires(!detail::Opaque<T>)
  Address(T* pointer) noexcept : value_(reinterpret_cast<std::uintptr_t>(pointer)) {}

  [[nodiscard]] constexpr std::uint64_t value() const noexcept { return value_; }
  bool operator==(const Address&) const = default;

 private:
  std::uint64_t value_ = 0;
};

/// A Stream, a cudaStream_t, a hipStream_t, the integer of one, or {} for the default stream.
class StreamRef {
 public:
  StreamRef() = default;
  constexpr StreamRef(std::uint64_t value) noexcept : value_(value) {}
  StreamRef(const detail::Owner<fp8rt_stream>& stream)
      : value_(fp8rt_stream_value(checked(stream))) {}

  template <class T>
    requires std::same_as<T, CUstream_st> || std::same_as<T, ihipStream_t>
  StreamRef(T* stream) noexcept : value_(reinterpret_cast<std::uintptr_t>(stream)) {}

  [[nodiscard]] constexpr std::uint64_t value() const noexcept { return value_; }

 private:
  std::uint64_t value_ = 0;
};

// NOLINTEND(misc-explicit-constructor)

// NOLINTBEGIN(readability-redundant-member-init): -Wextra lets callers omit fields with defaults.

/// On a GPU, a call that takes a Run is asynchronous on its stream unless it says that it waits.
struct Run {
  StreamRef stream = {};
  /// For temporaries; Plan::workspace_bytes gives the size. Default: the library's own scratch.
  Address workspace = {};
  std::uint64_t workspace_bytes = 0;
  /// If set, the call is checked and added to this plan, and does not run.
  PlanRef plan = {};
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline fp8rt_run to_c(const Run& run) noexcept {
  return {.struct_size = sizeof(fp8rt_run),
          .reserved = 0,
          .stream = run.stream.value(),
          .workspace = run.workspace.value(),
          .workspace_bytes = run.workspace_bytes,
          .plan = run.plan.get()};
}

}  // namespace detail
}  // namespace fp8rt::inline v1
