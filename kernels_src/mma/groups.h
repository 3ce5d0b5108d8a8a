// How the mma matmul runs groups. `list_shares` first turns the offsets into a table with no gaps,
// so a tile finds its work with one load, and no block is spent on a group that has no rows.
#pragma once

#include "common/matmul_groups.h"

namespace fp8rt::mma {

/// A tile's height of one group's rows, or over ragged K the columns of all its slots.
struct alignas(16) Share {
  i32 group;
  i32 first;
  i32 size;
};

struct ShareTable {
  Address address;

  /// Of an i32.
  constexpr Address count() const { return address; }
  constexpr Address at(u64 index) const { return address + (index + 1) * sizeof(Share); }
};

constexpr int kListingThreads = 256;

struct ListSharesParams {
  MatmulGroups groups;
  ShareTable table;
  i32 tile_rows;
  i32 parts;  ///< Blocks that clear one group together.
  // The output, whose rows are contiguous.
  Address out;
  i64 row_bytes;
  i64 matrix_bytes;
  i64 width_bytes;
  i32 out_rows;
  i32 aligned;  ///< To 16 bytes.
};

}  // namespace fp8rt::mma
