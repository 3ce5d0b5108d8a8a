// How handles are owned, and how calls refer to them.
#pragma once

#include <concepts>
#include <string>
#include <type_traits>
#include <utility>

#include "call.hpp"

namespace fp8rt::inline v1 {

/// What an owner does with a handle from C: destroy it in the end, or leave it to the caller.
enum class Ownership { adopt, borrow };

namespace detail {

template <class Handle>
struct Kind {
  const char* name;
  void (*destroy)(Handle*);
};

constexpr auto kind_of(fp8rt_context*) {
  return Kind<fp8rt_context>{"Context", fp8rt_context_destroy};
}
constexpr auto kind_of(fp8rt_tensor*) { return Kind<fp8rt_tensor>{"Tensor", fp8rt_tensor_destroy}; }
constexpr auto kind_of(fp8rt_scaler*) { return Kind<fp8rt_scaler>{"Scaler", fp8rt_scaler_destroy}; }
constexpr auto kind_of(fp8rt_group*) { return Kind<fp8rt_group>{"Group", fp8rt_group_destroy}; }
constexpr auto kind_of(fp8rt_stream*) { return Kind<fp8rt_stream>{"Stream", fp8rt_stream_destroy}; }
constexpr auto kind_of(fp8rt_event*) { return Kind<fp8rt_event>{"Event", fp8rt_event_destroy}; }
constexpr auto kind_of(fp8rt_graph*) { return Kind<fp8rt_graph>{"Graph", fp8rt_graph_destroy}; }
constexpr auto kind_of(fp8rt_plan*) { return Kind<fp8rt_plan>{"Plan", fp8rt_plan_destroy}; }

[[noreturn]] inline void throw_empty(const char* name) {
  throw Error(Status::invalid, std::string("this fp8rt::") + name +
                                   " is empty: it was moved from, released or never assigned");
}

/// The base of every class that holds a handle. Its public members are theirs.
template <class Handle>
class Owner {
 public:
  Owner() = default;
  Owner(Handle* handle, Ownership ownership) noexcept : handle_(handle), ownership_(ownership) {}

  Owner(Owner&& other) noexcept { swap_with(other); }

  Owner& operator=(Owner&& other) noexcept {
    Owner taken(std::move(other));
    swap_with(taken);
    return *this;
  }

  /// False if empty. Any other use of an empty owner throws, but for get, release and assignment.
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  /// The handle for calls to C, or null if empty.
  [[nodiscard]] Handle* get() const noexcept { return handle_; }

  /// Leaves the handle to the caller.
  [[nodiscard]] Handle* release() noexcept { return std::exchange(handle_, nullptr); }

 protected:
  ~Owner() {
    if (handle_ && ownership_ == Ownership::adopt) kind_of(handle_).destroy(handle_);
  }

  /// Fills an empty owner from a C function that ends in (handle, error).
  template <class Function, class... Arguments>
  void create(Function function, const Arguments&... arguments) {
    detail::call(function, arguments..., &handle_);
  }

  /// The same, for a function that begins with the handle of `parent`.
  template <class Parent, class Function, class... Arguments>
  void create_from(const Owner<Parent>& parent, Function function, const Arguments&... arguments) {
    create(function, checked(parent), arguments...);
  }

 private:
  /// C would take a null handle for an argument left out, or for the default stream.
  friend Handle* checked(const Owner& owner) {
    if (!owner.handle_) throw_empty(kind_of(owner.handle_).name);
    return owner.handle_;
  }

  void swap_with(Owner& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(ownership_, other.ownership_);
  }

  Handle* handle_ = nullptr;
  Ownership ownership_ = Ownership::adopt;
};

/// As in C, a const owner can be a call's input but not its output.
template <class T, class Handle>
concept Lends = std::derived_from<std::remove_cvref_t<T>, Owner<std::remove_const_t<Handle>>> &&
                (std::is_const_v<Handle> || !std::is_const_v<std::remove_reference_t<T>>);

}  // namespace detail

// NOLINTBEGIN(misc-explicit-constructor): converting is what it is for.

/// An argument: an owner, a handle from C, or {} for none. Like a std::string_view, it keeps
/// nothing alive. It refers to the handle, so the owner may move meanwhile.
template <class Handle>
class Ref {
 public:
  Ref() = default;
  Ref(Handle* handle) noexcept : handle_(handle) {}

  template <detail::Lends<Handle> T>
  Ref(T&& owner) : handle_(checked(owner)) {}

  [[nodiscard]] Handle* get() const noexcept { return handle_; }

 private:
  Handle* handle_ = nullptr;
};

// NOLINTEND(misc-explicit-constructor)

using TensorIn = Ref<const fp8rt_tensor>;
using TensorOut = Ref<fp8rt_tensor>;
using ScalerRef = Ref<fp8rt_scaler>;
using PlanRef = Ref<fp8rt_plan>;

}  // namespace fp8rt::inline v1
