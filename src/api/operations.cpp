#include "api/handles.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

FP8RT_EXPORT fp8rt_status fp8rt_quantize(fp8rt_scaler* scaler, const fp8rt_tensor* x,
                                         fp8rt_tensor* out, fp8rt_tensor* out_transposed,
                                         const fp8rt_quantize_options* options,
                                         const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const fp8rt_quantize_options given = read_struct("options", options);
    ops::quantize(
        scaler_of(scaler), required("x", x),
        {out, out_transposed, given.amax, given.amax_transposed, text_or_empty(given.config)},
        run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_dequantize(const fp8rt_tensor* x, fp8rt_tensor* out,
                                           const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::dequantize(required("x", x), required("out", out), run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_amax(const fp8rt_tensor* x, fp8rt_block block, fp8rt_tensor* out,
                                     const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::amax(required("x", x), block_from(block), required("out", out), run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_copy(const fp8rt_tensor* x, fp8rt_tensor* out, const fp8rt_run* run,
                                     fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::copy(required("x", x), required("out", out), run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_matmul(const fp8rt_tensor* a, const fp8rt_tensor* b,
                                       fp8rt_tensor* out, const fp8rt_matmul_options* options,
                                       const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const fp8rt_matmul_options given = read_struct("options", options);
    ops::matmul(required("a", a), required("b", b), required("out", out),
                {.bias = given.bias,
                 .out_scaler = scaler_or_null(given.out_scaler),
                 .accumulate = given.accumulate != 0,
                 .fast_accum = given.fast_accum != 0,
                 .config = text_or_empty(given.config)},
                run_from(run));
  });
}
