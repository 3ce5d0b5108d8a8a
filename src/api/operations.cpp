#include "api/handles.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

namespace {

ops::LinearOptions linear_options_from(const fp8rt_linear_options* options) {
  const fp8rt_linear_options given = read_struct("options", options);
  check_enum("recipe", given.recipe, FP8RT_RECIPE_BLOCK, "fp8rt_recipe");
  return {.recipe = static_cast<ops::LayerRecipe>(given.recipe),
          .fast_accum = given.fast_accum != 0,
          .accumulate = given.accumulate != 0,
          .input_scaler = scaler_or_null(given.input_scaler),
          .weight_scaler = scaler_or_null(given.weight_scaler),
          .gradient_scaler = scaler_or_null(given.gradient_scaler),
          .grad_y_transposed = given.grad_y_transposed,
          .accumulate_grad_x = given.accumulate_grad_x != 0};
}

ops::Output output_from(const char* name, const fp8rt_output* output) {
  const fp8rt_output given = read_required_struct(name, output);
  return {given.values, scaler_or_null(given.scaler), given.quantized, given.transposed};
}

std::optional<ops::Output> output_or_none(const char* name, const fp8rt_output* output) {
  if (output == nullptr) return std::nullopt;
  return output_from(name, output);
}

ops::NormOptions norm_options_from(const fp8rt_norm_options* options) {
  const fp8rt_norm_options given = read_struct("options", options);
  check_enum("norm", given.norm, FP8RT_NORM_LAYER, "fp8rt_norm");
  return {.centers = given.norm == FP8RT_NORM_LAYER,
          .epsilon = given.epsilon,
          .zero_centered = given.zero_centered != 0,
          .accumulate = given.accumulate != 0,
          .weight = given.weight,
          .bias = given.bias};
}

ops::ActivationOptions activation_options_from(const fp8rt_activation_options* options) {
  const fp8rt_activation_options given = read_struct("options", options);
  check_enum("activation", given.activation, FP8RT_ACTIVATION_RELU_SQUARED, "fp8rt_activation");
  return {static_cast<Activation>(given.activation), given.clamp, given.packed != 0};
}

fp8rt_tensor_desc desc_to_create(const Quantized& saved) {
  return {.dtype = static_cast<fp8rt_dtype>(saved.codes.dtype),
          .rows = saved.codes.rows,
          .cols = saved.codes.cols,
          .block = block_value(saved.block)};
}

}  // namespace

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

FP8RT_EXPORT fp8rt_status fp8rt_linear_describe_saved(
    const fp8rt_tensor* x, const fp8rt_tensor* weight, fp8rt_tensor_desc* saved_input,
    fp8rt_tensor_desc* saved_weight, const fp8rt_linear_options* options, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const ops::LinearOptions given = linear_options_from(options);
    const Quantized input =
        ops::saved_input_of(required("x", x), required("weight", weight), given);
    if (saved_input != nullptr) check_struct_size("saved_input", *saved_input);
    if (saved_weight != nullptr) {
      write_struct("saved_weight", saved_weight,
                   desc_to_create(ops::saved_weight_of(*x, *weight, given)));
    }
    if (saved_input != nullptr) write_struct("saved_input", saved_input, desc_to_create(input));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_linear_forward(const fp8rt_tensor* x, const fp8rt_tensor* weight,
                                               const fp8rt_tensor* bias, fp8rt_tensor* y,
                                               fp8rt_tensor* saved_input,
                                               fp8rt_tensor* saved_weight,
                                               const fp8rt_linear_options* options,
                                               const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::linear_forward(required("x", x), required("weight", weight), bias, required("y", y),
                        {saved_input, saved_weight}, linear_options_from(options), run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_linear_backward(
    const fp8rt_tensor* grad_y, const fp8rt_tensor* saved_input, const fp8rt_tensor* saved_weight,
    fp8rt_tensor* grad_x, fp8rt_tensor* grad_weight, fp8rt_tensor* grad_bias,
    const fp8rt_linear_options* options, const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::linear_backward(required("grad_y", grad_y), {saved_input, saved_weight},
                         {grad_x, grad_weight, grad_bias}, linear_options_from(options),
                         run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_norm_forward(const fp8rt_tensor* x, const fp8rt_tensor* residual,
                                             fp8rt_tensor* sum, const fp8rt_output* y,
                                             const fp8rt_norm_options* options,
                                             const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::norm_forward(required("x", x), residual, sum, output_from("y", y),
                      norm_options_from(options), run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_norm_backward(const fp8rt_tensor* grad_y, const fp8rt_tensor* x,
                                              const fp8rt_tensor* grad_sum,
                                              const fp8rt_output* grad_x, fp8rt_tensor* grad_weight,
                                              fp8rt_tensor* grad_bias,
                                              const fp8rt_norm_options* options,
                                              const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::norm_backward(required("grad_y", grad_y), required("x", x), grad_sum,
                       {output_from("grad_x", grad_x), grad_weight, grad_bias},
                       norm_options_from(options), run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_activation_forward(const fp8rt_tensor* x, const fp8rt_tensor* up,
                                                   const fp8rt_output* y,
                                                   const fp8rt_activation_options* options,
                                                   const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::activation_forward(required("x", x), up, output_from("y", y),
                            activation_options_from(options), run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_activation_backward(
    const fp8rt_tensor* grad_y, const fp8rt_tensor* x, const fp8rt_tensor* up,
    const fp8rt_output* grad_x, const fp8rt_output* grad_up, const fp8rt_output* y,
    const fp8rt_activation_options* options, const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::activation_backward(
        required("grad_y", grad_y), required("x", x), up,
        {output_from("grad_x", grad_x), output_or_none("grad_up", grad_up), output_or_none("y", y)},
        activation_options_from(options), run_from(run));
  });
}
