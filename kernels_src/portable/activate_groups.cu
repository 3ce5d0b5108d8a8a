// The backward pass of the experts' activation, in tiles of slots. It applies the routing weights,
// leaves the parts of their gradient, and quantizes its results in both orientations.
#define FP8RT_ALIGNED 1
#define FP8RT_BACKWARD 1

#include "portable/activation.cuh"
#include "portable/slot_writer.cuh"

namespace fp8rt::portable {

using InputFragment = Fragment<size_of(kInput)>;

/// A fragment is computed in halves, since all of its inputs would not fit the registers.
constexpr int kHalves = kVectorLength / kVectorsPerThread;

/// Each result takes the registers of an input. Returns grad_y . y, without the weight.
template <Activation Kind>
FP8RT_DEVICE float differentiate(Input& x_to_y, Input& up_to_grad_up, Input& grad_y_to_grad_x,
                                 float weight) {
  Floats weighted_y;
  Floats grad_x;
  Floats grad_up;
  float dot = 0;
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    const Activated of_x = activate<Kind, DeviceMath>(value_of<kInput>(x_to_y, i));
    const float up = value_of<kInput>(up_to_grad_up, i);
    const float grad = value_of<kInput>(grad_y_to_grad_x, i);
    const float y = of_x.value * up;
    dot = fmaf(grad, y, dot);
    weighted_y[i] = weight * y;
    grad_x[i] = weight * grad * up * of_x.slope;
    grad_up[i] = weight * grad * of_x.value;
  }
  x_to_y = pack(weighted_y);
  grad_y_to_grad_x = pack(grad_x);
  up_to_grad_up = pack(grad_up);
  return dot;
}

/// The vectors of the thread's fragment from `first` on. The results are grad_x, grad_up and y.
FP8RT_DEVICE void compute_half(Inputs (&results)[kResults], const ActivateGroupsParams& params,
                               const SlotTile& tile, const SlotRows& rows, int first) {
  float dots[kVectorsPerThread];
  compute_results(
      results, params,
      [&](Inputs& vectors, const View& view) {
        rows.load(vectors, view, params.is_aligned, tile, first);
      },
      [&](auto tag, int i, Input& x, Input& up, Input& grad_y) {
        const float weight = rows.weights[fragment_row() + first + i];
        dots[i] = differentiate<decltype(tag)::kKind>(x, up, grad_y, weight);
      });

  if (params.dots.rows == 0) return;
#pragma unroll
  for (int mask = kFragments / 2; mask > 0; mask /= 2) add_across_lanes(dots, mask);
  // Each of a row's first threads writes the sum of one vector.
  const int own = threadIdx.x % kFragments;
  float dot = dots[0];
#pragma unroll
  for (int i = 1; i < kVectorsPerThread; ++i) dot = own == i ? dots[i] : dot;
  if (own >= kVectorsPerThread) return;
  if (const i32 row = rows.sources[fragment_row() + first + own]; row >= 0) {
    global<float>(params.dots.at<sizeof(float)>(row, static_cast<u64>(tile.col) / kTileSide)) = dot;
  }
}

/// Leaves the first result in `held`, and the others in the cache if there is one.
FP8RT_DEVICE void compute_tile(InputFragment& held, const ActivateGroupsParams& params,
                               const SlotTile& tile, const SlotRows& rows) {
  const RowRange& range = tile.slot.rows;
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half) {
    const int first = half * kVectorsPerThread;
    Inputs results[kResults];
    compute_half(results, params, tile, rows, first);
#pragma unroll
    for (int index = 0; index < kResults; ++index) {
      if (params.caches && index > 0) {
        SegmentCache::put(results[index], (index - 1) * kHalves + half);
      }
      View values = params.values[index];
      if (values.cols == 0) continue;
      values.rows = range.first + range.count;
      store_vectors(results[index], values,
                    {range.first + fragment_row() + first, tile.col + fragment_col(), 1, 0});
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      held[i] = held[kVectorsPerThread + i];
      held[kVectorsPerThread + i] = results[0][i];
    }
  }
  sync_block();
}

constexpr int kResidentBlocks = kInput == DType::bfloat16 && has_native_conversion(kE4m3) ? 2 : 1;

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_activate_groups(const FP8RT_GRID_CONSTANT ActivateGroupsParams params) {
  follow_previous_kernel();
  __shared__ SlotRows rows;
  const auto begin = [&](const Slot& slot) {
    rows.find(slot.rows, params.routes, false, params.weights);
  };
  for_each_slot_tile(params.tiling, params.x.cols, begin, [&](const SlotTile& tile) {
    rows.prefetch_tile<Input::kSize>(params.x, tile.col);
    rows.prefetch_tile<Input::kSize>(params.up, tile.col);
    rows.prefetch_tile<Input::kSize>(params.grad_y, tile.col);
    InputFragment fragment = {};
    compute_tile(fragment, params, tile, rows);
    // A loop, so that the code to quantize is compiled once.
#pragma unroll 1
    for (int index = 0; params.caches && index < kResults; ++index) {
      const SlotResult& result = params.results[unhoisted_uniform(index / 2)];
      if ((result.outs[0].scales.address | result.outs[1].scales.address) == 0) continue;
      SlotTile written = tile;
      if (index == 1) {
        if (params.up.cols == 0) continue;
        written.col += params.x.cols;
      }
      if (index > 0) {
        SegmentCache::take(fragment, (index - 1) * kHalves);
        SegmentCache::take(fragment + kVectorsPerThread, (index - 1) * kHalves + 1);
      }
      infinities_to_nan<kInput>(fragment);
      const SlotWriter<kInput> writer(result, written);
      if (params.measures) {
        writer.measure(fragment);
      } else {
        const float multiplier = writer.multiplier(fragment);
        writer.write(fragment, multiplier, 1 / multiplier);
      }
    }
  });
}

}  // namespace fp8rt::portable
