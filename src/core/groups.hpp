// How the rows of a grouped operation fall into groups, such as one for each expert.
#pragma once

#include "core/matrix.hpp"

namespace fp8rt {

/// Rows sorted by group. The offsets lie on the device, and are read when a step runs:
///
///     end[g] = min(rows, max(0, ends[0], ..., ends[g]))      start[g] = g > 0 ? end[g - 1] : 0
///     size[g] = counts != 0 ? clamp(counts[g], 0, end[g] - start[g]) : end[g] - start[g]
///
/// Group g is the size[g] rows from start[g], so no offsets can make groups overlap or leave a
/// matrix. The other rows are *unused*: they may hold anything, and affect nothing.
struct Groups {
  /// A padded transpose gives each group whole *slots* of this many columns, from slot
  /// start[g] / kSlot + g on, which takes no prefix sum to find. Zero codes fill up a group's last
  /// slot. The slots between groups are neither written nor read.
  static constexpr i64 kSlot = Block::kLength;

  i64 count = 1;
  i64 rows = 0;
  Address ends = 0;       ///< `count` consecutive int32 values.
  Address counts = 0;     ///< The same, or 0.
  i64 expected_rows = 0;  ///< A guess at the sum of the sizes, at most `rows`. For speed alone.

  i64 slots() const { return rows / kSlot + count; }
  /// The length of a padded transpose's rows. It is at most 2^31 - 1024.
  i64 padded_rows() const { return slots() * kSlot; }
};

/// One group, where the host knows its bounds.
struct RowGroup {
  i64 index;
  i64 start;
  i64 size;

  i64 slot() const { return start / Groups::kSlot + index; }
  Matrix of(const Matrix& x) const { return x.row_range(start, size); }

  /// Its part of a padded transpose whose rows are the groups' rows.
  Quantized of_padded(const Quantized& padded) const {
    Quantized part = padded.row_range(slot() * Groups::kSlot, size);
    if (padded.block == kColumnBlock) part.scales = padded.scales.row_range(index, 1);
    return part;
  }
};

/// The order that an experts layer sorts its work into. A *pair* is one choice of one token,
/// numbered token * top_k + choice. Both arrays are dense int32 scratch.
struct Routing {
  i64 tokens = 0;
  i64 top_k = 0;
  Address rows = 0;   ///< Each pair's row, or -1 if its id is no expert's and it is dropped.
  Address pairs = 0;  ///< Each row's pair. Unset in unused rows.
};

}  // namespace fp8rt
