// Describes matrices to the portable kernels, and divides them among blocks.
#pragma once

#include "core/matrix.hpp"
#include "gpu/sequence.hpp"
#include "portable/norm_activation.h"

namespace fp8rt::gpu::elementwise {

portable::View view_of(const Matrix& matrix);
portable::BlockShape shape_of(Block block);

/// Whether a column's elements lie closer together than a row's. Kernels walk along rows, so a step
/// on such a matrix is transposed as a whole.
bool is_column_major(const Matrix& matrix);

/// A dense matrix as one row, which has no ragged edges to slow it.
Matrix as_one_row(const Matrix& dense);

/// The most vectors in any row, when they are moved back until they are aligned in `matrix`.
i64 aligned_vectors(const Matrix& matrix, int vector_length = portable::kVectorLength);

/// Teams for rows of so many vectors, in blocks of `threads`. There is always at least one tile.
portable::Teams teams_for(i64 rows, i64 vectors, int threads = portable::kThreads,
                          int smallest_team = 1);

/// Teams that each hold a whole row.
portable::Teams teams_for_whole_rows(i64 rows, i64 vectors);

/// Teams of up to `largest` threads for rows like x's.
portable::RowTeams row_teams(const Matrix& x, const Traits& traits, int largest);

/// The same for a kernel with few bytes to its instructions, which reads so many matrices like x.
/// Its teams prefetch for each other.
portable::RowTeams streaming_teams(const Matrix& x, int inputs, const Traits& traits);

inline int threads_of(const portable::RowTeams& teams) { return teams.size * teams.per_block; }

/// What a block's rows take in shared memory.
i64 cache_bytes(const portable::RowTeams& teams, DType dtype);

bool fits_shared(i64 bytes, const Traits& traits, int static_bytes = portable::kRowsStaticBytes);

/// Whether its rows are whole, aligned vectors.
bool has_whole_vectors(const Matrix& matrix);

/// There is always at least one tile.
portable::Tiling tiles_of(const Matrix& matrix, int side = portable::kTileSide);

/// Any more blocks gain nothing, and this many are within every vendor's limits.
constexpr i64 kMostBlocks = i64{1} << 21;

/// A block for each tile, up to `most_blocks`.
Geometry grid_for(const portable::Tiling& tiles, int threads = portable::kThreads,
                  i64 most_blocks = kMostBlocks);

/// A thread for each of `count` things, as far as a grid allows.
Geometry thread_for_each(i64 count);

}  // namespace fp8rt::gpu::elementwise
