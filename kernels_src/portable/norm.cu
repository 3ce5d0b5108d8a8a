// RMSNorm and LayerNorm, forward and backward. A row of one segment stays in registers. A longer
// one is cached in shared memory by forward if it fits, and otherwise read again from L2.
#include "portable/result.cuh"

namespace fp8rt::portable {

/// Calls `work(vector, values)` with the weights or biases of `Count` vectors, without their
/// offset. They are zero if there are none.
template <DType Type, int Count, class Work>
FP8RT_DEVICE void for_each_as(const ColumnValues& source, Segment segment, Work work) {
  if (source.address == 0) segment.left = 0;
  segment.row = 0;
  Values<Type> bits[Count] = {};
  if constexpr (kAligned) {
    segment.load(bits, {source.address});
  } else {
#pragma unroll
    for (int vector = 0; vector < Count; ++vector) {
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        const i64 col = segment.col + vector * segment.step + i;
        const Address address = source.address + col * source.stride * Values<Type>::kSize;
        if (segment.has(vector, i))
          bits[vector].insert(i, load_element<Values<Type>::kSize>(address));
      }
    }
  }
#pragma unroll
  for (int vector = 0; vector < Count; ++vector) {
    Floats values;
    unpack<Type>(bits[vector], values);
    work(vector, values);
  }
}

template <int Count = kVectorsPerThread, class Work>
FP8RT_DEVICE void for_each_of(const ColumnValues& source, const Segment& segment, Work work) {
  if (source.dtype == DType::bfloat16) {
    for_each_as<DType::bfloat16, Count>(source, segment, work);
  } else if (source.dtype == DType::float32) {
    for_each_as<DType::float32, Count>(source, segment, work);
  } else {
    for_each_as<DType::float16, Count>(source, segment, work);
  }
}

/// x - mean, which is zero outside the matrix.
FP8RT_DEVICE void center(Floats& values, const Inputs& x, const Segment& segment, int vector,
                         float mean) {
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    values[i] = value_of<kInput>(x[vector], i) - (segment.has(vector, i) ? mean : 0);
  }
}

/// Sums `term(sum, value)` over the vectors, in a chain for each.
template <class Term>
FP8RT_DEVICE float sum_of(const Inputs& x, Term term) {
  float sums[kVectorsPerThread] = {};
#pragma unroll
  for (int vector = 0; vector < kVectorsPerThread; ++vector) {
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      sums[vector] = term(sums[vector], value_of<kInput>(x[vector], i));
    }
  }
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

FP8RT_DEVICE float sum_of_values(const Inputs& x) {
  return sum_of(x, [](float sum, float value) { return sum + value; });
}

FP8RT_DEVICE float mean_over_row(const NormParams& params, float own_sum) {
  float sum[1] = {own_sum};
  sum_over(params.teams.size, sum);
  return sum[0] * params.per_column;
}

template <class Work>
FP8RT_DEVICE void for_each_segment(const RowTeams& teams, i64 row, Work work) {
  i64 index = 0;
#pragma unroll 1
  do {
    work(Segment(teams, row, index), index);
  } while (++index < segments_of(teams));
}

// ---- Forward

FP8RT_DEVICE void load_sum(Inputs& x, const NormParams& params, const Segment& segment) {
  segment.load(x, params.x);
  if (params.addend.cols == 0) return;
  Inputs residual;
  segment.load(residual, params.addend);
#pragma unroll
  for (int vector = 0; vector < kVectorsPerThread; ++vector) {
    x[vector] = round_values<kInput>([&](int i) {
      return value_of<kInput>(x[vector], i) + value_of<kInput>(residual[vector], i);
    });
  }
}

FP8RT_DEVICE void normalize(Inputs& x, const NormParams& params, const Segment& segment, float mean,
                            float factor) {
  const float offset = params.weight.offset * factor;
  if (!params.centers && params.bias.address == 0) {
    for_each_of(params.weight, segment, [&](int vector, const Floats& weights) {
      x[vector] = round_values<kInput>(
          [&](int i) { return value_of<kInput>(x[vector], i) * fmaf(weights[i], factor, offset); });
    });
    return;
  }
  // A vector at a time, since all their weights and biases would not fit the registers.
#pragma unroll
  for (int vector = 0; vector < kVectorsPerThread; ++vector) {
    Floats values;
    center(values, x, segment, vector, mean);
    for_each_of<1>(params.weight, segment.from(vector), [&](int, const Floats& weights) {
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) values[i] *= fmaf(weights[i], factor, offset);
    });
    for_each_of<1>(params.bias, segment.from(vector), [&](int, const Floats& biases) {
      x[vector] = round_values<kInput>([&](int i) { return values[i] + biases[i]; });
    });
  }
}

FP8RT_DEVICE void forward_row(const NormParams& params, i64 row, RowWriter& writer) {
  const RowTeams& teams = params.teams;
  Inputs x;
  const auto load_again = [&](const Segment& segment, i64 index) {
    if (!kShortRows && params.caches) {
      SegmentCache::take(x, index);
    } else if (segments_of(teams) > 1) {
      load_sum(x, params, segment);
    }
  };

  float sum = 0;
  for_each_segment(teams, row, [&](const Segment& segment, i64 index) {
    load_sum(x, params, segment);
    if (params.sum.cols != 0) segment.store(x, params.sum);
    if (!kShortRows && params.caches) SegmentCache::put(x, index);
    sum += params.centers
               ? sum_of_values(x)
               : sum_of(x, [](float squares, float value) { return fmaf(value, value, squares); });
  });
  float mean = 0;
  if (params.centers) {
    // A second pass, since the mean of the squares would lose a variance that is small beside it.
    mean = mean_over_row(params, sum);
    sum = 0;
    for_each_segment(teams, row, [&](const Segment& segment, i64 index) {
      load_again(segment, index);
#pragma unroll
      for (int vector = 0; vector < kVectorsPerThread; ++vector) {
        Floats values;
        center(values, x, segment, vector, mean);
#pragma unroll
        for (int i = 0; i < kVectorLength; ++i) sum = fmaf(values[i], values[i], sum);
      }
    });
  }
  const float factor = approximate_rsqrt(mean_over_row(params, sum) + params.epsilon);
  for_each_segment(teams, row, [&](const Segment& segment, i64 index) {
    load_again(segment, index);
    normalize(x, params, segment, mean, factor);
    writer.put(x, segment, index);
  });
  writer.end_row(row);
}

// ---- Backward

/// A block's sums down the columns, for grad_weight or grad_bias. Each thread adds to its own, in
/// shared memory or else in the block's row of partials, so their order is fixed.
class ColumnSums {
 public:
  FP8RT_DEVICE ColumnSums(const NormParams& params, const View& partials, bool is_second)
      : teams_(params.teams),
        partials_(partials),
        is_cached_(params.caches),
        first_(is_second ? segments_of(teams_) * kQuads * blockDim.x : 0) {}

  FP8RT_DEVICE bool is_wanted() const { return partials_.cols != 0; }

  FP8RT_DEVICE void clear() const {
    if (!is_wanted()) return;
#pragma unroll 1
    for (i64 quad = 0; quad < segments_of(teams_) * kQuads; ++quad) {
      if (is_cached_) {
        cached(quad, threadIdx.x) = {};
      } else {
        stored(quad, threadIdx.x) = {};
      }
    }
  }

  template <class Term>
  FP8RT_DEVICE void add(i64 segment, int vector, Term term) const {
    if (!is_wanted()) return;
    const i64 first = segment * kQuads + 2 * vector;
    const auto add_to = [&](Bytes16& low, Bytes16& high) {
      Bytes16 sums[2] = {low, high};
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        u32& word = sums[i / 4].words[i % 4];
        word = bits_of(term(float_of(word), i));
      }
      low = sums[0];
      high = sums[1];
    };
    if (is_cached_) {
      add_to(cached(first, threadIdx.x), cached(first + 1, threadIdx.x));
    } else {
      add_to(stored(first, threadIdx.x), stored(first + 1, threadIdx.x));
    }
  }

  /// Adds up the block's teams, after a barrier.
  FP8RT_DEVICE void write() const {
    if (!is_wanted() || !is_cached_) return;
    const int span = 1 << teams_.log2_span;
    const int lane = lane_in_team(teams_);
#pragma unroll 1
    for (int quad = threadIdx.x >> teams_.log2_span; quad < segments_of(teams_) * kQuads;
         quad += teams_.per_block) {
      Bytes16 sums{};
#pragma unroll 4
      for (u32 thread = lane; thread < blockDim.x; thread += span) {
        const Bytes16 part = cached(quad, thread);
#pragma unroll
        for (int i = 0; i < Bytes16::kWords; ++i) {
          sums.words[i] = bits_of(float_of(sums.words[i]) + float_of(part.words[i]));
        }
      }
      stored(quad, lane) = sums;
    }
  }

 private:
  /// A quad is four floats. A thread has this many in each segment.
  static constexpr u32 kQuads = 2 * kVectorsPerThread;

  FP8RT_DEVICE Bytes16& cached(u32 quad, u32 thread) const {
    return dynamic_shared[first_ + quad * blockDim.x + thread];
  }

  FP8RT_DEVICE Bytes16& stored(u64 quad, int lane) const {
    const i64 col = quad / kQuads * teams_.size * kVectorsPerThread * kVectorLength +
                    column_of_lane(teams_, lane) +
                    quad % kQuads / 2 * block_sharers(teams_) * kVectorLength + quad % 2 * 4;
    return global<Bytes16>(partials_.address + (blockIdx.x * partials_.row_stride + col) * 4);
  }

  const RowTeams& teams_;
  const View& partials_;
  bool is_cached_;
  u32 first_;
};

FP8RT_DEVICE void backward_row(const NormParams& params, i64 row, RowWriter& writer,
                               const ColumnSums& of_weight, const ColumnSums& of_bias) {
  const RowTeams& teams = params.teams;
  const bool rereads = segments_of(teams) > 1;
  Inputs x;
  Inputs grad;
  Inputs addend = {};
  const auto load = [&](const Segment& segment, bool all) {
    segment.load(x, params.x);
    segment.load(grad, params.grad_y);
    if (all && params.addend.cols != 0) segment.load(addend, params.addend);
  };
  if (!rereads) load({teams, row, 0}, true);

  float mean = 0;
  if (params.centers) {
    for_each_segment(teams, row, [&](const Segment& segment, i64 /*index*/) {
      if (rereads) segment.load(x, params.x);
      mean += sum_of_values(x);
    });
    mean = mean_over_row(params, mean);
  }

  // Of the centered x's squares, and of the weighted gradient with it and alone.
  float sums[3] = {};
  for_each_segment(teams, row, [&](const Segment& segment, i64 /*index*/) {
    if (rereads) load(segment, false);
    for_each_of(params.weight, segment, [&](int vector, const Floats& weights) {
      Floats values;
      center(values, x, segment, vector, mean);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        const float pull = value_of<kInput>(grad[vector], i) * (weights[i] + params.weight.offset);
        sums[0] = fmaf(values[i], values[i], sums[0]);
        sums[1] = fmaf(pull, values[i], sums[1]);
        sums[2] += pull;
      }
    });
  });
  sum_over(teams.size, sums);
  const float factor = approximate_rsqrt(sums[0] * params.per_column + params.epsilon);
  const float slope = sums[1] * params.per_column * factor;
  const float offset = params.centers ? sums[2] * params.per_column : 0;

  for_each_segment(teams, row, [&](const Segment& segment, i64 index) {
    if (rereads) load(segment, true);
    for_each_of(params.weight, segment, [&](int vector, const Floats& weights) {
      Floats values;
      Floats grads;
      center(values, x, segment, vector, mean);
      unpack<kInput>(grad[vector], grads);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) values[i] *= factor;
      of_weight.add(index, vector,
                    [&](float sum, int i) { return fmaf(grads[i], values[i], sum); });
      of_bias.add(index, vector, [&](float sum, int i) { return sum + grads[i]; });
      const float shift = segment.has(vector) ? offset : 0;
      x[vector] = round_values<kInput>([&](int i) {
        const float pull = grads[i] * (weights[i] + params.weight.offset) - shift;
        return fmaf(fmaf(-values[i], slope, pull), factor, value_of<kInput>(addend[vector], i));
      });
    });
    writer.put(x, segment, index);
  });
}

/// As many as leave each thread the registers that it needs.
constexpr int kResidentBlocks = !kAligned ? 1
                                          : (kBackward    ? 2
                                             : kShortRows ? 4
                                                          : 3) /
                                                (size_of(kInput) / 2);

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    fp8rt_norm(const NormParams params) {
  const RowTeams& teams = params.teams;
  Segment(teams, row_in_group(teams, blockIdx.x), 0).prefetch_from(params.x);
  follow_previous_kernel();
  RowWriter writer(params.result, teams, params.measures);
  if (!writer.begin()) return;
  if constexpr (kBackward) {
    const ColumnSums of_weight(params, params.partials[0], false);
    const ColumnSums of_bias(params, params.partials[1], of_weight.is_wanted());
    of_weight.clear();
    of_bias.clear();
    for (i64 group = blockIdx.x; group < teams.groups; group += gridDim.x) {
      backward_row(params, row_in_group(teams, group), writer, of_weight, of_bias);
    }
    sync_block();
    of_weight.write();
    of_bias.write();
  } else {
    for (i64 group = blockIdx.x; group < teams.groups; group += gridDim.x) {
      forward_row(params, row_in_group(teams, group), writer);
    }
  }
  writer.end();
}

}  // namespace fp8rt::portable
