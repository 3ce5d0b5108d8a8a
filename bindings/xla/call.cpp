#include "call.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <sstream>
#include <utility>
#include <variant>

namespace fp8rt::ffi {
namespace {

/// Changes whenever a description's meaning does, since JAX's cache keeps old executables.
constexpr int32_t kVersion = 2;
/// What XLA promises of every buffer, a caller's arrays included.
constexpr int32_t kAlignment = 16;
/// In the order of Call::Operation.
constexpr std::array<std::string_view, 8> kTargets{
    "fp8rt_quantize",           "fp8rt_matmul",
    "fp8rt_linear_backward",    "fp8rt_scaler_update",
    "fp8rt_norm_forward",       "fp8rt_norm_backward",
    "fp8rt_activation_forward", "fp8rt_activation_backward"};

[[noreturn]] void mismatch(const std::string& what) {
  throw Failure(FP8RT_INVALID, "this custom call's " + what +
                                   " does not suit libfp8rt_xla; compile the function again with "
                                   "the installed fp8rt.jax");
}

using Fields = std::map<std::string_view, std::variant<int32_t*, int64_t*, float*>>;

/// Reads "word name=value ..." into the fields of those names, and gives the word.
std::string parse(const std::string& clause, const Fields& fields) {
  std::istringstream text(clause);
  std::string word;
  text >> word;
  for (std::string name; std::getline(text >> std::ws, name, '=');) {
    const auto field = fields.find(name);
    const auto read = [&text](auto* value) { return static_cast<bool>(text >> *value); };
    if (field == fields.end() || !std::visit(read, field->second)) mismatch("field " + name);
  }
  return word;
}

fp8rt_scaler_desc parse_scaler(const std::string& clause) {
  fp8rt_scaler_desc desc{.struct_size = sizeof desc};
  parse(clause, {{"scaling", &desc.scaling},
                 {"format", &desc.format},
                 {"margin", &desc.margin},
                 {"power_of_two", &desc.power_of_two},
                 {"history", &desc.history},
                 {"algorithm", &desc.algorithm},
                 {"overflow", &desc.overflow}});
  // Any valid value will do: kernels read the one in the state.
  if (desc.scaling == FP8RT_SCALING_STATIC) desc.scale = 1;
  return desc;
}

int64_t state_length(const fp8rt_scaler_desc& desc) {
  return int64_t{FP8RT_STATE_HISTORY} + desc.history;
}

fp8rt_output output(fp8rt_tensor* values, fp8rt_scaler* scaler, fp8rt_tensor* quantized,
                    fp8rt_tensor* transposed) {
  return {.struct_size = sizeof(fp8rt_output),
          .values = values,
          .scaler = quantized != nullptr || transposed != nullptr ? scaler : nullptr,
          .quantized = quantized,
          .transposed = transposed};
}

struct DtypeTraits {
  uint64_t bytes;
  bool has_scales;
};

DtypeTraits traits_of(fp8rt_dtype dtype) {
  switch (dtype) {
    case FP8RT_FLOAT32:
    case FP8RT_INT32:
      return {4, false};
    case FP8RT_FLOAT16:
    case FP8RT_BFLOAT16:
      return {2, false};
    case FP8RT_E8M0FNU:
      return {1, false};
    case FP8RT_E4M3FN:
    case FP8RT_E5M2:
    case FP8RT_E4M3FNUZ:
    case FP8RT_E5M2FNUZ:
      return {1, true};
    default:
      mismatch("dtype");
  }
}

fp8rt_tensor_desc describe(const fp8rt_tensor* tensor) {
  fp8rt_tensor_desc desc{.struct_size = sizeof desc};
  checked(fp8rt_tensor_describe, tensor, &desc);
  return desc;
}

uint64_t bytes_spanned(const fp8rt_tensor* tensor) {
  const fp8rt_tensor_desc desc = describe(tensor);
  if (desc.rows == 0 || desc.cols == 0) return 0;
  if (desc.row_stride < 0 || desc.col_stride < 0 || desc.matrix_stride < 0) mismatch("stride");
  const int64_t last = std::max<int64_t>(desc.matrices - 1, 0) * desc.matrix_stride +
                       (desc.rows - 1) * desc.row_stride + (desc.cols - 1) * desc.col_stride;
  return static_cast<uint64_t>(last + 1) * traits_of(desc.dtype).bytes;
}

}  // namespace

Call::Call(fp8rt_context* context, std::string_view description) : context_(context) {
  std::istringstream text{std::string(description)};
  std::vector<std::string> clauses;
  for (std::string clause; std::getline(text, clause, ';');) clauses.push_back(clause);
  if (clauses.size() < 3) mismatch("description");

  int32_t version = 0;
  const std::string target = parse(clauses[0], {{"version", &version},
                                                {"fast_accum", &matmul_.fast_accum},
                                                {"recipe", &linear_.recipe},
                                                {"norm", &norm_.norm},
                                                {"epsilon", &norm_.epsilon},
                                                {"zero_centered", &norm_.zero_centered},
                                                {"activation", &activation_.activation},
                                                {"clamp", &activation_.clamp},
                                                {"packed", &activation_.packed}});
  if (version != kVersion) mismatch("version");
  const auto index = std::ranges::find(kTargets, target) - kTargets.begin();
  if (index == std::ssize(kTargets)) mismatch("operation");
  operation_ = static_cast<Operation>(index);

  const size_t first_tensor = operation_ == Operation::activation_backward ? 3 : 2;
  if (clauses.size() > first_tensor + kMostTensors) mismatch("description");
  for (size_t i = 1; i < first_tensor; ++i) scalers_.push_back(parse_scaler(clauses[i]));
  for (size_t i = first_tensor; i < clauses.size(); ++i) {
    operands_.push_back(parse_operand(clauses[i]));
  }
}

Call::Operand Call::parse_operand(const std::string& text) const {
  fp8rt_tensor_desc desc{.struct_size = sizeof desc, .alignment = kAlignment};
  const std::string role = parse(text, {{"dtype", &desc.dtype},
                                        {"rows", &desc.rows},
                                        {"cols", &desc.cols},
                                        {"row_stride", &desc.row_stride},
                                        {"col_stride", &desc.col_stride},
                                        {"block", &desc.block},
                                        {"scales_row_stride", &desc.scales_row_stride},
                                        {"scales_col_stride", &desc.scales_col_stride},
                                        {"matrices", &desc.matrices},
                                        {"matrix_stride", &desc.matrix_stride},
                                        {"scales_matrix_stride", &desc.scales_matrix_stride},
                                        {"scales_groups", &desc.scales_groups}});
  if (role == "none") return {};
  const auto tensor = create<fp8rt_tensor>(fp8rt_tensor_wrap, context_, &desc);
  Operand operand{.desc = desc,
                  .is_result = role == "write",
                  .has_scales = traits_of(desc.dtype).has_scales,
                  .bytes = bytes_spanned(tensor.get())};
  if (operand.has_scales) {
    // The library knows a block's size and its scales' dtype.
    const auto scales = create<fp8rt_tensor>(fp8rt_tensor_view_scales, tensor.get());
    operand.scales_bytes = bytes_spanned(scales.get());
  }
  return operand;
}

void Call::submit(const Buffers* buffers, const fp8rt_run& run) const {
  Buffers left = buffers == nullptr ? Buffers{} : *buffers;
  const auto next_address = [&](bool is_result, uint64_t bytes) -> uint64_t {
    if (buffers == nullptr) return 0;
    std::span<const Buffer>& list = is_result ? left.results : left.arguments;
    if (list.empty() || list.front().bytes < bytes) mismatch("list of buffers");
    return std::exchange(list, list.subspan(1)).front().address;
  };

  Tensors tensors;
  for (size_t i = 0; i < operands_.size(); ++i) {
    auto [desc, is_result, has_scales, bytes, scales_bytes] = operands_[i];
    if (desc.struct_size == 0) continue;
    desc.address = next_address(is_result, bytes);
    if (has_scales) desc.scales_address = next_address(is_result, scales_bytes);
    tensors.at(i) = create<fp8rt_tensor>(fp8rt_tensor_wrap, context_, &desc);
  }
  // A handle counts a delayed scaler's uses, and XLA puts many scalers' states at one address. So
  // no handle may outlive its call.
  Scalers scalers;
  for (size_t i = 0; i < scalers_.size(); ++i) {
    const fp8rt_scaler_desc& desc = scalers_[i];
    if (desc.format == 0) continue;
    uint64_t state = 0;
    if (desc.scaling != FP8RT_SCALING_DYNAMIC && operation_ != Operation::scaler_update) {
      const uint64_t bytes = state_length(desc) * sizeof(float);
      state = next_address(false, bytes);
      if (desc.scaling == FP8RT_SCALING_DELAYED) state = next_address(true, bytes);
    }
    scalers.at(i) = create<fp8rt_scaler>(fp8rt_scaler_wrap, context_, &desc, state);
  }
  invoke(tensors, scalers, run);
}

void Call::invoke(const Tensors& tensors, const Scalers& scalers, const fp8rt_run& run) const {
  const auto& [scaler, y_scaler] = scalers;
  const auto tensor = [&tensors](size_t index) { return tensors.at(index).get(); };
  switch (operation_) {
    case Operation::quantize: {
      const fp8rt_quantize_options options{.struct_size = sizeof options, .ends = tensor(3)};
      checked(fp8rt_quantize, scaler.get(), tensor(0), tensor(1), tensor(2), &options, &run);
      break;
    }
    case Operation::matmul: {
      fp8rt_matmul_options options = matmul_;
      options.bias = tensor(2);
      options.ends = tensor(4);
      options.residual = tensor(5);
      checked(fp8rt_matmul, tensor(0), tensor(1), tensor(3), &options, &run);
      break;
    }
    case Operation::linear_backward: {
      fp8rt_linear_options options = linear_;
      options.gradient_scaler = scaler.get();
      options.ends = tensor(6);
      checked(fp8rt_linear_backward, tensor(0), tensor(1), tensor(2), tensor(3), tensor(4),
              tensor(5), &options, &run);
      break;
    }
    case Operation::scaler_update:
      update_each_row(scaler.get(), tensor(0), run);
      break;
    case Operation::norm_forward: {
      fp8rt_norm_options options = norm_;
      options.weight = tensor(1);
      options.bias = tensor(2);
      const fp8rt_output y = output(nullptr, scaler.get(), tensor(3), tensor(4));
      checked(fp8rt_norm_forward, tensor(0), nullptr, nullptr, &y, &options, &run);
      break;
    }
    case Operation::norm_backward: {
      fp8rt_norm_options options = norm_;
      options.weight = tensor(2);
      const fp8rt_output grad_x = output(tensor(3), nullptr, nullptr, nullptr);
      checked(fp8rt_norm_backward, tensor(0), tensor(1), nullptr, &grad_x, tensor(4), tensor(5),
              &options, &run);
      break;
    }
    case Operation::activation_forward: {
      const fp8rt_output y = output(nullptr, scaler.get(), tensor(2), tensor(3));
      checked(fp8rt_activation_forward, tensor(0), tensor(1), &y, &activation_, &run);
      break;
    }
    case Operation::activation_backward: {
      const fp8rt_output grad_x = output(tensor(3), scaler.get(), tensor(4), tensor(5));
      const fp8rt_output grad_up = output(tensor(6), scaler.get(), tensor(7), tensor(8));
      const fp8rt_output y = output(nullptr, y_scaler.get(), nullptr, tensor(9));
      checked(fp8rt_activation_backward, tensor(0), tensor(1), tensor(2), &grad_x,
              tensor(2) != nullptr ? &grad_up : nullptr, tensor(9) != nullptr ? &y : nullptr,
              &activation_, &run);
    }
  }
}

// A group would take one launch, but its table on the device needs addresses that never change.
void Call::update_each_row(fp8rt_scaler* scaler, const fp8rt_tensor* states,
                           const fp8rt_run& run) const {
  const fp8rt_tensor_desc desc = describe(states);
  if (desc.dtype != FP8RT_FLOAT32 || desc.cols != state_length(scalers_.front()) ||
      desc.col_stride != 1) {
    mismatch("description");
  }
  const uint64_t pitch = desc.address == 0 ? 0 : desc.row_stride * sizeof(float);
  for (int64_t row = 0; row < desc.rows; ++row) {
    checked(fp8rt_scaler_set_address, scaler, desc.address + row * pitch);
    checked(fp8rt_scaler_update, scaler, nullptr, &run);
  }
}

}  // namespace fp8rt::ffi
