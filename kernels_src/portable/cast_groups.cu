// Quantizes a stack, or ragged groups of rows that may be gathered from their tokens. Amaxes of
// blocks that are larger than a tile come from a launch before it that `measures`.
#include "portable/scaling.cuh"
#include "portable/slot_writer.cuh"

namespace fp8rt::portable {

constexpr DType kInput = DType{FP8RT_INPUT};
using Input = Fragment<size_of(kInput)>;

/// Float32 needs more registers, and so does converting in software.
constexpr int kResidentBlocks = size_of(kInput) == 2 && has_native_conversion(kE4m3) ? 3 : 2;

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_cast_groups(const FP8RT_GRID_CONSTANT CastGroupsParams params) {
  const SlotResult& result = params.result;
  const CastScaler& scaler = result.scaler;
  const bool is_dynamic = scaler.source == ScaleSource::blocks;
  follow_previous_kernel();

  const DelayedState state(scaler);
  TensorScale scale(scaler, state);
  if (params.measures && !scale.needs_amax()) return;
  if (!params.measures) scale.settle();

  __shared__ SlotRows rows;
  const SlotInput& input = params.input;
  const auto begin = [&](const Slot& slot) { rows.find(slot.rows, input.routes, true); };
  for_each_slot_tile(params.tiling, input.x.cols, begin, [&](const SlotTile& tile) {
    View x = input.x;
    x.address += tile.slot.group * input.matrix_stride * size_of(kInput);
    Input fragment;
    rows.load(fragment, x, input.is_aligned, tile);
    infinities_to_nan<kInput>(fragment);
    const SlotWriter<kInput> writer(result, tile);
    if (params.measures) return writer.measure(fragment);
    if (scale.records()) scale.record(amax_of<kInput, kVectorLength>(fragment));
    if (scaler.overflow_to_nan) {
      with_format(result.is_e5m2, [&](auto format) {
        overflows_to_nan<kInput, decltype(format)::kFormat>(fragment, scale.multiplier());
      });
    }
    const float multiplier = is_dynamic ? writer.multiplier(fragment) : scale.multiplier();
    writer.write(fragment, multiplier, is_dynamic ? 1 / multiplier : scale.scale());
  });
  if (!params.measures) count_replay(scaler);
}

}  // namespace fp8rt::portable
