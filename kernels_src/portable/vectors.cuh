// Moves vectors between registers and a matrix of any layout, in the widest pieces that the layout
// allows, and without touching a byte that is not one of the matrix's elements.
#pragma once

#include "common/intrinsics.cuh"
#include "portable/layout.h"

namespace fp8rt::portable {

/// `Length` elements of `Size` bytes.
template <int Size, int Length = kVectorLength>
struct alignas(Size* Length < kAccessBytes ? Size * Length : kAccessBytes) Vector {
  static constexpr int kSize = Size;
  static constexpr int kLength = Length;
  static constexpr int kWords = Size * Length / 4;

  u32 words[kWords];

  FP8RT_DEVICE u32 element(int index) const {
    return words[index * Size / 4] >> (index * Size % 4 * 8) & ~0U >> (32 - 8 * Size);
  }

  /// Sets these bits of the element, and clears none.
  FP8RT_DEVICE void insert(int index, u32 bits) {
    words[index * Size / 4] |= bits << (index * Size % 4 * 8);
  }
};

/// Of a power of two.
FP8RT_DEVICE int log2_of(int value) { return (bits_of(static_cast<float>(value)) >> 23) - 127; }

/// Which block an index lies in, along a side of that length.
FP8RT_DEVICE i64 block_index(i64 index, int length) {
  return length == kWhole ? 0 : index >> log2_of(length);
}

// Of float32 scales.

FP8RT_DEVICE float load_scale(const View& scales, i64 down, i64 across) {
  return global<float>(scales.at<sizeof(float)>(down, across));
}

FP8RT_DEVICE void store_scale(const View& scales, i64 down, i64 across, float scale) {
  global<float>(scales.at<sizeof(float)>(down, across)) = scale;
}

template <int Size>
FP8RT_DEVICE u32 load_element(Address address) {
  if constexpr (Size == 1) return global<u8>(address);
  return Size == 2 ? global<u16>(address) : global<u32>(address);
}

template <int Size>
FP8RT_DEVICE void store_element(Address address, u32 bits) {
  if constexpr (Size == 1) global<u8>(address) = static_cast<u8>(bits);
  if constexpr (Size == 2) global<u16>(address) = static_cast<u16>(bits);
  if constexpr (Size == 4) global<u32>(address) = bits;
}

/// What a misaligned vector is read in.
using Piece = Vector<1, 8>;

/// The aligned pieces that hold a vector, which starts `offset` bytes into the first.
template <class R>
struct Window {
  static constexpr int kPieces = R::kWords / 2 + 1;

  Piece pieces[kPieces];

  FP8RT_DEVICE void load(const Piece* first, u32 offset) {
#pragma unroll
    for (int i = 0; i < kPieces - 1; ++i) pieces[i] = first[i];
    if (offset != 0) pieces[kPieces - 1] = first[kPieces - 1];
  }

  FP8RT_DEVICE R vector(u32 offset) const {
    u32 words[R::kWords + 1];
#pragma unroll
    for (int i = 0; i <= R::kWords; ++i) {
      const u32 own = pieces[i / 2].words[i % 2];
      const u32 next = pieces[(i + 1) / 2].words[(i + 1) % 2];
      words[i] = offset < 4 ? own : next;
    }
    R shifted;
#pragma unroll
    for (int i = 0; i < R::kWords; ++i) {
      shifted.words[i] = funnel_shift(words[i], words[i + 1], offset % 4 * 8);
    }
    return shifted;
  }
};

/// Where a thread's vectors lie: the first at (row, col), and each next one a step further. They
/// may reach past the matrix, and the first may begin up to a vector before its row does.
struct Place {
  i64 row;
  i64 col;
  int row_step;
  int col_step;
};

/// The addresses of `Count` vectors. Most are whole and aligned, and need no further tests.
template <class R, int Count>
struct Stride {
  Address first;
  i64 step;
  bool is_plain;

  FP8RT_DEVICE Stride(const View& view, const Place& place)
      : first(view.at<R::kSize>(place.row, place.col)),
        step((place.row_step * view.row_stride + place.col_step * view.col_stride) * R::kSize),
        is_plain(view.col_stride == 1 && is_aligned() && place.col >= 0 &&
                 view.contains(place.row + (Count - 1) * place.row_step,
                               place.col + (Count - 1) * place.col_step + R::kLength - 1)) {}

  FP8RT_DEVICE bool is_aligned() const { return (first | step) % alignof(R) == 0; }
  FP8RT_DEVICE Address operator[](int index) const { return first + index * step; }
};

/// One vector's surroundings in a matrix, in numbers that fit 32 bits.
template <class R>
struct Site {
  Address address;
  int before;  ///< Elements of its row before the vector; negative if the vector begins too early.
  int left;    ///< Elements of its row from the vector's start on; not positive outside the matrix.

  FP8RT_DEVICE Site(const View& view, const Place& place, int index)
      : address(view.at<R::kSize>(place.row, place.col) +
                index * (place.row_step * view.row_stride + place.col_step * view.col_stride) *
                    R::kSize),
        before(saturate(place.col) + index * place.col_step),
        left(index * place.row_step < saturate(view.rows - place.row)
                 ? saturate(view.cols - place.col) - index * place.col_step
                 : 0) {}

  FP8RT_DEVICE bool has(int element) const { return element >= -before && element < left; }
  FP8RT_DEVICE bool is_whole() const { return before >= 0 && left >= R::kLength; }
  FP8RT_DEVICE u32 offset() const { return address % sizeof(Piece); }

  /// Whether the vector's window lies within the row.
  FP8RT_DEVICE bool has_window() const {
    const int trail = -offset() % sizeof(Piece);
    return before * R::kSize >= static_cast<int>(offset()) &&
           (left - R::kLength) * R::kSize >= trail;
  }

 private:
  static FP8RT_DEVICE int saturate(i64 count) { return count < 1 << 24 ? count : 1 << 24; }
};

template <class R>
FP8RT_DEVICE R load_by_elements(const Site<R>& site, i64 stride) {
  R vector{};
  Address address = site.address;
#pragma unroll
  for (int i = 0; i < R::kLength; ++i, address += stride * R::kSize) {
    vector.insert(i, site.has(i) ? load_element<R::kSize>(address) : 0);
  }
  return vector;
}

// The two kinds of wide load, for a view with contiguous rows. Each has all its loads in flight
// together, zeroes the vectors that it cannot load, and returns a bit for each that it loaded.

/// Loads each vector at once if it is aligned, and else a word at a time.
template <bool Aligned, class R, int Count>
FP8RT_DEVICE u32 load_in_place(R (&vectors)[Count], const View& view, const Place& place) {
  u32 loaded = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const Site<R> site(view, place, i);
    vectors[i] = R{};
    if (!site.is_whole()) continue;
    loaded |= 1 << i;
    if constexpr (Aligned) {
      vectors[i] = global<R>(site.address);
    } else {
#pragma unroll
      for (int j = 0; j < R::kWords; ++j) vectors[i].words[j] = (&global<u32>(site.address))[j];
    }
  }
  return loaded;
}

template <class R, int Count>
FP8RT_DEVICE u32 load_by_windows(R (&vectors)[Count], const View& view, const Place& place,
                                 bool wraps) {
  wraps = wraps && place.row > 0 && place.row + Count * place.row_step + 1 < view.rows;
  Window<R> windows[Count] = {};
  u32 loaded = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const Site<R> site(view, place, i);
    if (wraps ? site.left > 0 : site.has_window()) {
      windows[i].load(&global<Piece>(site.address - site.offset()), site.offset());
      loaded |= 1 << i;
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) vectors[i] = windows[i].vector(Site<R>(view, place, i).offset());
  return loaded;
}

/// Elements outside the matrix read as zero. If the view `wraps`, they may instead read as those of
/// the next row, which spares ragged rows their slow ends. It must then be dense, with long rows.
template <class R, int Count>
FP8RT_DEVICE void load_vectors(R (&vectors)[Count], const View& view, const Place& place,
                               bool wraps = false) {
  const Stride<R, Count> stride(view, place);
  if (stride.is_plain) {
#pragma unroll
    for (int i = 0; i < Count; ++i) vectors[i] = global<R>(stride[i]);
    return;
  }
  u32 loaded = 0;
  if (view.col_stride != 1) {
#pragma unroll
    for (R& vector : vectors) vector = R{};
  } else if (stride.is_aligned()) {
    loaded = load_in_place<true>(vectors, view, place);
  } else if constexpr (R::kSize == sizeof(u32)) {
    loaded = load_in_place<false>(vectors, view, place);
  } else {
    loaded = load_by_windows(vectors, view, place, wraps);
  }
  if (loaded == (1 << Count) - 1) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const Site<R> site(view, place, i);
    if ((loaded >> i & 1) == 0 && site.left > 0)
      vectors[i] = load_by_elements(site, view.col_stride);
  }
}

/// Stores the vector of that index, without any of its elements that lie outside the matrix.
template <class R>
FP8RT_DEVICE void store_vector(const R& vector, const View& view, const Place& place, int index) {
  const Site<R> site(view, place, index);
  if (view.col_stride == 1 && site.is_whole() && site.address % alignof(R) == 0) {
    global<R>(site.address) = vector;
  } else if (site.left > 0) {
    Address address = site.address;
#pragma unroll
    for (int i = 0; i < R::kLength; ++i, address += view.col_stride * R::kSize) {
      if (site.has(i)) store_element<R::kSize>(address, vector.element(i));
    }
  }
}

template <class R, int Count>
FP8RT_DEVICE void store_vectors(const R (&vectors)[Count], const View& view, const Place& place) {
  const Stride<R, Count> stride(view, place);
  if (stride.is_plain) {
#pragma unroll
    for (int i = 0; i < Count; ++i) global<R>(stride[i]) = vectors[i];
    return;
  }
  if (!view.contains(place.row, place.col)) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) store_vector(vectors[i], view, place, i);
}

/// Neighbouring threads hold neighbouring vectors, so each asks for the cache lines of just a few.
template <class R, int Count>
FP8RT_DEVICE void prefetch_vectors(const View& view, const Place& place) {
  constexpr int kVectorsOfLine = 128 / sizeof(R);
  const Stride<R, Count> stride(view, place);
#pragma unroll
  for (int first = 0; first < Count; first += kVectorsOfLine) {
    const int i = first + threadIdx.x % kVectorsOfLine;
    if (i < Count && place.col >= 0 &&
        view.contains(place.row + i * place.row_step, place.col + i * place.col_step)) {
      prefetch(stride[i]);
    }
  }
}

}  // namespace fp8rt::portable
