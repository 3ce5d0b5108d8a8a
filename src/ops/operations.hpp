// The operations behind the C ABI. Each checks its arguments, for every device, and submits steps.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/call.hpp"

namespace fp8rt::ops {

// ---- device.cpp

/// Opens the device that the settings or the environment name, or else the best one.
std::shared_ptr<Context> open_context(Settings settings);

std::string describe_system(const Settings& settings);

// ---- transfer.cpp

void upload(const Tensor& tensor, const void* host, u64 bytes, const Run& run);
void download(const Tensor& tensor, void* host, u64 bytes, const Run& run);

// ---- scaling.cpp

void initialize(const Scaler& scaler, const Run& run);
void reset(const Scaler& scaler, const Run& run);
void freeze(const Scaler& scaler, bool frozen, const Run& run);

/// The amaxes may be null.
void update(const Scaler& scaler, const Tensor* amax, const Run& run);
void update(const Group& group, const Tensor* amaxes, const Run& run);
void gather(const Group& group, const Tensor& amaxes, const Run& run);

std::string save(const Scaler& scaler, const Run& run);
void restore(Scaler& scaler, std::string_view bytes, const Run& run);

// ---- quantize.cpp

/// Any of these may be null.
struct QuantizeArguments {
  const Tensor* out = nullptr;
  const Tensor* out_transposed = nullptr;
  const Tensor* amax = nullptr;
  const Tensor* amax_transposed = nullptr;
  std::string_view config;
};

void quantize(const Scaler& scaler, const Tensor& x, const QuantizeArguments& arguments,
              const Run& run);
void dequantize(const Tensor& x, const Tensor& out, const Run& run);
void amax(const Tensor& x, Block block, const Tensor& out, const Run& run);
void copy(const Tensor& x, const Tensor& out, const Run& run);

/// Adds the steps that copy a matrix or a stack of any dtype.
void add_copy(Call& call, const Matrix& x, const Matrix& out);
/// Invalid unless the scaler writes this tensor's format and block.
void check_scaler_serves(const Scaler& scaler, const char* name, const Quantized& out);
void check_margin_suits(const char* name, const Recipe& recipe, Block block);
/// Checks and declares an FP8 output that has the shape of `source`, for that `reason`.
Quantized use_output(Call& call, const Scaler& scaler, const char* name, const Tensor& out,
                     const Matrix& source, const char* reason);

// ---- matmul.cpp

struct MatmulOptions {
  const Tensor* bias = nullptr;
  const Scaler* out_scaler = nullptr;
  bool accumulate = false;
  bool fast_accum = false;
  std::string_view config;
  const Tensor* residual = nullptr;
  float alpha = 1;
  float beta = 1;
  std::optional<Activation> activation;
};

void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const MatmulOptions& options,
            const Run& run);

/// The checks that every form of matmul makes.
/// The FP8 factors of a product are both MXFP8, or neither.
void check_scales_pair(const char* name, Block block, const char* other_name, Block other);
void check_matmul(const Quantized& a, const Quantized& b, const Quantized& out,
                  const MatmulOptions& options);

/// Checks and declares a residual, and gives it to a step whose output is called `out_name`.
void use_residual(Call& call, const Tensor& residual, const char* out_name, Matmul& step);

// ---- linear.cpp

/// The values are those of fp8rt_recipe.
enum class LayerRecipe : i32 { tensor = 0, row = 1, block = 2, mx = 3 };

/// Any scaler may be null.
struct LinearOptions {
  LayerRecipe recipe = LayerRecipe::tensor;
  bool fast_accum = false;
  bool accumulate = false;
  const Scaler* input_scaler = nullptr;
  const Scaler* weight_scaler = nullptr;
  const Scaler* gradient_scaler = nullptr;
  const Tensor* grad_y_transposed = nullptr;
  bool accumulate_grad_x = false;
  const Tensor* residual = nullptr;
};

/// The transposes of the input and of the weight. Either may be null.
struct Saved {
  const Tensor* input = nullptr;
  const Tensor* weight = nullptr;
};

/// Any may be null.
struct Gradients {
  const Tensor* x = nullptr;
  const Tensor* weight = nullptr;
  const Tensor* bias = nullptr;
};

/// The format, shape and block of what `linear_forward` saves.
Quantized saved_input_of(const Tensor& x, const Tensor& weight, const LinearOptions& options);
Quantized saved_weight_of(const Tensor& x, const Tensor& weight, const LinearOptions& options);

void linear_forward(const Tensor& x, const Tensor& weight, const Tensor* bias, const Tensor& y,
                    Saved saved, const LinearOptions& options, const Run& run);
void linear_backward(const Tensor& grad_y, Saved saved, Gradients gradients,
                     const LinearOptions& options, const Run& run);

// ---- grouped.cpp

/// The options that group an operation's rows.
struct Grouping {
  const Tensor* ends = nullptr;
  const Tensor* counts = nullptr;
  i64 expected_rows = 0;

  bool is_set() const { return ends != nullptr || counts != nullptr || expected_rows != 0; }
};

struct MatmulGrouping : Grouping {
  i64 total_rows = 0;
  bool ragged_k = false;
  bool keep_unused_rows = false;

  bool is_dense() const { return !is_set() && total_rows == 0 && !ragged_k && !keep_unused_rows; }
};

/// Of grouped rows, or without a grouping of stacks.
void grouped_quantize(const Scaler& scaler, const Tensor& x, const QuantizeArguments& arguments,
                      const Grouping& grouping, const Run& run);
void grouped_matmul(const Tensor& a, const Tensor& b, const Tensor& out,
                    const MatmulOptions& options, const MatmulGrouping& grouping, const Run& run);

// ---- grouped_linear.cpp

Quantized saved_input_of(const Tensor& x, const Tensor& weight, const LinearOptions& options,
                         const Grouping& grouping);
void grouped_linear_forward(const Tensor& x, const Tensor& weight, const Tensor* bias,
                            const Tensor& y, Saved saved, const LinearOptions& options,
                            const Grouping& grouping, const Run& run);
void grouped_linear_backward(const Tensor& grad_y, Saved saved, Gradients gradients,
                             const LinearOptions& options, const Grouping& grouping,
                             const Run& run);

// ---- experts.cpp

struct ExpertsInputs {
  const Tensor& x;
  const Tensor& ids;
  const Tensor& weights;
  const Tensor& up;
  const Tensor& down;
};

struct ExpertsOptions {
  LayerRecipe recipe = LayerRecipe::tensor;
  Activation activation = Activation::silu;
  float clamp = 0;
  bool fast_accum = false;
  bool accumulate = false;
  i64 expected_rows = 0;
  const Tensor* up_bias = nullptr;
  const Tensor* down_bias = nullptr;
};

/// Any may be null.
struct ExpertsGradients {
  const Tensor* x = nullptr;
  const Tensor* weights = nullptr;
  const Tensor* up = nullptr;
  const Tensor* down = nullptr;
  const Tensor* up_bias = nullptr;
  const Tensor* down_bias = nullptr;
};

void experts_forward(const ExpertsInputs& inputs, const Tensor& y, const Tensor* saved,
                     const ExpertsOptions& options, const Run& run);
void experts_backward(const Tensor& grad_y, const ExpertsInputs& inputs, const Tensor& saved,
                      const ExpertsGradients& gradients, const ExpertsOptions& options,
                      const Run& run);

// ---- norm_activation.cpp

/// As fp8rt_output.
struct Output {
  const Tensor* values = nullptr;
  const Scaler* scaler = nullptr;
  const Tensor* quantized = nullptr;
  const Tensor* transposed = nullptr;
};

struct NormOptions {
  bool centers = false;  ///< It is LayerNorm.
  float epsilon = 0;
  bool zero_centered = false;
  bool accumulate = false;
  const Tensor* weight = nullptr;
  const Tensor* bias = nullptr;
};

struct NormGradients {
  Output x;
  const Tensor* weight = nullptr;
  const Tensor* bias = nullptr;
};

void norm_forward(const Tensor& x, const Tensor* residual, const Tensor* sum, const Output& y,
                  const NormOptions& options, const Run& run);
void norm_backward(const Tensor& grad_y, const Tensor& x, const Tensor* grad_sum,
                   const NormGradients& gradients, const NormOptions& options, const Run& run);

struct ActivationOptions {
  Activation kind = Activation::silu;
  float clamp = 0;
  bool packed = false;
};

struct ActivationOutputs {
  Output grad_x;
  std::optional<Output> grad_up;
  std::optional<Output> y;
};

void activation_forward(const Tensor& x, const Tensor* up, const Output& y,
                        const ActivationOptions& options, const Run& run);
void activation_backward(const Tensor& grad_y, const Tensor& x, const Tensor* up,
                         const ActivationOutputs& outputs, const ActivationOptions& options,
                         const Run& run);

}  // namespace fp8rt::ops
