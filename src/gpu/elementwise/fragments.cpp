#include "gpu/elementwise/fragments.hpp"

#include <algorithm>
#include <bit>

#include "common/counters.h"
#include "gpu/elementwise/cast.hpp"
#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

using portable::kVectorLength;
using portable::Schedule;
using portable::Scope;

constexpr i64 kFragmentElements = i64{kVectorLength} * kVectorLength;

/// 32 threads side by side read and write whole cache lines.
constexpr int kLog2Wide = 5;
/// To transpose, a strip is 8 fragments wide and 16 high. Each warp then fills whole sectors of
/// both outputs, and its neighbours the rest of their lines. Half sectors would take twice as long.
constexpr int kLog2Narrow = std::countr_zero(u32{portable::kStripWidth});
constexpr int kLog2Tall = 4;
static_assert(kLog2Narrow + kLog2Tall == 7, "PerRow takes a strip to have up to 128 threads");

/// Covers the kernel's own shared memory, and what the driver keeps for each block.
constexpr i64 kReservedBytes = 1408;

/// Over a longer launch, blocks that take their tiles in turn drift apart, and are up to 8% slower.
constexpr i64 kMostCooperativeBytes = 64 << 20;

int log2_to_cover(i64 count, int most) {
  return std::min(static_cast<int>(std::bit_width(static_cast<u64>(count - 1))), most);
}

Scope scope_of(const Strategy& strategy, const Fragments& fragments, const Traits& traits) {
  if (strategy.kind == Strategy::Kind::cluster) return Scope::cluster;
  const bool cooperative = traits.exclusive_device && traits.cooperative &&
                           !fragments.are_delayed() && fragments.bytes() <= kMostCooperativeBytes;
  return cooperative ? Scope::cooperative_grid : Scope::grid;
}

void plan_stealing(Schedule& schedule, bool rowwise) {
  if (schedule.scope != Scope::grid || schedule.block_per_tile != 0 ||
      schedule.blocks != schedule.tiles || schedule.blocks > portable::kMostReserved) {
    return;
  }
  schedule.one_wave = 1;
  // Rowwise blocks wait for the one with the first ticket, which therefore has to be running.
  schedule.reserves = rowwise ? 0 : 1;
}

/// The dynamic shared memory that lets all the blocks run at once.
i64 room_for_each(i64 blocks, const Traits& traits) {
  const i64 share =
      traits.shared_bytes_per_multiprocessor / ceil_div(blocks, traits.multiprocessors);
  return std::min<i64>(share, traits.shared_bytes_per_block) - kReservedBytes;
}

/// The tiles that blocks cast from what they hold, or else read again by themselves.
u32 owned_tiles(const Schedule& schedule, u32 cached) {
  if (schedule.block_per_tile != 0) return 0;
  return std::min(schedule.tiles, (cached + 1) * schedule.blocks);
}

/// Gives each block as many tiles of shared memory as it needs and `room` allows, and streams the
/// rest. Returns the bytes of the list of its tiles.
u32 plan_cache(Schedule& schedule, i64 tile_bytes, i64 room) {
  const auto list_bytes = [&](u32 cached) {
    return owned_tiles(schedule, cached) * u32{sizeof(u16)};
  };
  u32& cached = schedule.cached;
  while ((cached + 1) * schedule.blocks < schedule.tiles &&
         (cached + 1) * tile_bytes + list_bytes(cached + 1) <= room) {
    ++cached;
  }
  schedule.streamed = schedule.tiles - owned_tiles(schedule, cached);
  schedule.first_streamed = cached * schedule.blocks;
  return list_bytes(cached);
}

}  // namespace

u64 line_amax_bytes(const Matrix& x) {
  return round_up(static_cast<u64>(x.rows + x.cols) * sizeof(float), portable::kAccessBytes);
}

Fragments::Fragments(const Quantize& step, PartialSums* sums)
    : x_(step.x), scaler_(cast_scaler(step)), format_(step.scaler.recipe.format), sums_(sums) {
  const bool flipped = is_column_major(x_);
  if (flipped) x_ = x_.transposed();
  auto& [by_rows, by_columns] = outs_;
  for (const std::optional<Quantized>& given : step.outs) {
    if (!given) continue;
    const Quantized out = flipped ? given->transposed() : *given;
    if (by_columns || (!by_rows && !is_column_major(out.codes))) {
      by_rows = out;
    } else {
      by_columns = out.transposed();
    }
  }
  are_rowwise_ = by_columns && by_columns->block == kRowBlock &&
                 (!by_rows || by_rows->block == kRowBlock) && !step.amaxes[0] && !step.amaxes[1] &&
                 !x_.empty();
  // One block writes the scale, however long the other side is.
  if (x_.empty()) x_.rows = x_.cols = 0;
  if (by_rows && !by_columns && x_.is_dense() && by_rows->codes.is_dense()) {
    x_ = as_one_row(x_);
    by_rows->codes = as_one_row(by_rows->codes);
  }
  divide();
}

void Fragments::divide() {
  const bool square = are_transposed() || x_.rows >= kVectorLength;
  const i64 down = std::max<i64>(1, square ? ceil_div(x_.rows, kVectorLength) : x_.rows);
  const i64 across =
      std::max<i64>(1, ceil_div(x_.cols, square ? kVectorLength : kFragmentElements));
  int height = are_transposed() ? log2_to_cover(down, kLog2Tall) : 0;
  int width = log2_to_cover(across, std::max(kLog2Narrow, kLog2Wide - height));
  if (are_rowwise_) {
    // The reduction of rows and columns has its lanes in fixed places.
    width = kLog2Narrow;
    height = std::max(height, kLog2Wide - width);
  }
  const i64 strips_across = ceil_div(across, i64{1} << width);
  strips_ = {static_cast<u32>(strips_across), width, height, square ? 1 : 0};
  count_ = round_up(down, i64{1} << height) * (strips_across << width);
}

bool Fragments::have_aligned_outputs() const {
  return std::ranges::all_of(outs_, [](const std::optional<Quantized>& out) {
    return !out || out->codes.has_aligned_rows(kVectorLength);
  });
}

bool Fragments::are_aligned(const Traits& traits) const {
  return has_aligned_kernel(x_.dtype, format_, traits) && x_.cols % kVectorLength == 0 &&
         (!are_transposed() || x_.rows % kVectorLength == 0) &&
         x_.has_aligned_rows(portable::kAccessBytes) && have_aligned_outputs();
}

i64 Fragments::bytes() const { return count_ * kFragmentElements * size_of(x_.dtype); }

bool Fragments::can_join(const Fragments& other) const {
  return x_.dtype == other.x_.dtype && format_ == other.format_ &&
         are_delayed() == other.are_delayed() && are_rowwise_ == other.are_rowwise_;
}

portable::FragmentJob Fragments::job(Sequence& sequence) const {
  const bool wraps = x_.is_dense() && x_.cols >= i64{2} * kVectorLength && !are_rowwise_;
  portable::FragmentJob job{
      .x = view_of(x_), .strips = strips_, .scaler = scaler_, .x_wraps = wraps ? 1 : 0};
  for (size_t i = 0; i < outs_.size(); ++i) {
    if (const auto& out = outs_.at(i)) {
      job.codes[i] = view_of(out->codes);
      job.scales[i] = view_of(out->scales);
    }
  }
  if (sums_ != nullptr && are_transposed() && strips_.log2_height == kLog2Tall &&
      strips_.log2_width == kLog2Narrow) {
    job.sums = sums_->take(x_, portable::kStripWidth, sequence);
  }
  return job;
}

Kernel Fragments::kernel(bool aligned, int jobs) const {
  return cast_fragments_kernel(x_.dtype, format_, are_rowwise_, aligned, are_rowwise_ ? 2 : jobs);
}

void Fragments::cast(const portable::CastScaler& scaler, Sequence& sequence) const {
  constexpr u32 kThreads = 128;  // A block for each strip.
  const auto tiles = static_cast<u32>(ceil_div(count_, kThreads));
  portable::CastFragmentsParams params{{job(sequence)}};
  params.jobs[0].scaler = scaler;
  params.jobs[0].schedule = {
      .scope = Scope::none, .block_per_tile = 1, .blocks = tiles, .tiles = tiles};
  sequence.launch(kernel(are_aligned(sequence.traits()), 1),
                  {.grid = {tiles, 1, 1}, .threads = kThreads, .dependent = true}, params);
  sequence.note("writes the codes and the scale", note_of_sums(params.jobs[0].sums));
}

void Fragments::launch(std::span<const Fragments> tensors, const Strategy& strategy,
                       Sequence& sequence) {
  const Traits& traits = sequence.traits();
  const Fragments& first = tensors.front();
  const bool is_pair = tensors.size() == 2;
  const bool is_grid = strategy.kind != Strategy::Kind::cluster;
  const bool block_per_tile = is_grid && first.are_delayed();
  const Scope scope = scope_of(strategy, first, traits);
  const bool aligned = first.are_aligned(traits) && tensors.back().are_aligned(traits);
  const int resident =
      portable::resident_threads(first.x_.dtype, first.format_, first.are_rowwise_, aligned);
  const int threads = std::min(strategy.threads, resident);
  // On AMD's GPUs the launch bounds promise room for only one block.
  const int most_blocks = traits.multiprocessors * (traits.is_amd() ? 1 : resident / threads);
  const i64 reducing = is_grid ? std::min(strategy.blocks, most_blocks) : strategy.blocks;
  const i64 total = first.count_ + (is_pair ? tensors[1].count_ : 0);

  portable::CastFragmentsParams params{};
  u32 blocks = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Fragments& tensor = tensors[i];
    const i64 tiles = ceil_div(tensor.count_, threads);
    const i64 share = is_pair && !is_grid ? 1 : reducing * tensor.count_ / total;
    portable::FragmentJob& job = params.jobs[i] = tensor.job(sequence);
    job.schedule = {.scope = scope,
                    .block_per_tile = block_per_tile ? 1 : 0,
                    .blocks = static_cast<u32>(std::clamp<i64>(share, 1, tiles)),
                    .tiles = static_cast<u32>(tiles)};
    job.crowds_l2 = static_cast<u64>(tensor.bytes()) > traits.l2_bytes / 2 ? 1 : 0;
    if (tensor.are_rowwise_) job.amaxes = sequence.scratch().take(line_amax_bytes(tensor.x_));
    blocks += job.schedule.launched();
  }

  const i64 tile_bytes = threads * kFragmentElements * size_of(first.x_.dtype);
  const bool caches = strategy.kind != Strategy::Kind::reread && !block_per_tile;
  i64 room = caches ? room_for_each(blocks, traits) : 0;
  if (first.are_rowwise_) {
    room -= portable::kColumnPartials * i64{sizeof(float)};
    // What shared memory leaves is L1, and a long launch gains more from that than from a cache.
    if (first.are_many(traits)) room /= 2;
  }
  u32 list_bytes = 0;
  for (portable::FragmentJob& job : std::span(params.jobs, tensors.size())) {
    plan_stealing(job.schedule, first.are_rowwise_);
    list_bytes = std::max(list_bytes, plan_cache(job.schedule, tile_bytes, room));
    params.cache_bytes =
        std::max(params.cache_bytes, static_cast<u32>(job.schedule.cached * tile_bytes));
  }
  if (is_grid && !traits.has_counters()) {
    params.counters = sequence.scratch().take(kCounterBytes);
    lower(Fill{params.counters, kCounterWords, 0}, sequence);
  }

  sequence.launch(first.kernel(aligned, static_cast<int>(tensors.size())),
                  {.grid = {blocks, 1, 1},
                   .threads = static_cast<u32>(threads),
                   .shared_bytes = params.cache_bytes + list_bytes,
                   .cluster = is_grid || is_pair ? 1 : blocks,
                   .cooperative = scope == Scope::cooperative_grid,
                   .dependent = true,
                   .uses_counters = is_grid && traits.has_counters()},
                  params);
  if (is_pair) {
    sequence.note("quantizes ", first.x_, " and ", tensors[1].x_, " together");
  } else {
    sequence.note("writes the codes and scales",
                  first.have_aligned_outputs() ? "" : ", a byte at a time",
                  note_of_sums(params.jobs[0].sums));
  }
}

void Fragments::prepare(int jobs, Sequence& sequence) const {
  sequence.also_prepare(kernel(false, jobs));
  sequence.also_prepare(kernel(has_aligned_kernel(x_.dtype, format_, sequence.traits()), jobs));
}

}  // namespace fp8rt::gpu::elementwise
