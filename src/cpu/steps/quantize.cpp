// Quantizing needs no scratch, because an output's float32 scales hold its amaxes, then its
// multipliers, and only at the end its scales. Under MXFP8 those are on the stack.
#include "common/replay_counter.h"
#include "cpu/steps/scales.hpp"

namespace fp8rt::cpu {
namespace {

class Quantizer {
 public:
  Quantizer(const Machine& machine, const Quantize& step)
      : machine_(machine),
        scaler_(step.scaler),
        recipe_(step.scaler.recipe),
        state_(pointer<float>(step.scaler.state)) {
    // x has the wider elements, so it is the codes that get transposed.
    const bool flip = prefers_transpose(step.x);
    const auto orient = [flip](const auto& matrix) { return flip ? matrix.transposed() : matrix; };
    x_ = orient(step.x);
    bool in_strips = x_.has_contiguous_rows();
    for (size_t i = 0; i < step.outs.size(); ++i) {
      const std::optional<Quantized>& out = step.outs[i];
      const std::optional<Matrix>& amax = step.amaxes[i];
      if (amax && recipe_.scaling == Scaling::delayed) given_amax_ = amax->address;
      if (!out) continue;
      const Output& output =
          outputs_[count_++] = {orient(*out), amax ? std::optional(orient(*amax)) : amax};
      in_strips &= output.codes.has_contiguous_rows() && !changes_along_rows(output.block);
    }
    tiling_ =
        in_strips ? Tiling::strips(x_, kInputStripCols) : Tiling::squares(x_, outputs_[0].block);
  }

  void run() const {
    switch (recipe_.scaling) {
      case Scaling::dynamic:
        run_dynamic();
        break;
      case Scaling::delayed:
        run_delayed();
        break;
      case Scaling::fixed:
        run_static();
        break;
    }
  }

  std::string explain() const {
    const bool twice = recipe_.scaling == Scaling::dynamic && !is_one_pass();
    const bool seeds = recipe_.scaling == Scaling::delayed && count_ > 0 && !given_amax_;
    return concat("outputs=", count_, " passes=", twice ? 2 : 1, seeds ? " (2 while unseeded)" : "",
                  " isa=", machine_.kernels.name, ' ', tiling_.explain(machine_.pool));
  }

  bool is_stale() const {
    return scaler_.replay_counter != 0 ? replay().is_stale() : scaler_.stale;
  }

 private:
  struct Output : Quantized {
    std::optional<Matrix> given_amaxes;
  };

  std::span<const Output> outputs() const { return {outputs_.data(), count_}; }

  /// Whether a tile's own elements settle its multipliers, so that x leaves memory only once.
  bool is_one_pass() const {
    return std::ranges::all_of(
        outputs(), [&](const Output& out) { return out.given_amaxes || tiling_.holds(out.block); });
  }

  void quantize_mx(const Tile& tile, const Output& out) const {
    const Matrix scales = tile.of_scales(out.scales, out.block);
    std::array<float, kMxLength> values{};
    const BlockValues factors{
        Matrix::dense(address_of(values.data()), DType::float32, scales.rows, scales.cols),
        out.block};
    const Tile whole{0, 0, tile.rows, tile.cols};
    if (out.given_amaxes) {
      copy_elements(tile.of_scales(*out.given_amaxes, out.block), factors.values);
    } else {
      measure_tile(machine_.kernels, tile.of(x_), whole, {&factors, 1});
    }
    const auto largest = std::bit_cast<u32>(largest_value(recipe_.format));
    std::array<u8, kMxLength> bytes;
    for (size_t i = 0; i < values.size(); ++i) {
      bytes[i] = static_cast<u8>(e8m0_for(std::bit_cast<u32>(supplied(values[i])), largest));
      values[i] = std::bit_cast<float>(e8m0_multiplier_bits(bytes[i]));
    }
    copy_elements(Matrix::dense(address_of(bytes.data()), scales.dtype, scales.rows, scales.cols),
                  scales);

    alignas(64) std::array<u8, size_t{kMxLength} * kMxLength> buffer;
    const Matrix staged =
        Matrix::dense(address_of(buffer.data()), recipe_.format, tile.rows, tile.cols);
    const Matrix codes = tile.of(out.codes);
    encode_into(codes.has_contiguous_rows() ? codes : staged, tile,
                {whole, factors.values, out.block});
    if (!codes.has_contiguous_rows()) copy_elements(staged, codes);
  }

  void run_dynamic() const {
    if (outputs_[0].block.is_mx()) {
      tiling_.for_each(machine_.pool, [&](const Tile& tile) {
        for (const Output& out : outputs()) quantize_mx(tile, out);
      });
      return;
    }
    std::array<BlockValues, 2> storage;
    size_t measured = 0;
    for (const Output& out : outputs()) {
      if (out.given_amaxes) {
        copy_elements(*out.given_amaxes, out.scales);
        change_each(out.scales, [&](float amax) { return multiplier(supplied(amax)); });
      } else {
        fill(out.scales, 0);
        storage[measured++] = {out.scales, out.block};
      }
    }
    const std::span amaxes(storage.data(), measured);
    const auto to_multipliers = [&](const Tile& tile) {
      for (const auto& [values, block] : amaxes) {
        change_each(tile.of_scales(values, block), [&](float amax) { return multiplier(amax); });
      }
    };

    if (is_one_pass() && !x_.empty()) {
      tiling_.for_each(machine_.pool, [&](const Tile& tile) {
        measure_tile(machine_.kernels, x_, tile, amaxes);
        to_multipliers(tile);
        encode_tile(tile);
      });
    } else {
      measure_all(amaxes);
      to_multipliers({0, 0, x_.rows, x_.cols});
      tiling_.for_each(machine_.pool, [&](const Tile& tile) { encode_tile(tile); });
    }
    for (const Output& out : outputs()) change_each(out.scales, [](float m) { return 1 / m; });
  }

  void run_static() const {
    const float scale = state_[kStateScale] != 0 ? state_[kStateScale] : scaler_.static_scale;
    encode_all(1 / scale, scale, {});
  }

  void run_delayed() const {
    const bool records = state_[kStateFrozen] == 0;
    const bool stale = is_stale();
    const float seeded = stale && records ? 0 : state_[kStateMultiplier];
    float amax = given_amax_ ? supplied(*pointer<float>(*given_amax_)) : 0;
    const BlockValues own{Matrix::dense(address_of(&amax), DType::float32, 1, 1), Block{}};
    const bool measures = !given_amax_ && (records || (seeded == 0 && count_ > 0));
    const std::span amaxes(&own, measures ? 1 : 0);

    if (seeded != 0) {
      encode_all(seeded, 1 / seeded, amaxes);
    } else {
      measure_all(amaxes);
      encode_all(multiplier(amax), 1 / multiplier(amax), {});
    }
    if (scaler_.replay_counter != 0) count_replay(stale && amax == state_[kStateHistory]);
    if (records) raise_to(state_[kStatePending], amax);
  }

  Replay replay() const {
    const auto bits = [&](int index) { return std::bit_cast<u32>(state_[index]); };
    return {*pointer<ReplayCounter>(scaler_.replay_counter),
            fingerprint_of(bits(kStateMultiplier), bits(kStateFrozen), bits(kStateHistory)),
            scaler_.stale};
  }

  void count_replay(bool is_borne_out) const {
    ReplayCounter& counter = *pointer<ReplayCounter>(scaler_.replay_counter);
    counter.mark = replay().mark(is_borne_out || std::atomic_ref(state_[kStatePending]) == 0);
    counter.progress += ReplayCounter::kOneReplay;
  }

  float multiplier(float amax) const {
    return multiplier_for(amax, recipe_.ceiling(), recipe_.power_of_two);
  }

  void measure_all(std::span<const BlockValues> amaxes) const {
    if (amaxes.empty()) return;
    tiling_.for_each(machine_.pool,
                     [&](const Tile& tile) { measure_tile(machine_.kernels, x_, tile, amaxes); });
  }

  /// Quantizes by one multiplier, and raises `amaxes` on the way.
  void encode_all(float by, float scale, std::span<const BlockValues> amaxes) const {
    if (count_ == 0 && amaxes.empty()) return;
    for (const Output& out : outputs()) fill(out.scales, by);
    tiling_.for_each(machine_.pool, [&](const Tile& tile) {
      measure_tile(machine_.kernels, x_, tile, amaxes);
      encode_tile(tile);
    });
    for (const Output& out : outputs()) fill(out.scales, scale);
  }

  void encode_tile(const Tile& tile) const {
    alignas(64) std::array<u8, Tiling::kSide * Tiling::kSide> buffer;
    const Matrix staged =
        Matrix::dense(address_of(buffer.data()), recipe_.format, tile.rows, tile.cols);
    bool is_staged = false;
    for (const Output& out : outputs()) {
      const Matrix codes = tile.of(out.codes);
      if (tiling_.tile_cols > Tiling::kSide || (count_ == 1 && codes.has_contiguous_rows())) {
        encode_into(codes, tile, {tile, out.scales, out.block});
        continue;
      }
      // Blocks that are their own transpose give both outputs the same codes.
      if (!is_staged || out.block != out.block.transposed()) {
        encode_into(staged, tile, {tile, out.scales, out.block});
      }
      is_staged = true;
      copy_elements(staged, codes);
    }
  }

  void encode_into(const Matrix& codes, const Tile& tile, const TileFactors& multipliers) const {
    const auto encode = machine_.kernels.encoder(x_.dtype, recipe_.format);
    // Encoding is bound by arithmetic, so the next tile comes from memory for free meanwhile.
    const bool is_last_across = tile.col + tile.cols == x_.cols;
    const i64 lookahead =
        is_last_across ? tile.rows * x_.pitch_bytes() : tile.cols * size_of(x_.dtype);
    TileRows rows(tile, x_);
    for (i64 row = 0; row < tile.rows; ++row) {
      encode(rows[row], tile.cols, {multipliers.of_row(row), recipe_.overflow_to_nan, lookahead},
             pointer<u8>(codes.at(row, 0)));
    }
  }

  const Machine& machine_;
  const ScalerView& scaler_;
  const Recipe& recipe_;
  float* state_;
  Matrix x_;
  std::array<Output, 2> outputs_;
  size_t count_ = 0;
  std::optional<Address> given_amax_;  ///< Of a delayed scaler, which may have no outputs.
  Tiling tiling_;
};

}  // namespace

void run(const Machine& machine, const Quantize& step) { Quantizer(machine, step).run(); }

ScalerView record_once(const Machine& machine, const ScalerView& scaler, const Matrix& amax) {
  const Quantize step{.scaler = scaler, .amaxes = {amax, amax}};
  const Quantizer quantizer(machine, step);
  ScalerView settled = scaler;
  settled.stale = quantizer.is_stale();
  settled.replay_counter = 0;
  quantizer.run();
  return settled;
}

std::string explain(const Machine& machine, const Quantize& step) {
  return concat("quantize ", step.x, ' ', step.x.dtype, " to ", step.scaler.recipe.format, ' ',
                Quantizer(machine, step).explain());
}

}  // namespace fp8rt::cpu
