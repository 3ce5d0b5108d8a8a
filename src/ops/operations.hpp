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

/// Invalid unless the scaler writes this tensor's format and block.
void check_scaler_serves(const Scaler& scaler, const char* name, const Quantized& out);

// ---- matmul.cpp

struct MatmulOptions {
  const Tensor* bias = nullptr;
  const Scaler* out_scaler = nullptr;
  bool accumulate = false;
  bool fast_accum = false;
  std::string_view config;
};

void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const MatmulOptions& options,
            const Run& run);

// ---- linear.cpp

/// The values are those of fp8rt_recipe.
enum class LayerRecipe : i32 { tensor = 0, row = 1, block = 2 };

/// Any scaler may be null.
struct LinearOptions {
  LayerRecipe recipe = LayerRecipe::tensor;
  bool fast_accum = false;
  bool accumulate = false;
  const Scaler* input_scaler = nullptr;
  const Scaler* weight_scaler = nullptr;
  const Scaler* gradient_scaler = nullptr;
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

}  // namespace fp8rt::ops
