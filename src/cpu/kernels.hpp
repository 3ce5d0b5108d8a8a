// The inner loops, as a table of functions for each instruction set. They see consecutive elements
// only: strides, blocks and threads are their callers' business, and are written once.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "common/types.h"

namespace fp8rt::cpu {

/// Products are summed in float32 this many at a time, and those sums in float64. That bounds the
/// error at any K, and it is also the distance at which block scales change. MXFP8's change sooner.
constexpr i64 kDepth = 128;

constexpr i64 kCacheLine = 64;

/// The most rows that one call takes: of `dot` or `axpy`, and of `multiply`.
constexpr int kMostDotRows = 4;
constexpr int kMostTileRows = 12;

/// What consecutive elements are multiplied by: `each[i]`, or `all` when `each` is null.
struct Factors {
  float all = 1;
  const float* each = nullptr;
};

struct Encoding {
  Factors multipliers;
  bool overflow_to_nan;
  i64 lookahead;  ///< The bytes from each element to one that is worth prefetching.
};

/// totals[i][j] += (a[i] . b[j]) * (a_scales[i] * b_scales[j]), over one register tile.
struct TileProduct {
  const float* a;  ///< [rows][kDepth].
  const float* b;  ///< [depth][tile_cols].
  i64 depth;
  const double* a_scales;  ///< Null leaves the sums unscaled.
  const double* b_scales;
  double* totals;
  i64 totals_pitch;
};

/// totals[i] += a[i] . b, where b is still FP8.
struct DotProduct {
  const float* a;  ///< Divided by FormatKernels::dot_unit, and zero up to a multiple of kDepth.
  i64 a_pitch;
  const u8* b;
  i64 lookahead;  ///< The bytes from `b` to the next call's.
  i64 depth;
  i64 scale_depth;         ///< The length of a block, which divides kDepth.
  const double* a_scales;  ///< [blocks][kMostDotRows], or null to leave the sums unscaled.
  const double* b_scales;  ///< [blocks].
  double* totals;
};

/// sums[i][j] += a[i] . b[j], where b is still FP8 and has j as its contiguous dimension.
struct AxpyProduct {
  const float* a;  ///< [rows][kDepth], divided by FormatKernels::dot_unit.
  const u8* b;     ///< [depth][cols].
  i64 b_pitch;
  i64 depth;
  i64 cols;
  float* sums;
  i64 sums_pitch;  ///< At least `cols` rounded up to kCacheLine.
};

/// values[j] = totals[j] * (row_scale * col_scales[j]) + bias[j] + beta * values[j].
struct EpilogueRow {
  const double* totals;
  double row_scale;
  const double* col_scales;
  const float* bias;
  double beta;
  float* values;
};

/// For one of float32, float16 and bfloat16.
struct RealKernels {
  DType dtype;
  float (*amax)(const void* x, i64 count);
  /// Raises each amaxes[i] to |x[i]|, where that is finite.
  void (*raise_amaxes)(const void* x, i64 count, float* amaxes);
  void (*widen)(const void* x, i64 count, float* out);
  void (*narrow)(const float* x, i64 count, void* out);
};

/// For one FP8 format.
struct FormatKernels {
  using Encode = void (*)(const void* x, i64 count, const Encoding& how, u8* codes);

  DType dtype;
  std::array<Encode, 3> encoders;  ///< In the order of Kernels::reals.
  void (*decode)(const u8* codes, i64 count, Factors scales, float* out);
  /// Indexed by the number of rows, less one.
  std::array<void (*)(const DotProduct&), kMostDotRows> dot;
  std::array<void (*)(const AxpyProduct&), kMostDotRows> axpy;
  /// The power of two that those two read the code of 1 as. It is cheaper to undo in `a`.
  float dot_unit;
};

struct Kernels {
  const char* name;
  std::array<RealKernels, 3> reals;
  std::array<FormatKernels, 4> formats;
  i64 tile_rows;
  i64 tile_cols;
  /// Indexed by the number of rows, less one.
  std::array<void (*)(const TileProduct&), kMostTileRows> multiply;
  void (*epilogue_row)(const EpilogueRow& row, i64 count);

  const RealKernels& real(DType dtype) const {
    return *std::ranges::find(reals, dtype, &RealKernels::dtype);
  }
  const FormatKernels& format(DType dtype) const {
    return *std::ranges::find(formats, dtype, &FormatKernels::dtype);
  }
  FormatKernels::Encode encoder(DType from, DType to) const {
    return format(to).encoders[static_cast<size_t>(&real(from) - reals.data())];
  }
};

extern const Kernels kBaselineKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

/// The widest kernels that this processor runs and $FP8RT_CPU_ISA allows.
const Kernels& choose_kernels();

}  // namespace fp8rt::cpu
