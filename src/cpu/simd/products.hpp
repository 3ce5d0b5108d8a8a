// The matmul's inner loops. The product of two FP8 values is exact in float32, so only sums round.
#pragma once

#include "cpu/simd/formats.hpp"

namespace fp8rt::cpu::simd {

template <class Isa, int kRows>
void multiply(const TileProduct& tile) {
  using F32 = typename Isa::F32;
  using F64 = typename Isa::F64;
  constexpr int kVectors = Isa::kTileVectors;
  constexpr i64 kCols = kVectors * kLanes<Isa>;
  constexpr i64 kHalf = kLanes<Isa> / 2;
  const auto [a, b, depth, a_scales, b_scales, totals, totals_pitch] = tile;

  for (i64 i = 0; i < kRows; ++i) {
    prefetch<kCols * sizeof(double)>(totals + i * totals_pitch, 0);
  }

  std::array<std::array<F32, kVectors>, kRows> sums{};
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; ++k) {
    prefetch(a, (kDepth + k) * kRows * 4);  // The next tile's rows follow these.
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      const F32 left = splat<F32>(a[i * kDepth + k]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] =
            Isa::multiply_add(left, load<F32>(b + k * kCols + v * kLanes<Isa>), sums[i][v]);
      }
    }
  }

#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const i64 col = v * kLanes<Isa>;
      Pair<F64> sum = Isa::to_float64(sums[i][v]);
      if (a_scales != nullptr) {
        sum.low *= a_scales[i] * load<F64>(b_scales + col);
        sum.high *= a_scales[i] * load<F64>(b_scales + col + kHalf);
      }
      double* total = totals + i * totals_pitch + col;
      store(total, load<F64>(total) + sum.low);
      store(total + kHalf, load<F64>(total + kHalf) + sum.high);
    }
  }
}

template <class Isa, DType kFormat, int kRows>
struct Dot {
  using F32 = typename Isa::F32;
  using F64 = typename Isa::F64;
  using Sums = std::array<Pair<F32>, kRows>;

  static void run(const DotProduct& dot) {
    // Without scales to apply, each lane can take a good share of its kDepth products in a row.
    const i64 panel = dot.a_scales != nullptr ? dot.scale_depth : kDepth * kGroup<Isa> / 2;
    std::array<F64, kRows> totals{};
    for (i64 first = 0, block = 0; first < dot.depth; first += panel, ++block) {
      const Sums sums = sum(dot, first, std::min(first + panel, dot.depth));
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const Pair<F64> halves = Isa::to_float64(sums[i].low + sums[i].high);
        F64 part = halves.low + halves.high;
        if (dot.a_scales != nullptr) {
          part *= dot.a_scales[block * kMostDotRows + i] * dot.b_scales[block];
        }
        totals[i] += part;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      double total = 0;
      for (const double lane : as<std::array<double, kLanes<Isa> / 2>>(totals[i])) total += lane;
      dot.totals[i] += total;
    }
  }

 private:
  FP8RT_INLINE static void add_group(const float* a, i64 a_pitch, const u8* codes, Sums& sums) {
    const Pair<F32> b = Format<Isa, kFormat>::load_group(codes);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const Pair<F32> left = load_pair<Isa>(a + i * a_pitch);
      sums[i].low = Isa::multiply_add(left.low, b.low, sums[i].low);
      sums[i].high = Isa::multiply_add(left.high, b.high, sums[i].high);
    }
  }

  FP8RT_INLINE static Sums sum(const DotProduct& dot, i64 k, i64 end) {
    // Few rows have too few sums to hide the latency of adding, so theirs alternate with a copy.
    constexpr bool kAlternates = kRows <= 2;
    Sums sums{};
    Sums others{};
    for (; k + kCacheLine <= end; k += kCacheLine) {
      prefetch(dot.b + k, dot.lookahead);
#pragma GCC unroll 4
      for (i64 pair = 0; pair < kCacheLine; pair += 2 * kGroup<Isa>) {
        const i64 second = k + pair + kGroup<Isa>;
        add_group(dot.a + k + pair, dot.a_pitch, dot.b + k + pair, sums);
        add_group(dot.a + second, dot.a_pitch, dot.b + second, kAlternates ? others : sums);
      }
    }
    if constexpr (kAlternates) {
#pragma GCC unroll 2
      for (int i = 0; i < kRows; ++i)
        sums[i] = {sums[i].low + others[i].low, sums[i].high + others[i].high};
    }
    for (; k + kGroup<Isa> <= end; k += kGroup<Isa>) {
      prefetch(dot.b + k, dot.lookahead);
      add_group(dot.a + k, dot.a_pitch, dot.b + k, sums);
    }
    if (k < end) add_group(dot.a + k, dot.a_pitch, Tail<Isa, u8>(dot.b + k, end - k).data(), sums);
    return sums;
  }
};

template <class Isa, DType kFormat, int kRows>
struct Axpy {
  using F32 = typename Isa::F32;

  static void run(const AxpyProduct& axpy) {
    i64 k = 0;
    for (; k + kLinesAtOnce <= axpy.depth; k += kLinesAtOnce) add_lines<kLinesAtOnce>(axpy, k);
    for (; k < axpy.depth; ++k) add_lines<1>(axpy, k);
  }

 private:
  /// They share one load and one store of the sums.
  static constexpr int kLinesAtOnce = 4;

  template <int kLines>
  FP8RT_INLINE static void add_lines(AxpyProduct axpy, i64 k) {
    const u8* b = axpy.b + k * axpy.b_pitch;
    i64 col = 0;
    for (; col + kGroup<Isa> <= axpy.cols; col += kGroup<Isa>) {
      if (col % kCacheLine == 0) {
        for (i64 line = 0; line < kLines; ++line) prefetch(b + col, (kLines + line) * axpy.b_pitch);
      }
      add_group<kLines>(axpy.a + k, b + col, axpy.b_pitch, axpy.sums + col, axpy.sums_pitch);
    }
    if (col == axpy.cols) return;
    for (i64 line = 0; line < kLines; ++line) {
      Tail<Isa, u8> codes(b + line * axpy.b_pitch + col, axpy.cols - col);
      add_group<1>(axpy.a + k + line, codes.data(), 0, axpy.sums + col, axpy.sums_pitch);
    }
  }

  template <int kLines>
  FP8RT_INLINE static void add_group(const float* a, const u8* codes, i64 codes_pitch, float* sums,
                                     i64 sums_pitch) {
    std::array<Pair<F32>, kLines> b;
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      b[line] = Format<Isa, kFormat>::load_group(codes + line * codes_pitch);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      Pair<F32> sum = load_pair<Isa>(sums + i * sums_pitch);
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) {
        const F32 left = splat<F32>(a[i * kDepth + line]);
        sum = {Isa::multiply_add(left, b[line].low, sum.low),
               Isa::multiply_add(left, b[line].high, sum.high)};
      }
      store_pair<Isa>(sums + i * sums_pitch, sum);
    }
  }
};

/// A template only so that the compiler vectorizes it once for each instruction set.
template <class Isa>
void epilogue_row(const EpilogueRow& row, i64 count) {
  const auto [totals, row_scale, col_scales, bias, beta, values] = row;
  for (i64 j = 0; j < count; ++j) {
    values[j] =
        static_cast<float>(totals[j] * (row_scale * col_scales[j]) + bias[j] + beta * values[j]);
  }
}

}  // namespace fp8rt::cpu::simd
