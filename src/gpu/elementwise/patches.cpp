#include "gpu/elementwise/patches.hpp"

#include <algorithm>
#include <bit>

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"

namespace fp8rt::gpu::elementwise {
namespace {

using portable::kRunLength;
using portable::Venue;

constexpr i64 kPatchElements = i64{kRunLength} * kRunLength;

/// 32 threads side by side read and write whole cache lines.
constexpr int kLog2Wide = 5;
/// To transpose, a strip is 8 patches wide and 16 high. Each warp then fills whole sectors of both
/// outputs, and its neighbours the rest of their lines. Half sectors would take twice as long.
constexpr int kLog2Narrow = 3;
constexpr int kLog2Tall = 4;

/// Covers the kernel's own shared memory, and what the driver keeps for each block.
constexpr int kReservedBytes = 2048;

int log2_to_cover(i64 count, int most) {
  return std::min(static_cast<int>(std::bit_width(static_cast<u64>(count - 1))), most);
}

portable::View codes_of(const std::optional<Quantized>& out) {
  return out ? view_of(out->codes) : portable::View{};
}

}  // namespace

Patches::Patches(const Quantize& step)
    : x_(step.x),
      format_(step.scaler.recipe.format),
      is_delayed_(step.scaler.recipe.scaling == Scaling::delayed) {
  const bool flipped = runs_down(x_);
  if (flipped) x_ = x_.transposed();
  for (const std::optional<Quantized>& given : step.outs) {
    if (!given) continue;
    const Quantized out = flipped ? given->transposed() : *given;
    if (by_columns_ || (!by_rows_ && !runs_down(out.codes))) {
      by_rows_ = out;
    } else {
      by_columns_ = out.transposed();
    }
  }
  // One block writes the scale, however long the other side is.
  if (x_.empty()) x_.rows = x_.cols = 0;
  if (by_rows_ && !by_columns_ && x_.is_dense() && by_rows_->codes.is_dense()) {
    x_ = as_one_row(x_);
    by_rows_->codes = as_one_row(by_rows_->codes);
  }
  divide();
}

void Patches::divide() {
  const bool square = are_transposed() || x_.rows >= kRunLength;
  const i64 down = std::max<i64>(1, square ? ceil_div(x_.rows, kRunLength) : x_.rows);
  const i64 across = std::max<i64>(1, ceil_div(x_.cols, square ? kRunLength : kPatchElements));
  const int height = are_transposed() ? log2_to_cover(down, kLog2Tall) : 0;
  const int width = log2_to_cover(across, std::max(kLog2Narrow, kLog2Wide - height));
  const i64 strips_across = ceil_div(across, i64{1} << width);
  strips_ = {static_cast<u32>(strips_across), width, height, square ? 1 : 0};
  count_ = round_up(down, i64{1} << height) * (strips_across << width);
}

bool Patches::have_aligned_outputs() const {
  const auto is_aligned = [](const std::optional<Quantized>& out) {
    return !out || out->codes.has_aligned_rows(kRunLength);
  };
  return is_aligned(by_rows_) && is_aligned(by_columns_);
}

bool Patches::are_whole() const {
  const bool fill_x = strips_.square != 0 ? x_.rows % kRunLength == 0 && x_.cols % kRunLength == 0
                                          : x_.cols % (kPatchElements << strips_.log2_width) == 0;
  return fill_x && x_.has_aligned_rows(portable::kVectorBytes) && have_aligned_outputs();
}

i64 Patches::bytes() const { return count_ * kPatchElements * size_of(x_.dtype); }

bool Patches::can_join(const Patches& other) const {
  return x_.dtype == other.x_.dtype && format_ == other.format_ && is_delayed_ == other.is_delayed_;
}

portable::PatchJob Patches::job(const portable::CastScaler& scaler, i64 blocks, int threads) const {
  blocks = std::min(blocks, ceil_div(count_, threads));
  const Address first_scale = (by_rows_ ? *by_rows_ : by_columns_.value()).scales.address;
  return {.x = view_of(x_),
          .strips = strips_,
          .scaler = scaler,
          .by_rows = codes_of(by_rows_),
          .by_columns = codes_of(by_columns_),
          .scales = {first_scale, by_columns_ ? by_columns_->scales.address : first_scale},
          .blocks = static_cast<u32>(blocks),
          .turns = static_cast<i32>(ceil_div(count_, blocks * threads)),
          .x_wraps = x_.is_dense() && x_.cols >= i64{2} * kRunLength ? 1 : 0};
}

void Patches::launch_jobs(portable::CastPatchesParams params, bool whole, const Crew& crew,
                          Sequence& sequence) const {
  const Traits& traits = sequence.traits();
  auto& [first, second] = params.jobs;
  const u32 blocks = first.blocks + second.blocks;
  const bool work_alone = first.blocks == 1 && second.blocks <= 1;
  params.venue = work_alone && crew.venue != Venue::none ? Venue::block : crew.venue;

  const int turn_bytes = crew.threads * static_cast<int>(kPatchElements) * size_of(x_.dtype);
  if (crew.keeps && !is_delayed_) {
    const int neighbours = ceil_div(static_cast<int>(blocks), traits.multiprocessors);
    const int slots = (traits.shared_bytes_per_block / neighbours - kReservedBytes) / turn_bytes;
    for (portable::PatchJob& each : params.jobs) each.kept = std::clamp(each.turns - 1, 0, slots);
  }
  // The kernel for whole patches lets a cooperative launch start sooner. But its blocks spread
  // unevenly over the GPU, which costs more than that from the second turn on.
  whole = whole && params.venue == Venue::grid && std::max(first.turns, second.turns) == 1 &&
          has_kernel_for_whole_patches(x_.dtype, format_, traits);

  sequence.launch(cast_patches_kernel(x_.dtype, format_, whole, second.blocks == 0 ? 1 : 2),
                  {.grid = {blocks, 1, 1},
                   .threads = static_cast<u32>(crew.threads),
                   .shared_bytes = static_cast<u32>(std::max(first.kept, second.kept) * turn_bytes),
                   .cluster = params.venue == Venue::cluster ? blocks : 1,
                   .cooperative = params.venue == Venue::grid,
                   .dependent = true},
                  params);
}

void Patches::launch(const portable::CastScaler& scaler, const Crew& crew,
                     Sequence& sequence) const {
  launch_jobs({{job(scaler, crew.blocks, crew.threads)}}, are_whole(), crew, sequence);
  sequence.note("writes ", by_rows_ && by_columns_ ? "both outputs'" : "an output's",
                " codes and scale", have_aligned_outputs() ? "" : ", a byte at a time");
}

void Patches::launch_with(const Patches& other, const std::array<portable::CastScaler, 2>& scalers,
                          const Crew& crew, Sequence& sequence) const {
  const auto blocks_for = [&](const Patches& patches, i64 turns) {
    return ceil_div(patches.count_, turns * crew.threads);
  };
  i64 turns = ceil_div(count_ + other.count_, crew.blocks * crew.threads);
  while (blocks_for(*this, turns) + blocks_for(other, turns) > crew.blocks) ++turns;
  const i64 share = std::clamp(crew.blocks * count_ / (count_ + other.count_),
                               blocks_for(*this, turns), crew.blocks - blocks_for(other, turns));
  launch_jobs({{job(scalers[0], share, crew.threads),
                other.job(scalers[1], crew.blocks - share, crew.threads)}},
              are_whole() && other.are_whole(), crew, sequence);
  sequence.note("quantizes ", x_, " and ", other.x_, " together");
}

void Patches::prepare(int jobs, Sequence& sequence) const {
  sequence.also_prepare(cast_patches_kernel(x_.dtype, format_, false, jobs));
  if (has_kernel_for_whole_patches(x_.dtype, format_, sequence.traits())) {
    sequence.also_prepare(cast_patches_kernel(x_.dtype, format_, true, jobs));
  }
}

}  // namespace fp8rt::gpu::elementwise
