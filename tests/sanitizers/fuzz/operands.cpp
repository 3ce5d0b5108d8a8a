#include "operands.hpp"

#include <algorithm>
#include <array>
#include <bit>

namespace fp8rt::fuzz {
namespace {

using Wide = __int128;
constexpr Wide kLimit = Wide{1} << 48;

/// In elements from (0, 0), in arithmetic that cannot overflow.
struct Span {
  Wide before = 0;
  Wide elements = 0;

  explicit Span(const TensorDesc& desc) {
    if (desc.rows == 0 || desc.cols == 0) return;
    const Wide down = (Wide{desc.rows} - 1) * desc.row_stride;
    const Wide across = (Wide{desc.cols} - 1) * desc.col_stride;
    before = -std::min<Wide>(down, 0) - std::min<Wide>(across, 0);
    elements = before + std::max<Wide>(down, 0) + std::max<Wide>(across, 0) + 1;
  }
};

Wide bytes_of(const TensorDesc& desc) { return Span(desc).elements * size_of(desc.dtype); }

void require_within_limits(const TensorDesc& desc) {
  require(desc.rows >= 0 && desc.cols >= 0 && Wide{desc.rows} * desc.cols <= kLimit);
  require(bytes_of(desc) <= kLimit);
}

/// What `lay_out` refuses, `create` refuses too. libFuzzer's limit shows that neither allocates.
void test_lay_out(const TensorDesc& desc) {
  LaidOut laid;
  if (!is_accepted([&] { laid = lay_out(desc); })) {
    require(!is_accepted([&] { Tensor(cpu(), desc); }));
    return;
  }
  require_within_limits(laid.desc);
  require(bytes_of(laid.desc) <= laid.bytes);
  const Tensor tensor = Tensor::wrap(cpu(), laid.desc);
  if (laid.scales_bytes != 0) require(bytes_of(tensor.scales().desc()) <= laid.scales_bytes);
}

}  // namespace

int Choices::below(int count) {
  if (bytes_.empty()) return 0;
  const int byte = static_cast<unsigned char>(bytes_.front());
  bytes_.remove_prefix(1);
  return byte % count;
}

int64_t Choices::wild() {
  const uint64_t power = uint64_t{1} << below(64);
  const uint64_t near = power + static_cast<uint64_t>(below(5)) - 2;
  return static_cast<int64_t>(below(4) == 3 ? 0 - near : near);
}

int64_t Choices::size(bool small) {
  constexpr int64_t kLongest = (int64_t{1} << 31) - 1024;
  switch (below(small ? 2 : 5)) {
    case 0:
      return (below(40) + 5) % 40;
    case 1:
      return 16 * below(19) + below(3);
    case 2:
      return int64_t{128} * below(256);
    case 3:
      return kLongest + 1 - below(4);
    default:
      return wild();
  }
}

int64_t Operands::stride(int64_t across) {
  if (!with_memory_ && choices_.rarely()) return choices_.wild();
  const int64_t dense = across < 0 || across > kLimit ? 0 : across;
  const std::array strides{dense,      int64_t{1},  dense + 1,
                           -dense,     int64_t{-1}, 2 * dense,
                           int64_t{2}, int64_t{0},  (dense + 15) / 16 * 16};
  return strides.at(static_cast<size_t>(choices_.below(strides.size())));
}

Address Operands::memory_for(const TensorDesc& desc) {
  const auto width = static_cast<Wide>(size_of(desc.dtype));
  // Each byte is a finite code, and a small number in any wider dtype.
  const auto& bytes = memory_.emplace_back(std::max(bytes_of(desc), width), std::byte{0x3C});
  return bytes.data() + static_cast<size_t>(Span(desc).before * width);
}

Tensor& Operands::tensor(DType dtype, int64_t rows, int64_t cols, Block block) {
  TensorDesc desc{.dtype = dtype, .rows = rows, .cols = cols, .block = block};
  const bool has_scales = dtype >= DType::e4m3fn;
  desc.layout = choices_.one_of(2, Layout::row_major);
  if (has_scales) desc.scales_layout = choices_.one_of(2, Layout::row_major);
  if (choices_.rarely()) desc.alignment = static_cast<int32_t>(choices_.wild());
  test_lay_out(desc);
  if (choices_.below(3) == 1) desc = lay_out(desc).desc;
  if (choices_.below(3) == 1) {
    desc.layout = choices_.rarely() ? Layout::strided : Layout::broadcast;
    desc.row_stride = stride(cols);
    desc.col_stride = choices_.below(2) == 0 ? 1 : stride(rows);
  }
  if (has_scales && choices_.below(3) == 1) {
    desc.scales_layout = choices_.rarely() ? Layout::strided : Layout::broadcast;
    desc.scales_row_stride = stride(cols);
    desc.scales_col_stride = stride(rows);
  }
  if (!with_memory_ && choices_.rarely()) desc.address = static_cast<uint64_t>(choices_.wild());

  Tensor& tensor = tensors_.emplace_back(Tensor::wrap(context_, desc));
  require_within_limits(tensor.desc());
  if (has_scales) require_within_limits(tensor.scales().desc());
  if (with_memory_) {
    const Address scales = has_scales ? memory_for(tensor.scales().desc()) : Address();
    tensor.set_address(memory_for(tensor.desc()), scales);
  }
  if (choices_.rarely()) {
    const int64_t first = choices_.size(with_memory_);
    require_within_limits(tensor.row_range(first, choices_.size(with_memory_)).desc());
  }
  return tensor;
}

Tensor& Operands::amaxes(int64_t rows, int64_t cols, Block block) {
  const TensorDesc codes{.dtype = DType::e5m2,
                         .rows = rows,
                         .cols = cols,
                         .layout = Layout::broadcast,
                         .block = block,
                         .scales_layout = Layout::broadcast};
  const TensorDesc scales = Tensor::wrap(context_, codes).scales().desc();
  return tensor(DType::float32, scales.rows, scales.cols);
}

Scaler& Operands::scaler(DType format) {
  ScalerDesc desc{.scaling = choices_.one_of<Scaling>(3), .format = format};
  if (desc.scaling == Scaling::delayed) desc.history = 3;
  if (desc.scaling == Scaling::static_) desc.scale = 0.5F;
  if (choices_.rarely()) desc.history = static_cast<int32_t>(choices_.wild());
  if (choices_.rarely()) desc.margin = static_cast<int32_t>(choices_.wild());
  if (choices_.rarely()) desc.scale = std::bit_cast<float>(static_cast<uint32_t>(choices_.wild()));
  return scalers_.emplace_back(with_memory_ ? Scaler(context_, desc)
                                            : Scaler::wrap(context_, desc));
}

}  // namespace fp8rt::fuzz
