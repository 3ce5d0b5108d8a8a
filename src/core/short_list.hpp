#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>
#include <vector>

namespace fp8rt {

namespace detail {

template <class T, size_t Capacity>
struct ShortListStorage {
  // NOLINTNEXTLINE(modernize-use-equals-default): that would let `{}` clear the bytes.
  ShortListStorage() {}

  alignas(T) std::array<std::byte, Capacity * sizeof(T)> bytes;
  std::pmr::monotonic_buffer_resource arena{bytes.data(), bytes.size(),
                                            std::pmr::new_delete_resource()};
};

}  // namespace detail

/// A vector whose first `Capacity` elements need no allocation, which would be a good part of a
/// warm call's time. It cannot be copied or moved.
template <class T, size_t Capacity>
// NOLINTNEXTLINE(misc-multiple-inheritance): only a base is constructed before the vector.
class ShortList : private detail::ShortListStorage<T, Capacity>, public std::pmr::vector<T> {
 public:
  ShortList() : std::pmr::vector<T>(&this->arena) { this->reserve(Capacity); }
};

}  // namespace fp8rt
