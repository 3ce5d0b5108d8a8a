#include "numbers.hpp"

#include <cmath>
#include <vector>

#include "block.hpp"

namespace lanes {
namespace {

struct Format {
  int bits;
  int mantissa_bits;
  int bias;
  bool is_fnuz;
  bool has_infinity;

  unsigned sign() const { return 1U << (bits - 1); }

  /// The magnitude that the fields would give if no pattern were special.
  float magnitude_of(unsigned code) const {
    const int exponent = static_cast<int>((code & (sign() - 1)) >> mantissa_bits);
    const unsigned mantissa =
        code % (1U << mantissa_bits) + (exponent != 0 ? 1U << mantissa_bits : 0);
    return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  }

  unsigned largest() const {
    if (is_fnuz) return sign() - 1;
    return sign() - 1 - (has_infinity ? 1U << mantissa_bits : 1);
  }

  float value_of(unsigned code, bool flush) const {
    const unsigned fields = code & (sign() - 1);
    float magnitude = flush && fields >> mantissa_bits == 0 ? 0 : magnitude_of(code);
    if (fields > largest()) magnitude = has_infinity && fields == largest() + 1 ? INFINITY : NAN;
    if (is_fnuz && code == sign()) return NAN;
    return code == fields ? magnitude : -magnitude;
  }
};

Format format_of(Element element, const Chip& chip) {
  const int fnuz = chip.is_fnuz ? 1 : 0;
  if (element == Element::fp8) return {8, 3, 7 + fnuz, chip.is_fnuz, false};
  if (element == Element::bf8) return {8, 2, 15 + fnuz, chip.is_fnuz, !chip.is_fnuz};
  return element == Element::f16 ? Format{16, 10, 15, false, true}
                                 : Format{16, 7, 127, false, true};
}

}  // namespace

std::span<const float> values_of(Element element, const Chip& chip) {
  static std::array<std::array<std::vector<float>, 4>, kChips.size()> tables;
  std::vector<float>& table = tables[&chip - kChips.data()][static_cast<size_t>(element)];
  if (table.empty()) {
    const Format format = format_of(element, chip);
    for (unsigned code = 0; code < 2 * format.sign(); ++code) {
      table.push_back(format.value_of(code, chip.flushes_operands));
    }
  }
  return table;
}

/// It does not saturate. Which of the OCP NaNs the hardware writes is not known here, so this picks
/// the one that the contract does not.
unsigned lanes_encode(Element element, float value) {
  const Format format = format_of(element, running_chip());
  const unsigned nan = format.is_fnuz ? 0x80 : 0xFF;
  if (!std::isfinite(value)) return nan;
  int exponent = 0;
  std::frexp(value, &exponent);
  const int field = value == 0 ? 1 : std::max(exponent - 1 + format.bias, 1);
  const float steps = std::ldexp(std::fabs(value), format.bias + format.mantissa_bits - field);
  const auto code =
      static_cast<unsigned>(((field - 1) << format.mantissa_bits) + std::lrint(steps));
  if (code > format.largest()) return nan;
  return std::signbit(value) && (code != 0 || !format.is_fnuz) ? code | 0x80 : code;
}

}  // namespace lanes
