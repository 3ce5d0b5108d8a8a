#include "gpu/elementwise/layout.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace fp8rt::gpu::elementwise {
namespace {

using portable::kVectorsPerThread;

static_assert(portable::kWhole == Block::kWhole);

constexpr i64 kMostBlocksDown = 65535;

/// Long enough for every access to coalesce, and short enough to waste little past a row's end.
constexpr i64 kUsualTeam = 32;

constexpr i64 kElementsOfThread = i64{kVectorsPerThread} * portable::kVectorLength;
constexpr int kThreadsOfSmallTeams = 128;
constexpr i64 kUsualSegments = 4;
/// What an SM's share of the memory delivers in a little more than its latency.
constexpr i64 kPrefetchedBytes = 32 << 10;

i64 at_least_one(i64 count, i64 per_tile) { return std::max<i64>(1, ceil_div(count, per_tile)); }

i64 team_for_row(i64 vectors) {
  return static_cast<i64>(std::bit_ceil(static_cast<u64>(ceil_div(vectors, kVectorsPerThread))));
}

portable::Teams teams_of_size(i64 size, i64 rows, i64 vectors, i64 threads) {
  return {{at_least_one(rows, threads / size), at_least_one(vectors, size * kVectorsPerThread)},
          std::countr_zero(static_cast<u64>(size))};
}

}  // namespace

portable::View view_of(const Matrix& matrix) {
  return {matrix.address, matrix.rows, matrix.cols, matrix.rows <= 1 ? 0 : matrix.row_stride,
          matrix.cols <= 1 ? 1 : matrix.col_stride};
}

portable::BlockShape shape_of(Block block) { return {block.down, block.across}; }

bool is_column_major(const Matrix& matrix) {
  if (matrix.empty() || matrix.rows == 1) return false;
  if (matrix.cols == 1) return true;
  // A repeated element is no reason to walk that way.
  if (matrix.row_stride == 0) return false;
  return matrix.col_stride == 0 || std::abs(matrix.row_stride) < std::abs(matrix.col_stride);
}

Matrix as_one_row(const Matrix& dense) {
  return Matrix::dense(dense.address, dense.dtype, 1, dense.elements());
}

i64 aligned_vectors(const Matrix& matrix, int vector_length) {
  const int size = size_of(matrix.dtype);
  const int alignment = std::min(vector_length * size, portable::kAccessBytes);
  const bool moves = matrix.has_contiguous_rows() && !matrix.has_aligned_rows(alignment);
  return ceil_div(matrix.cols + (moves ? alignment / size - 1 : 0), vector_length);
}

portable::Teams teams_for(i64 rows, i64 vectors, int threads, int smallest_team) {
  const i64 largest = rows >= threads / kUsualTeam ? kUsualTeam : threads;
  return teams_of_size(std::clamp<i64>(team_for_row(vectors), smallest_team, largest), rows,
                       vectors, threads);
}

portable::Teams teams_for_whole_rows(i64 rows, i64 vectors) {
  const i64 size = team_for_row(vectors);
  return teams_of_size(size, rows, vectors, std::max<i64>(size, portable::kThreads));
}

portable::RowTeams row_teams(const Matrix& x, const Traits& traits, int largest) {
  const i64 threads = std::max<i64>(ceil_div(x.cols, kElementsOfThread), portable::kSharers);
  portable::RowTeams teams{.rows = x.rows, .cols = x.cols, .segments = ceil_div(threads, largest)};
  if (threads <= traits.warp_size) {
    teams.size = static_cast<i32>(std::bit_ceil(static_cast<u32>(threads)));
    teams.log2_span = std::countr_zero(static_cast<u32>(teams.size));
    teams.per_block = kThreadsOfSmallTeams / teams.size;
  } else {
    teams.size = static_cast<i32>(round_up(ceil_div(threads, teams.segments), traits.warp_size));
    teams.log2_span = std::countr_zero(static_cast<u32>(portable::kThreads));
    teams.per_block = 1;
  }
  teams.groups = at_least_one(x.rows, teams.per_block);
  return teams;
}

portable::RowTeams streaming_teams(const Matrix& x, int inputs, const Traits& traits) {
  // Every warp of a team pays for the row's reductions, so a row that needs segments gets a few.
  const i64 threads = ceil_div(x.cols, kElementsOfThread);
  const i64 share = round_up(ceil_div(threads, kUsualSegments), traits.warp_size);
  const i64 largest = threads <= portable::kThreads
                          ? portable::kThreads
                          : std::clamp<i64>(share, kThreadsOfSmallTeams, portable::kThreads);
  portable::RowTeams teams = row_teams(x, traits, static_cast<int>(largest));
  const i64 row_bytes = std::max<i64>(1, x.cols * inputs * size_of(x.dtype));
  teams.ahead = static_cast<i32>(kPrefetchedBytes * traits.multiprocessors / row_bytes);
  return teams;
}

i64 cache_bytes(const portable::RowTeams& teams, DType dtype) {
  return teams.segments * threads_of(teams) * kElementsOfThread * size_of(dtype);
}

bool fits_shared(i64 bytes, const Traits& traits, int static_bytes) {
  return bytes + static_bytes <= traits.shared_bytes_per_block;
}

bool has_whole_vectors(const Matrix& matrix) {
  return matrix.cols % portable::kVectorLength == 0 &&
         matrix.has_aligned_rows(portable::kAccessBytes);
}

portable::Tiling tiles_of(const Matrix& matrix, int side) {
  return {at_least_one(matrix.rows, side), at_least_one(matrix.cols, side)};
}

Geometry grid_for(const portable::Tiling& tiles, int threads, i64 most_blocks) {
  const i64 across = std::min(tiles.across, most_blocks);
  const i64 down = std::min({tiles.down, kMostBlocksDown, most_blocks / across});
  return {.grid = {static_cast<u32>(across), static_cast<u32>(down), 1},
          .threads = static_cast<u32>(threads),
          .dependent = true};
}

Geometry thread_for_each(i64 count) { return grid_for({1, ceil_div(count, portable::kThreads)}); }

}  // namespace fp8rt::gpu::elementwise
