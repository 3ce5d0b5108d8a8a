#include "core/enums.hpp"

#include <algorithm>
#include <array>

#include "common/scaler_state.h"
#include "core/error.hpp"

namespace fp8rt {
namespace {

static_assert(static_cast<i32>(DType::float32) == FP8RT_FLOAT32 &&
              static_cast<i32>(DType::uint8) == FP8RT_UINT8 &&
              static_cast<i32>(DType::e4m3fn) == FP8RT_E4M3FN &&
              static_cast<i32>(DType::e5m2fnuz) == FP8RT_E5M2FNUZ);
static_assert(kStateScale == FP8RT_STATE_SCALE && kStateMultiplier == FP8RT_STATE_MULTIPLIER &&
              kStatePending == FP8RT_STATE_PENDING && kStateFrozen == FP8RT_STATE_FROZEN &&
              kStateHistory == FP8RT_STATE_HISTORY);

// In the order of fp8rt_block.
constexpr std::array<Block, 6> kBlocks{{{Block::kWhole, Block::kWhole},
                                        {1, Block::kWhole},
                                        {Block::kWhole, 1},
                                        {1, Block::kLength},
                                        {Block::kLength, 1},
                                        {Block::kLength, Block::kLength}}};

}  // namespace

void check_enum(const char* name, i32 value, i32 last, const char* type) {
  if (value < 0 || value > last) invalid(name, " is ", value, ", which is no ", type);
}

DType dtype_from(const char* name, fp8rt_dtype value) {
  const auto dtype = static_cast<DType>(value);
  if (traits_of(dtype).name == nullptr) invalid(name, " is ", value, ", which is no fp8rt_dtype");
  return dtype;
}

Block block_from(fp8rt_block value) {
  check_enum("block", value, static_cast<i32>(kBlocks.size()) - 1, "fp8rt_block");
  return kBlocks[static_cast<size_t>(value)];
}

fp8rt_block block_value(Block block) {
  return static_cast<fp8rt_block>(std::ranges::find(kBlocks, block) - kBlocks.begin());
}

}  // namespace fp8rt
