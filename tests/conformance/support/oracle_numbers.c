#include <math.h>
#include <string.h>

#include "oracle.h"

typedef struct {
  int bits, mantissa_bits, bias;
  uint32_t last_finite;  // The code of the largest value.
  bool has_infinity;     // If so, it is the next code.
  bool has_negative_zero;
  double* magnitudes;  // Of the codes up to last_finite + 1, as if none of them were special.
} Format;

static double float16_table[1 << 15], bfloat16_table[1 << 15], fp8_tables[4][(1 << 7) + 1];

static const Format kFormats[] = {
    [FP8RT_FLOAT32] = {32, 23, 127},
    [FP8RT_UINT8] = {8},
    [FP8RT_INT32] = {32},
    [FP8RT_E8M0FNU] = {8},
    [FP8RT_FLOAT16] = {16, 10, 15, 0x7BFF, true, true, float16_table},
    [FP8RT_BFLOAT16] = {16, 7, 127, 0x7F7F, true, true, bfloat16_table},
    [FP8RT_E4M3FN] = {8, 3, 7, 0x7E, false, true, fp8_tables[0]},
    [FP8RT_E5M2] = {8, 2, 15, 0x7B, true, true, fp8_tables[1]},
    [FP8RT_E4M3FNUZ] = {8, 3, 8, 0x7F, false, false, fp8_tables[2]},
    [FP8RT_E5M2FNUZ] = {8, 2, 16, 0x7F, false, false, fp8_tables[3]},
};

void oracle_initialize(void) {
  for (size_t dtype = 0; dtype < sizeof kFormats / sizeof *kFormats; ++dtype) {
    const Format* format = &kFormats[dtype];
    for (uint32_t code = 0; format->magnitudes && code <= format->last_finite + 1; ++code) {
      const uint32_t steps = 1U << format->mantissa_bits;
      const int exponent = (int)(code / steps);
      const double fraction = (double)(code % steps) / steps;
      format->magnitudes[code] = exponent == 0 ? ldexp(fraction, 1 - format->bias)
                                               : ldexp(1 + fraction, exponent - format->bias);
    }
  }
}

int size_of(fp8rt_dtype dtype) { return kFormats[dtype].bits / 8; }

bool is_fp8(fp8rt_dtype dtype) { return dtype >= FP8RT_E4M3FN && dtype <= FP8RT_E5M2FNUZ; }

float largest_value(fp8rt_dtype format) { return decode(format, kFormats[format].last_finite); }

uint32_t nan_code(fp8rt_dtype format) {
  const uint32_t sign = 1U << (kFormats[format].bits - 1);
  return kFormats[format].has_negative_zero ? sign - 1 : sign;
}

float decode(fp8rt_dtype dtype, uint32_t bits) {
  if (dtype == FP8RT_FLOAT32) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  if (dtype == FP8RT_E8M0FNU) return bits == 255 ? NAN : ldexpf(1, (int)bits - 127);
  const Format* format = &kFormats[dtype];
  const uint32_t sign = 1U << (format->bits - 1);
  const uint32_t code = bits & (sign - 1);
  if (bits == sign && !format->has_negative_zero) return NAN;
  if (code > format->last_finite + format->has_infinity) return NAN;
  const float magnitude = code > format->last_finite ? INFINITY : (float)format->magnitudes[code];
  return copysignf(magnitude, bits & sign ? -1.0F : 1.0F);
}

// The last code that is no larger than `magnitude`, as if there were no end to the codes.
static uint32_t code_below(const Format* format, float magnitude) {
  const double* magnitudes = format->magnitudes;
  if (magnitude < magnitudes[1 << format->mantissa_bits])
    return (uint32_t)(magnitude / magnitudes[1]);
  uint32_t bits = 0;
  memcpy(&bits, &magnitude, sizeof bits);
  return (bits >> (23 - format->mantissa_bits)) - ((127 - format->bias) << format->mantissa_bits);
}

// The code up to `last` whose value is nearest to `magnitude`. A tie goes to the even one.
static uint32_t nearest_code(const Format* format, uint32_t last, float magnitude) {
  const double* magnitudes = format->magnitudes;
  const uint32_t below = code_below(format, magnitude);
  const uint32_t above = below + 1;
  if (below >= last) return last;
  const double tie = (magnitudes[below] + magnitudes[above]) / 2;
  if (magnitude == tie) return below % 2 == 0 ? below : above;
  return below + (magnitude > tie);
}

uint32_t encode(fp8rt_dtype dtype, float value) {
  if (dtype == FP8RT_FLOAT32) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
  }
  if (dtype == FP8RT_E8M0FNU) return isnan(value) ? 255 : (uint32_t)(ilogbf(value) + 127);
  if (isnan(value)) return nan_code(dtype);
  const Format* format = &kFormats[dtype];
  const uint32_t last = format->last_finite + (is_fp8(dtype) ? 0 : 1);
  const uint32_t code = nearest_code(format, last, fabsf(value));
  const bool negative = signbit(value) && (code != 0 || format->has_negative_zero);
  return code | (uint32_t)negative << (format->bits - 1);
}

double spacing_at(fp8rt_dtype dtype, double value) {
  const Format* format = &kFormats[dtype];
  const double smallest_normal = ldexp(1, 1 - format->bias);
  return ldexp(1, ilogb(fmax(fabs(value), smallest_normal)) - format->mantissa_bits);
}

Point oracle_activation(fp8rt_activation activation, double x) {
  const double pi = acos(-1);
  if (activation == FP8RT_ACTIVATION_SILU) {
    const double sigmoid = 1 / (1 + exp(-x));
    return (Point){x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid)};
  }
  if (activation == FP8RT_ACTIVATION_GELU) {
    const double below = erfc(-x / sqrt(2)) / 2;
    return (Point){x * below, below + x * exp(-x * x / 2) / sqrt(2 * pi)};
  }
  if (activation == FP8RT_ACTIVATION_GELU_TANH) {
    const double t = tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x));
    const double rate = sqrt(2 / pi) * (1 + 3 * 0.044715 * x * x);
    return (Point){x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) * rate / 2};
  }
  if (isnan(x)) return (Point){x, x};
  if (x <= 0) return (Point){0, 0};
  return activation == FP8RT_ACTIVATION_RELU ? (Point){x, 1} : (Point){x * x, 2 * x};
}
