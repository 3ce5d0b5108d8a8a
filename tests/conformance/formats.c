// Which formats a device prefers, and how a checkpoint reaches the fnuz ones.
#include <math.h>

#include "support/matrix.h"

TEST(formats, each_architecture_names_its_native_ones) {
  const struct {
    const char* architecture;
    bool fnuz;
    bool in_hardware;
  } gpus[] = {{"sm_80", false, false}, {"sm_86", false, false}, {"sm_87", false, false},
              {"sm_89", false, true},  {"sm_90", false, true},  {"sm_120", false, true},
              {"sm_100", false, true}, {"sm_121", false, true}, {"gfx90a", false, false},
              {"gfx942", true, true},  {"gfx950", false, true}, {"gfx1201", false, true}};
  if (!on_gpu()) EXPECT(native_formats().e4m3 == FP8RT_E4M3FN && !native_formats().in_hardware);
  for (int i = 0; i < COUNT(gpus); ++i) {
    note("%s", gpus[i].architecture);
    context =
        new_context(SIZED(fp8rt_context_options, .offline_architecture = gpus[i].architecture));
    const fp8rt_formats formats = native_formats();
    EXPECT(formats.e4m3 == (gpus[i].fnuz ? FP8RT_E4M3FNUZ : FP8RT_E4M3FN));
    EXPECT(formats.e5m2 == (gpus[i].fnuz ? FP8RT_E5M2FNUZ : FP8RT_E5M2));
    EXPECT((formats.in_hardware != 0) == gpus[i].in_hardware);
  }
}

static float real_at(const Quantized* x, int64_t row, int64_t col) {
  return get(x->codes, row, col) * scale_at(x, row, col);
}

TEST(formats, a_copy_from_e4m3fn_to_e4m3fnuz_keeps_every_value) {
  for (int i = 0; i < sized(24, 6); ++i) {
    const fp8rt_block block = kBlocks[i % COUNT(kBlocks)];
    const int64_t rows = 16 + random_size(280);
    const int64_t cols = 16 + random_size(280);
    const Quantized* x =
        new_quantized("x", FP8RT_E4M3FN, rows, cols, block, (Layout){kDense}, (Layout){kOddPitch});
    Quantized* out = new_quantized("out", FP8RT_E4M3FNUZ, rows, cols, block, random_output_layout(),
                                   random_output_layout());
    FOR_EACH_ELEMENT(x->codes, row, col) set_bits(x->codes, row, col, (row * cols + col) % 256);
    FOR_EACH_ELEMENT(x->scales, row, col) set(x->scales, row, col, 0.001F + random_uniform());
    push(x->codes);
    push(x->scales);
    OK(fp8rt_copy, x->tensor, out->tensor, NULL);
    pull_quantized(out);

    Differences differences = {"out"};
    FOR_EACH_ELEMENT(x->codes, row, col) {
      const float got = real_at(out, row, col);
      const float expected = real_at(x, row, col);
      if (isnan(expected) ? !isnan(got) : got != expected) {
        add_difference(&differences, row, col, got, expected);
      }
    }
    report_differences(&differences, rows * cols);
    INVALID("e4m3fnuz|keeps the dtype", fp8rt_copy, out->tensor, x->tensor, NULL);
    end_case();
  }
}

TEST(formats, a_copy_casts_between_float_types) {
  for (int i = 0; i < sized(45, 9); ++i) {
    const fp8rt_dtype from = kFloatTypes[i % 3];
    const fp8rt_dtype to = kFloatTypes[i / 3 % 3];
    if (from == to) continue;
    Matrix* x = new_matrix("x", from, random_size(sized(200, 40)), random_size(1200),
                           random_input_layout());
    Matrix* out = new_matrix("out", to, x->rows, x->cols, random_output_layout());
    fill_bits(x);
    OK(fp8rt_copy, x->tensor, out->tensor, NULL);
    pull(out);
    expect_values(out, values_of(x));
    end_case();
  }
}
