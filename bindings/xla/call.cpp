#include "call.hpp"

#include <cmath>
#include <cstring>

namespace fp8rt::ffi {
namespace {

/// Changes whenever a description's meaning does, since JAX's cache keeps old executables.
constexpr int64_t kVersion = 1;
/// What XLA promises of every buffer, a caller's arrays included.
constexpr int32_t kAlignment = 16;

struct Header {
  int64_t version;
  Operation operation;
  int64_t option;  ///< A matmul's fast_accum, or a layer's recipe.
  int64_t format;  ///< The scaler's, or 0 without one.
  int64_t scaling, margin, power_of_two, history, algorithm, overflow;
};

enum class Role : int64_t { absent, argument, result };

struct Record {
  Role role;
  int64_t dtype, rows, cols, row_stride, col_stride, block, scales_row_stride, scales_col_stride;
};

[[noreturn]] void mismatch(const char* what) {
  throw Failure(FP8RT_INVALID, std::string("this custom call's ") + what +
                                   " does not suit libfp8rt_xla; compile the function again with "
                                   "the installed fp8rt.jax");
}

template <class Words>
Words take(Description& description) {
  if (description.size_bytes() < sizeof(Words)) mismatch("description");
  Words words;
  std::memcpy(&words, description.data(), sizeof words);
  description = description.subspan(sizeof words / sizeof(int64_t));
  return words;
}

/// Deals out the buffers' addresses, or zeros if there are no buffers.
class Addresses {
 public:
  explicit Addresses(const Buffers* buffers)
      : are_real_(buffers != nullptr), left_(are_real_ ? *buffers : Buffers{}) {}

  uint64_t next(Role role, double least_bytes) {
    if (!are_real_) return 0;
    std::span<const Buffer>& list = role == Role::result ? left_.results : left_.arguments;
    if (list.empty() || static_cast<double>(list.front().bytes) < least_bytes) {
      mismatch("list of buffers");
    }
    const uint64_t address = list.front().address;
    list = list.subspan(1);
    return address;
  }

 private:
  bool are_real_;
  Buffers left_;
};

int32_t narrow(int64_t word) { return static_cast<int32_t>(word); }

bool is_fp8(const Record& record) { return record.dtype >= FP8RT_E4M3FN; }

/// In doubles, since no word has been checked yet and integers could overflow.
double elements_spanned(double rows, double cols, int64_t row_stride, int64_t col_stride) {
  if (rows == 0 || cols == 0) return 0;
  return (rows - 1) * static_cast<double>(row_stride) +
         (cols - 1) * static_cast<double>(col_stride) + 1;
}

double bytes_of_values(const Record& record) {
  const int real_element = record.dtype == FP8RT_FLOAT32 ? 4 : 2;
  const int element = is_fp8(record) ? 1 : real_element;
  return element * elements_spanned(static_cast<double>(record.rows),
                                    static_cast<double>(record.cols), record.row_stride,
                                    record.col_stride);
}

double bytes_of_scales(const Record& record) {
  // Each fp8rt_block's rows and columns. 0 is the whole extent.
  static constexpr std::array<std::array<int, 2>, 6> kBlocks{
      {{0, 0}, {1, 0}, {0, 1}, {1, 128}, {128, 1}, {128, 128}}};
  if (static_cast<uint64_t>(record.block) >= kBlocks.size()) mismatch("description");
  const auto count = [](int64_t extent, int size) {
    return size == 0 ? 1 : std::ceil(static_cast<double>(extent) / size);
  };
  const auto [down, across] = kBlocks[static_cast<size_t>(record.block)];
  return sizeof(float) * elements_spanned(count(record.rows, down), count(record.cols, across),
                                          record.scales_row_stride, record.scales_col_stride);
}

Owner<fp8rt_tensor> wrap_tensor(fp8rt_context* context, const Record& record,
                                Addresses& addresses) {
  if (record.role == Role::absent) return nullptr;
  const fp8rt_tensor_desc desc{
      .struct_size = sizeof desc,
      .dtype = narrow(record.dtype),
      .rows = record.rows,
      .cols = record.cols,
      .alignment = kAlignment,
      .row_stride = record.row_stride,
      .col_stride = record.col_stride,
      .address = addresses.next(record.role, bytes_of_values(record)),
      .block = narrow(record.block),
      .scales_row_stride = record.scales_row_stride,
      .scales_col_stride = record.scales_col_stride,
      .scales_address = is_fp8(record) ? addresses.next(record.role, bytes_of_scales(record)) : 0};
  return create<fp8rt_tensor>(fp8rt_tensor_wrap, context, &desc);
}

Owner<fp8rt_scaler> wrap_scaler(fp8rt_context* context, const Header& header,
                                Addresses& addresses) {
  if (header.format == 0) return nullptr;
  const bool is_static = header.scaling == FP8RT_SCALING_STATIC;
  const fp8rt_scaler_desc desc{.struct_size = sizeof desc,
                               .scaling = narrow(header.scaling),
                               .format = narrow(header.format),
                               .margin = narrow(header.margin),
                               .power_of_two = narrow(header.power_of_two),
                               .history = narrow(header.history),
                               .algorithm = narrow(header.algorithm),
                               .overflow = narrow(header.overflow),
                               // Any valid value will do: kernels read the one in the state.
                               .scale = is_static ? 1.0F : 0.0F};
  uint64_t state = 0;
  if (header.scaling != FP8RT_SCALING_DYNAMIC && header.operation != Operation::scaler_update) {
    state = addresses.next(
        is_static ? Role::argument : Role::result,
        (static_cast<double>(desc.history) + double{FP8RT_STATE_HISTORY}) * sizeof(float));
  }
  return create<fp8rt_scaler>(fp8rt_scaler_wrap, context, &desc, state);
}

}  // namespace

Call::Call(fp8rt_context* context, Description description, const Buffers* buffers) {
  const auto header = take<Header>(description);
  if (header.version != kVersion) mismatch("version");
  operation_ = header.operation;
  option_ = narrow(header.option);
  Addresses addresses(buffers);
  for (Owner<fp8rt_tensor>& tensor : tensors_) {
    if (!description.empty()) tensor = wrap_tensor(context, take<Record>(description), addresses);
  }
  state_length_ = int64_t{FP8RT_STATE_HISTORY} + narrow(header.history);
  scaler_ = wrap_scaler(context, header, addresses);
}

void Call::submit(const fp8rt_run& run) const {
  const auto tensor = [this](size_t index) { return tensors_.at(index).get(); };
  switch (operation_) {
    case Operation::quantize:
      checked(fp8rt_quantize, scaler_.get(), tensor(0), tensor(1), tensor(2), nullptr, &run);
      return;
    case Operation::matmul: {
      const fp8rt_matmul_options options{
          .struct_size = sizeof options, .fast_accum = option_, .bias = tensor(2)};
      checked(fp8rt_matmul, tensor(0), tensor(1), tensor(3), &options, &run);
      return;
    }
    case Operation::linear_backward: {
      const fp8rt_linear_options options{
          .struct_size = sizeof options, .recipe = option_, .gradient_scaler = scaler_.get()};
      checked(fp8rt_linear_backward, tensor(0), tensor(1), tensor(2), tensor(3), tensor(4),
              tensor(5), &options, &run);
      return;
    }
    case Operation::scaler_update:
      update_each_row(run);
      return;
  }
  mismatch("operation");
}

// A group would take one launch, but its table on the device needs addresses that never change.
void Call::update_each_row(const fp8rt_run& run) const {
  fp8rt_tensor_desc states{.struct_size = sizeof states};
  checked(fp8rt_tensor_describe, tensors_[0].get(), &states);
  if (states.dtype != FP8RT_FLOAT32 || states.cols != state_length_ || states.col_stride != 1)
    mismatch("description");
  const uint64_t pitch = states.address == 0 ? 0 : states.row_stride * sizeof(float);
  for (int64_t row = 0; row < states.rows; ++row) {
    checked(fp8rt_scaler_set_address, scaler_.get(), states.address + row * pitch);
    checked(fp8rt_scaler_update, scaler_.get(), nullptr, &run);
  }
}

}  // namespace fp8rt::ffi
