/* The cases of README.md, in C99. It runs in the folder that holds their files. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

#include <cmocka.h>

#include "fp8rt.h"

enum { M = 5, N = 130, K = 136 };

typedef struct {
  uint64_t size;
  unsigned char bytes[2 * N * K]; /* w.bf16 is the longest. */
} File;

static fp8rt_error error = {sizeof error};
static fp8rt_context* cpu;
static fp8rt_tensor *x, *w, *bias;

static void check(fp8rt_status status) {
  if (status != FP8RT_OK) fail_msg("%s", error.message);
}

static File stored(const char* name) {
  File file = {0};
  FILE* stream = fopen(name, "rb");
  if (stream == NULL) fail_msg("cannot open %s", name);
  file.size = fread(file.bytes, 1, sizeof file.bytes, stream);
  assert_int_equal(fgetc(stream), EOF);
  assert_int_equal(fclose(stream), 0);
  return file;
}

static fp8rt_tensor* create(fp8rt_dtype dtype, int64_t rows, int64_t cols, fp8rt_block block) {
  const fp8rt_tensor_desc desc = {sizeof desc, dtype, rows, cols, .block = block};
  fp8rt_tensor* tensor = NULL;
  check(fp8rt_tensor_create(cpu, &desc, &tensor, &error));
  return tensor;
}

static fp8rt_tensor* load(const char* name, fp8rt_dtype dtype, int64_t rows, int64_t cols) {
  const File file = stored(name);
  fp8rt_tensor* tensor = create(dtype, rows, cols, FP8RT_BLOCK_TENSOR);
  check(fp8rt_tensor_upload(tensor, file.bytes, file.size, NULL, &error));
  return tensor;
}

static fp8rt_scaler* create_scaler(fp8rt_scaler_desc desc) {
  fp8rt_scaler* scaler = NULL;
  desc.struct_size = sizeof desc;
  check(fp8rt_scaler_create(cpu, &desc, &scaler, &error));
  return scaler;
}

static fp8rt_tensor* quantized(fp8rt_scaler* scaler, const fp8rt_tensor* input, fp8rt_block block) {
  fp8rt_scaler_desc recipe = {sizeof recipe};
  fp8rt_tensor_desc shape = {sizeof shape};
  check(fp8rt_scaler_describe(scaler, &recipe, &error));
  check(fp8rt_tensor_describe(input, &shape, &error));
  fp8rt_tensor* out = create(recipe.format, shape.rows, shape.cols, block);
  check(fp8rt_quantize(scaler, input, out, NULL, NULL, NULL, &error));
  return out;
}

/* A download is refused unless the file has exactly the tensor's size. */
static void assert_stored(const fp8rt_tensor* tensor, const char* name) {
  const File expected = stored(name);
  File actual = {0};
  check(fp8rt_tensor_download(tensor, actual.bytes, expected.size, NULL, &error));
  assert_memory_equal(actual.bytes, expected.bytes, expected.size);
}

static void assert_quantizes_x(fp8rt_scaler* scaler, fp8rt_block block, const char* codes_name,
                               const char* scales_name) {
  fp8rt_tensor* codes = quantized(scaler, x, block);
  fp8rt_tensor* scales = NULL;
  check(fp8rt_tensor_view_scales(codes, &scales, &error));
  assert_stored(codes, codes_name);
  assert_stored(scales, scales_name);
  fp8rt_tensor_destroy(scales);
  fp8rt_tensor_destroy(codes);
}

static void formats(void** state) {
  (void)state;
  const struct {
    fp8rt_dtype format;
    const char *codes, *scales;
  } cases[] = {{FP8RT_E4M3FN, "e4m3fn.codes", "e4m3fn.scales"},
               {FP8RT_E5M2, "e5m2.codes", "e5m2.scales"},
               {FP8RT_E4M3FNUZ, "e4m3fnuz.codes", "e4m3fnuz.scales"},
               {FP8RT_E5M2FNUZ, "e5m2fnuz.codes", "e5m2fnuz.scales"}};
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    fp8rt_scaler* dynamic = create_scaler((fp8rt_scaler_desc){.format = cases[i].format});
    assert_quantizes_x(dynamic, FP8RT_BLOCK_ROW, cases[i].codes, cases[i].scales);
    fp8rt_scaler_destroy(dynamic);
  }
}

static void product(void** state) {
  (void)state;
  fp8rt_scaler* dynamic =
      create_scaler((fp8rt_scaler_desc){.format = FP8RT_E4M3FN, .power_of_two = 1});
  fp8rt_tensor* a = quantized(dynamic, x, FP8RT_BLOCK_1X128);
  fp8rt_tensor* weight = quantized(dynamic, w, FP8RT_BLOCK_128X128);
  fp8rt_tensor* y = create(FP8RT_FLOAT32, M, N, FP8RT_BLOCK_TENSOR);
  fp8rt_tensor* b = NULL;
  const fp8rt_matmul_options options = {sizeof options, .bias = bias};
  check(fp8rt_tensor_view_transposed(weight, &b, &error));
  check(fp8rt_matmul(a, b, y, &options, NULL, &error));
  assert_stored(y, "product.f32");
  fp8rt_tensor_destroy(b);
  fp8rt_tensor_destroy(y);
  fp8rt_tensor_destroy(weight);
  fp8rt_tensor_destroy(a);
  fp8rt_scaler_destroy(dynamic);
}

static void saving(void** state) {
  (void)state;
  fp8rt_scaler* scaler = create_scaler((fp8rt_scaler_desc){
      .scaling = FP8RT_SCALING_DELAYED, .format = FP8RT_E5M2, .margin = 1, .history = 4});
  fp8rt_tensor_destroy(quantized(scaler, x, FP8RT_BLOCK_TENSOR));
  check(fp8rt_scaler_update(scaler, NULL, NULL, &error));
  fp8rt_tensor_destroy(quantized(scaler, w, FP8RT_BLOCK_TENSOR));

  const File expected = stored("scaler.saved");
  File actual = {0};
  check(fp8rt_scaler_save(scaler, actual.bytes, sizeof actual.bytes, &actual.size, NULL, &error));
  assert_int_equal(actual.size, expected.size);
  assert_memory_equal(actual.bytes, expected.bytes, expected.size);
  fp8rt_scaler_destroy(scaler);
}

static void resuming(void** state) {
  (void)state;
  const File saved = stored("scaler.saved");
  fp8rt_scaler* scaler = NULL;
  check(fp8rt_scaler_load(cpu, saved.bytes, saved.size, &scaler, &error));
  check(fp8rt_scaler_update(scaler, NULL, NULL, &error));
  assert_quantizes_x(scaler, FP8RT_BLOCK_TENSOR, "resumed.codes", "resumed.scales");
  fp8rt_scaler_destroy(scaler);
}

static int load_inputs(void** state) {
  (void)state;
  const fp8rt_context_options options = {sizeof options, .device = "cpu"};
  check(fp8rt_context_create(&options, &cpu, &error));
  x = load("x.f32", FP8RT_FLOAT32, M, K);
  w = load("w.bf16", FP8RT_BFLOAT16, N, K);
  bias = load("bias.f32", FP8RT_FLOAT32, 1, N);
  return 0;
}

static int destroy_inputs(void** state) {
  (void)state;
  fp8rt_tensor_destroy(bias);
  fp8rt_tensor_destroy(w);
  fp8rt_tensor_destroy(x);
  fp8rt_context_destroy(cpu);
  return 0;
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(formats), cmocka_unit_test(product),
                                     cmocka_unit_test(saving), cmocka_unit_test(resuming)};
  return cmocka_run_group_tests(tests, load_inputs, destroy_inputs);
}
