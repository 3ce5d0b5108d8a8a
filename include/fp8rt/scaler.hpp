#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

#include "tensor.hpp"

namespace fp8rt::inline v1 {

enum class Scaling : fp8rt_scaling {
  dynamic = FP8RT_SCALING_DYNAMIC,
  delayed = FP8RT_SCALING_DELAYED,
  static_ = FP8RT_SCALING_STATIC,
};

enum class Algorithm : fp8rt_algorithm {
  max = FP8RT_ALGORITHM_MAX,
  most_recent = FP8RT_ALGORITHM_MOST_RECENT,
};

enum class Overflow : fp8rt_overflow {
  saturate = FP8RT_OVERFLOW_SATURATE,
  nan = FP8RT_OVERFLOW_NAN,
};

/// A field that does not apply to `scaling` must keep its default.
struct ScalerDesc {
  Scaling scaling = Scaling::dynamic;
  DType format = DType::e4m3fn;
  std::int32_t margin = 0;                 ///< Dynamic, delayed: headroom in powers of two.
  bool power_of_two = false;               ///< Dynamic, delayed: rounds scales up to one.
  std::int32_t history = 0;                ///< Delayed: steps remembered. Default: 1024.
  Algorithm algorithm = Algorithm::max;    ///< Delayed.
  Overflow overflow = Overflow::saturate;  ///< Static.
  float scale = 0;                         ///< Static: real = fp8 * scale.

  bool operator==(const ScalerDesc&) const = default;
};

/// Where things are in Scaler::state().
namespace state_index {
inline constexpr std::size_t scale = FP8RT_STATE_SCALE;
inline constexpr std::size_t multiplier = FP8RT_STATE_MULTIPLIER;
inline constexpr std::size_t pending = FP8RT_STATE_PENDING;
inline constexpr std::size_t frozen = FP8RT_STATE_FROZEN;
inline constexpr std::size_t history = FP8RT_STATE_HISTORY;
}  // namespace state_index

namespace detail {

inline fp8rt_scaler_desc to_c(const ScalerDesc& desc) noexcept {
  return {.struct_size = sizeof(fp8rt_scaler_desc),
          .scaling = to_c(desc.scaling),
          .format = to_c(desc.format),
          .margin = desc.margin,
          .power_of_two = desc.power_of_two,
          .history = desc.history,
          .algorithm = to_c(desc.algorithm),
          .overflow = to_c(desc.overflow),
          .scale = desc.scale,
          .reserved = 0};
}

inline ScalerDesc from_c(const fp8rt_scaler_desc& desc) noexcept {
  return {.scaling = Scaling{desc.scaling},
          .format = DType{desc.format},
          .margin = desc.margin,
          .power_of_two = desc.power_of_two != 0,
          .history = desc.history,
          .algorithm = Algorithm{desc.algorithm},
          .overflow = Overflow{desc.overflow},
          .scale = desc.scale};
}

}  // namespace detail

/// The state machine that chooses scales.
class Scaler : public detail::Owner<fp8rt_scaler> {
 public:
  Scaler() = default;
  using Owner::Owner;

  Scaler(const Context& context, const ScalerDesc& desc) {
    create_from(context, fp8rt_scaler_create, detail::to_c(desc));
  }

  /// A scaler over the caller's state, as it stands, or without an address a placeholder.
  [[nodiscard]] static Scaler wrap(const Context& context, const ScalerDesc& desc,
                                   Address address = {}) {
    Scaler scaler;
    scaler.create_from(context, fp8rt_scaler_wrap, detail::to_c(desc), address.value());
    return scaler;
  }

  /// Resumes what save() gave, on any device and in any language.
  [[nodiscard]] static Scaler load(const Context& context, std::span<const std::byte> saved) {
    Scaler scaler;
    scaler.create_from(context, fp8rt_scaler_load, saved.data(), saved.size());
    return scaler;
  }

  /// Points a borrowing scaler at other state.
  void set_address(Address address) {
    detail::call(fp8rt_scaler_set_address, checked(*this), address.value());
  }

  /// With the defaults filled in.
  [[nodiscard]] ScalerDesc desc() const {
    auto result = detail::blank<fp8rt_scaler_desc>();
    detail::call(fp8rt_scaler_describe, checked(*this), &result);
    return detail::from_c(result);
  }

  /// A float32 view of one row: see state_index.
  [[nodiscard]] Tensor state() const {
    Tensor view;
    view.create_from(*this, fp8rt_scaler_view_state);
    return view;
  }

  /// Writes the state of a fresh, unfrozen scaler, whatever the memory held.
  void initialize(const Run& run = {}) {
    detail::call(fp8rt_scaler_initialize, checked(*this), detail::to_c(run));
  }

  /// Forgets the history and the pending amax.
  void reset(const Run& run = {}) {
    detail::call(fp8rt_scaler_reset, checked(*this), detail::to_c(run));
  }

  /// A frozen scaler records nothing and ignores updates.
  void set_frozen(bool frozen, const Run& run = {}) {
    detail::call(fp8rt_scaler_freeze, checked(*this), frozen, detail::to_c(run));
  }

  /// Ends a step. `amax`, a 1x1 float32 tensor, stands in for the pending one.
  void update(TensorIn amax = {}, const Run& run = {}) {
    detail::call(fp8rt_scaler_update, checked(*this), amax.get(), detail::to_c(run));
  }

  /// Waits for the stream.
  [[nodiscard]] std::vector<std::byte> save(const Run& run = {}) const {
    const fp8rt_run where = detail::to_c(run);
    std::uint64_t size = 0;
    detail::call(fp8rt_scaler_save, checked(*this), nullptr, std::uint64_t{0}, &size, where);
    std::vector<std::byte> saved(size);
    detail::call(fp8rt_scaler_save, get(), saved.data(), saved.size(), &size, where);
    return saved;
  }

  /// Like load, but in place, so that groups and graphs go on. Waits for the stream.
  void restore(std::span<const std::byte> saved, const Run& run = {}) {
    detail::call(fp8rt_scaler_restore, checked(*this), saved.data(), saved.size(),
                 detail::to_c(run));
  }
};

/// Scalers that end their step together, in one launch. It keeps them alive.
class Group : public detail::Owner<fp8rt_group> {
 public:
  Group() = default;
  using Owner::Owner;

  /// The default type lets `scalers` be a list in braces. A range that makes each Scaler as it is
  /// read is refused, since each would be gone before the next.
  template <std::ranges::input_range R = std::initializer_list<ScalerRef>>
    requires std::convertible_to<std::ranges::range_reference_t<R>, ScalerRef> &&
             std::is_trivially_destructible_v<std::ranges::range_reference_t<R>>
  Group(const Context& context, R&& scalers) {
    std::vector<fp8rt_scaler*> handles;
    for (const ScalerRef scaler : scalers) handles.push_back(scaler.get());
    create_from(context, fp8rt_group_create, handles.data(), std::ssize(handles));
  }

  /// Writes each pending amax into a float32 tensor of 1 x count, for ranks to reduce.
  void gather(TensorOut amaxes, const Run& run = {}) const {
    detail::call(fp8rt_group_gather, checked(*this), amaxes.get(), detail::to_c(run));
  }

  /// Scaler::update for every member.
  void update(TensorIn amaxes = {}, const Run& run = {}) {
    detail::call(fp8rt_group_update, checked(*this), amaxes.get(), detail::to_c(run));
  }
};

}  // namespace fp8rt::inline v1
