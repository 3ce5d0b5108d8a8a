#include "gpu/elementwise/mx.hpp"

#include <algorithm>
#include <bit>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

/// A sector of scales spans this many tiles.
constexpr int kLog2MxBand = 3;

/// `oriented` has its blocks along its rows.
portable::MxOutput mx_output(const Quantized& oriented, const std::optional<Matrix>& amaxes) {
  const bool is_turned = is_column_major(oriented.codes);
  return {view_of(is_turned ? oriented.codes.transposed() : oriented.codes),
          view_of(oriented.scales), amaxes ? view_of(*amaxes) : portable::View{},
          is_turned ? 1 : 0};
}

/// Larger teams move longer pieces of a row, but leave more lanes idle at its end.
void share_rows(const Matrix& x, portable::CastMxParams& params) {
  constexpr int kLog2Largest = 5;
  constexpr int kLog2Smallest = 2;
  constexpr i64 kToleratedWaste = 16;  // One part in so many.
  const i64 lanes = ceil_div(x.cols, portable::kVectorsPerThread * portable::kVectorLength);
  int log2 = kLog2Largest;
  while (log2 > kLog2Smallest &&
         round_up(lanes, i64{1} << log2) - lanes > lanes / kToleratedWaste) {
    --log2;
  }
  const i64 segments = ceil_div(lanes, i64{1} << log2);
  params.log2_team = log2;
  params.segments = static_cast<u64>(segments);
  params.tiles = {1, ceil_div(x.rows * segments << log2, portable::kThreads)};
}

void share_tiles(const Matrix& x, portable::CastMxParams& params) {
  const portable::Tiling tiles = tiles_of(x);
  const int log2 =
      std::min(static_cast<int>(std::bit_width(static_cast<u64>(tiles.down))) - 1, kLog2MxBand);
  params.log2_band = log2;
  params.tiles = {ceil_div(tiles.down, i64{1} << log2), tiles.across << log2};
}

}  // namespace

void cast_mx(const Matrix& x, bool flipped, std::span<const CastTarget> targets,
             Sequence& sequence) {
  const CastTarget& first = targets.front();
  const DType format = first.out.codes.dtype;
  portable::CastMxParams params{
      .x = view_of(x), .largest = largest_value(format), .is_e5m2 = is_e5m2(format) ? 1 : 0};
  for (const auto& [out, amaxes, streams, sums] : targets) {
    if (out.block == kMxBlock) {
      params.outs[0] = mx_output(out, amaxes);
    } else {
      params.outs[1] =
          mx_output(out.transposed(), amaxes ? std::optional(amaxes->transposed()) : amaxes);
    }
  }
  const bool square = targets.size() == 2 || first.out.block != kMxBlock || first.amaxes ||
                      params.outs[0].is_turned != 0;
  if (square) {
    share_tiles(x, params);
    if (first.sums != nullptr) params.sums = first.sums->take(x, portable::kStripWidth, sequence);
  } else {
    share_rows(x, params);
  }
  sequence.launch(cast_mx_kernel(x.dtype, is_fnuz(format), square), grid_for(params.tiles), params);
  sequence.note("writes ", targets.size() == 2 ? "both outputs'" : "an output's",
                " codes and e8m0 scales", note_of_sums(params.sums));
  // With fewer rows, x's orientation or an output's may change.
  if (sequence.purpose() == Purpose::prepare && targets.size() == 1 && (flipped || square)) {
    sequence.also_prepare(cast_mx_kernel(x.dtype, is_fnuz(format), !square));
  }
}

void reduce_mx_blocks(const Matrix& x, const Matrix& amaxes, Block block, Sequence& sequence) {
  const bool along_rows = block == kMxBlock;
  portable::CastMxParams params{.x = view_of(x), .measures = 1};
  portable::MxOutput& out = params.outs[along_rows ? 0 : 1];
  out.scales = out.amaxes = view_of(along_rows ? amaxes : amaxes.transposed());
  share_tiles(x, params);
  sequence.launch(cast_mx_kernel(x.dtype, false, true), grid_for(params.tiles), params);
}

}  // namespace fp8rt::gpu::elementwise
