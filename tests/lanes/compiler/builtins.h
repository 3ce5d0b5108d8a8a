// Comes before a kernel's source, and gives the host's clang the builtins of AMD's. Each is defined
// only for the chips that have it.
#pragma once

#include "../machine/interface.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define amdgpu_flat_work_group_size(...)
#define amdgpu_waves_per_eu(...)
// One section holds a block's LDS, so that the model can poison it and keep a copy for each block.
#define __shared__ static __attribute__((section("lds"), used))

// The compiler puts this at the start of each kernel.
#define LANES_ENTRY(name)                                                  \
  __attribute__((section("kernels"), used)) static constexpr auto kEntry = \
      lanes::entry<name>(name, #name);

extern "C" {
extern const lanes::Kernel __start_kernels[], __stop_kernels[];
__attribute__((weak)) extern char __start_lds[], __stop_lds[];
__attribute__((visibility("default"))) extern const lanes::Module lanes_module{
    LANES_ARCHITECTURE, __start_kernels, __stop_kernels, __start_lds, __stop_lds};
}

namespace lanes {

template <auto Function, class Params>
constexpr Kernel entry(void (*)(Params), const char* name) {
  return {name, [](const void* params) { Function(*static_cast<const Params*>(params)); },
          sizeof(Params)};
}

inline unsigned permute_bytes(unsigned high, unsigned low, unsigned selectors) {
  const unsigned long both = static_cast<unsigned long>(high) << 32 | low;
  unsigned result = 0;
  for (int place = 0; place < 32; place += 8) {
    const unsigned selector = selectors >> place & 0xFF;
    unsigned byte = selector == 12 ? 0 : 0xFF;
    if (selector < 8) byte = both >> 8 * selector & 0xFF;
    if (selector >= 8 && selector < 12) byte = both >> (16 * (selector - 8) + 15) & 1 ? 0xFF : 0;
    result |= byte << place;
  }
  return result;
}

/// With a NaN among them it gives the least of the others, so a clamp loses a NaN.
inline float median(float a, float b, float c) {
  if (a != a || b != b || c != c) return __builtin_fminf(__builtin_fminf(a, b), c);
  return __builtin_fmaxf(__builtin_fminf(a, b), __builtin_fminf(__builtin_fmaxf(a, b), c));
}

inline int pack(Element format, float low, float high, unsigned old, bool into_high_half) {
  const unsigned pair = lanes_encode(format, low) | lanes_encode(format, high) << 8;
  return into_high_half ? (old & 0xFFFF) | pair << 16 : (old & 0xFFFF0000) | pair;
}

template <int Side, int Depth, int Wave, Element A, Element B, class Operand, class Sums>
Sums multiply(Operand a, Operand b, Sums sums) {
  constexpr int kPerLane = Side * Depth / Wave;
  static_assert(sizeof(Operand) == kPerLane * (A < Element::f16 ? 1 : 2));
  static_assert(sizeof(Sums) == Side * Side / Wave * sizeof(float));
  lanes_multiply({Side, A, B}, &a, &b, &sums);
  return sums;
}

}  // namespace lanes

#define __builtin_amdgcn_workitem_id_x() (+lanes::lanes_position.thread)
#define __builtin_amdgcn_workgroup_size_x() \
  static_cast<unsigned short>(lanes::lanes_position.threads)
#define __builtin_amdgcn_workgroup_id_x() (+lanes::lanes_position.block[0])
#define __builtin_amdgcn_workgroup_id_y() (+lanes::lanes_position.block[1])
#define __builtin_amdgcn_workgroup_id_z() (+lanes::lanes_position.block[2])
#define __builtin_amdgcn_grid_size_x() \
  (lanes::lanes_position.blocks[0] * lanes::lanes_position.threads)
#define __builtin_amdgcn_grid_size_y() (+lanes::lanes_position.blocks[1])
#define __builtin_amdgcn_grid_size_z() (+lanes::lanes_position.blocks[2])

#define __builtin_amdgcn_s_barrier() lanes::lanes_block_barrier()
#define __builtin_amdgcn_wave_barrier() lanes::lanes_wave_barrier()
#define __builtin_amdgcn_s_sleep(time) lanes::lanes_sleep()
// The model's memory is sequentially consistent, and it has no instruction scheduler.
#define __builtin_amdgcn_fence(...) __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define __builtin_amdgcn_sched_barrier(mask) static_cast<void>(0)
#define __builtin_amdgcn_s_setprio(priority) static_cast<void>(0)

#define __builtin_amdgcn_ds_bpermute lanes::lanes_bpermute
#define __builtin_amdgcn_readlane lanes::lanes_readlane
#define __builtin_amdgcn_readfirstlane lanes::lanes_readfirstlane
#define __builtin_amdgcn_update_dpp lanes::lanes_dpp

#define __builtin_amdgcn_perm lanes::permute_bytes
#define __builtin_amdgcn_fmed3f lanes::median
#define __builtin_amdgcn_rcpf(value) (1 / (value))
inline unsigned __builtin_amdgcn_alignbit(unsigned high, unsigned low, unsigned shift) {
  return (static_cast<unsigned long>(high) << 32 | low) >> shift % 32;
}

#ifdef __gfx90a__
// A call that is never instantiated needs only the name.
int __builtin_amdgcn_cvt_pk_fp8_f32(float, float, int, bool)
    __attribute__((error("not on gfx90a")));
int __builtin_amdgcn_cvt_pk_bf8_f32(float, float, int, bool)
    __attribute__((error("not on gfx90a")));
#else
#define __builtin_amdgcn_cvt_pk_fp8_f32(...) lanes::pack(lanes::Element::fp8, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) lanes::pack(lanes::Element::bf8, __VA_ARGS__)
#endif

// MFMA's last three arguments would make lanes share their operands, which is not modelled.
#define LANES_MFMA(name, side, depth, a_type, b_type)                                              \
  template <class Operand, class Sums>                                                             \
  Sums __builtin_amdgcn_mfma_f32_##name(Operand a, Operand b, Sums sums, int cbsz, int abid,       \
                                        int blgp) {                                                \
    if (cbsz != 0 || abid != 0 || blgp != 0) __builtin_trap();                                     \
    return lanes::multiply<side, depth, 64, lanes::Element::a_type, lanes::Element::b_type>(a, b,  \
                                                                                            sums); \
  }
#define LANES_WMMA(name, a_type, b_type)                                                        \
  template <class Operand, class Sums>                                                          \
  Sums __builtin_amdgcn_wmma_f32_16x16x16_##name##_w32_gfx12(Operand a, Operand b, Sums sums) { \
    return lanes::multiply<16, 16, 32, lanes::Element::a_type, lanes::Element::b_type>(a, b,    \
                                                                                       sums);   \
  }
#define LANES_FP8_PAIRINGS(X) X(fp8, fp8) X(fp8, bf8) X(bf8, fp8) X(bf8, bf8)

#ifdef __GFX9__
LANES_MFMA(16x16x16f16, 16, 16, f16, f16)
LANES_MFMA(32x32x8f16, 32, 8, f16, f16)
LANES_MFMA(16x16x16bf16_1k, 16, 16, bf16, bf16)
LANES_MFMA(32x32x8bf16_1k, 32, 8, bf16, bf16)
#endif

#if defined(__gfx942__) || defined(__gfx950__)
#define LANES_FP8_MFMA(a, b) \
  LANES_MFMA(16x16x32_##a##_##b, 16, 32, a, b) LANES_MFMA(32x32x16_##a##_##b, 32, 16, a, b)
LANES_FP8_PAIRINGS(LANES_FP8_MFMA)
#endif

// Of the formats, only 0 (e4m3) and 1 (e5m2) are modelled. `byte_a` and `byte_b` select the scales.
#define LANES_SCALED_MFMA(name, side)                                                            \
  template <class Operand, class Sums>                                                           \
  Sums __builtin_amdgcn_mfma_scale_f32_##name##_f8f6f4(Operand a, Operand b, Sums sums,          \
                                                       int format_a, int format_b, int byte_a,   \
                                                       int scales_a, int byte_b, int scales_b) { \
    static_assert(sizeof(Operand) == 32 && sizeof(Sums) == side * side / 64 * sizeof(float));    \
    if ((format_a | format_b) > 1) __builtin_trap();                                             \
    lanes::lanes_multiply_scaled({side, lanes::Element{format_a}, lanes::Element{format_b}}, &a, \
                                 &b, scales_a >> 8 * byte_a, scales_b >> 8 * byte_b, &sums);     \
    return sums;                                                                                 \
  }

#ifdef __gfx950__
LANES_SCALED_MFMA(16x16x128, 16)
LANES_SCALED_MFMA(32x32x64, 32)
// Here a builtin is a function, which clang's own test would not find.
#undef __has_builtin
#define __has_builtin(name) LANES_HAS##name
#define LANES_HAS__builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4 1
#endif

#ifdef __GFX12__
#define LANES_FP8_WMMA(a, b) LANES_WMMA(a##_##b, a, b)
LANES_FP8_PAIRINGS(LANES_FP8_WMMA)
LANES_WMMA(f16, f16, f16)
LANES_WMMA(bf16, bf16, bf16)
#endif
