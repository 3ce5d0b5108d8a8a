// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/simd/products.hpp"

namespace fp8rt::cpu::simd {

template <class Isa, DType kType>
consteval RealKernels real_kernels() {
  using Type = Real<Isa, kType>;
  return {kType, Type::amax, Type::raise_amaxes, Type::widen, Type::narrow};
}

template <class Isa, DType kFormat>
consteval FormatKernels format_kernels() {
  using Codes = Format<Isa, kFormat>;
  return {kFormat,
          {Codes::template encode<DType::float32>, Codes::template encode<DType::float16>,
           Codes::template encode<DType::bfloat16>},
          Codes::decode,
          {Dot<Isa, kFormat, 1>::run, Dot<Isa, kFormat, 2>::run, Dot<Isa, kFormat, 3>::run,
           Dot<Isa, kFormat, 4>::run},
          {Axpy<Isa, kFormat, 1>::run, Axpy<Isa, kFormat, 2>::run, Axpy<Isa, kFormat, 3>::run,
           Axpy<Isa, kFormat, 4>::run},
          Codes::kUnit};
}

template <class Isa, int... kIndex>
consteval decltype(Kernels::multiply) tile_kernels(std::integer_sequence<int, kIndex...> /*rows*/) {
  return {multiply<Isa, kIndex + 1>...};
}

template <class Isa>
consteval Kernels kernels(const char* name) noexcept {
  return {name,
          {real_kernels<Isa, DType::float32>(), real_kernels<Isa, DType::float16>(),
           real_kernels<Isa, DType::bfloat16>()},
          {format_kernels<Isa, DType::e4m3fn>(), format_kernels<Isa, DType::e5m2>(),
           format_kernels<Isa, DType::e4m3fnuz>(), format_kernels<Isa, DType::e5m2fnuz>()},
          Isa::kTileRows,
          Isa::kTileVectors * kLanes<Isa>,
          tile_kernels<Isa>(std::make_integer_sequence<int, Isa::kTileRows>()),
          epilogue_row<Isa>};
}

}  // namespace fp8rt::cpu::simd
