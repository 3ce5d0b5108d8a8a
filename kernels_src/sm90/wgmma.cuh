// Hopper's warpgroup matrix instruction, for the formats FP8RT_LHS and FP8RT_RHS:
// sums[64, Cols] (+)= lhs[64, 32] @ rhs[Cols, 32]^T.
//
// Warp w holds rows 16w to 16w + 15. In lane l, sums[4g + 2h + e] is row 8h + l / 4 of those, and
// column 8g + 2 (l % 4) + e.
#pragma once

#include "sm90/ptx.cuh"

namespace fp8rt::sm90 {

/// Describes a tile whose rows have `RowBytes` of K and are swizzled over that width.
template <int RowBytes>
class TileDescriptor {
 public:
  FP8RT_DEVICE explicit TileDescriptor(SharedAddress tile)
      : low_((tile & 0x3FFFF) >> 4 | 1 << 16) {}

  /// In the descriptor's own unit, 16 bytes.
  FP8RT_DEVICE TileDescriptor operator+(u32 offset) const {
    TileDescriptor moved = *this;
    moved.low_ += offset;
    return moved;
  }

  FP8RT_DEVICE TileDescriptor advanced(u32 bytes) const { return *this + (bytes >> 4); }

  /// Keeps the compiler from putting off the arithmetic until the descriptor is used.
  FP8RT_DEVICE void pin() { asm volatile("" : "+r"(low_)); }

  /// The descriptor of the part that starts at this row, a multiple of 8, and at this byte of K.
  FP8RT_DEVICE u64 at(int row, int k) const {
    constexpr u64 kSwizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
    constexpr u64 kEightRows = 8 * RowBytes >> 4;
    return kSwizzle << 62 | kEightRows << 32 | advanced(row * RowBytes + k).low_;
  }

 private:
  u32 low_;
};

/// Orders earlier uses of the registers before the next instructions.
FP8RT_DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FP8RT_DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
FP8RT_DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving arithmetic on these values across this point.
template <int Count>
FP8RT_DEVICE void pin(float* values) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

/// Without `keep`, `run` overwrites the sums.
template <int Cols>
struct Mma;

// Inline PTX numbers its operands, so each width needs its own text. The inputs are declared as
// read and written only so that they come first, and the sums always start at number 3.
// clang-format off
#if FP8RT_LHS == 16
#define FP8RT_LHS_NAME ".e4m3"
#else
#define FP8RT_LHS_NAME ".e5m2"
#endif
#if FP8RT_RHS == 16
#define FP8RT_RHS_NAME ".e4m3"
#else
#define FP8RT_RHS_NAME ".e5m2"
#endif

#define FP8RT_SUMS_8(X) X(4) X(5) X(6)
#define FP8RT_SUMS_16(X) FP8RT_SUMS_8(X) X(7) X(8) X(9) X(10)
#define FP8RT_SUMS_32(X) FP8RT_SUMS_16(X) X(11) X(12) X(13) X(14) X(15) X(16) X(17) X(18)
#define FP8RT_SUMS_48(X) FP8RT_SUMS_32(X) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26)
#define FP8RT_SUMS_64(X) FP8RT_SUMS_48(X) X(27) X(28) X(29) X(30) X(31) X(32) X(33) X(34)
#define FP8RT_SUMS_72(X) FP8RT_SUMS_64(X) X(35) X(36) X(37) X(38)
#define FP8RT_SUMS_80(X) FP8RT_SUMS_72(X) X(39) X(40) X(41) X(42)
#define FP8RT_SUMS_88(X) FP8RT_SUMS_80(X) X(43) X(44) X(45) X(46)
#define FP8RT_SUMS_96(X) FP8RT_SUMS_88(X) X(47) X(48) X(49) X(50)
#define FP8RT_SUMS_104(X) FP8RT_SUMS_96(X) X(51) X(52) X(53) X(54)
#define FP8RT_SUMS_112(X) FP8RT_SUMS_104(X) X(55) X(56) X(57) X(58)
#define FP8RT_SUMS_120(X) FP8RT_SUMS_112(X) X(59) X(60) X(61) X(62)
#define FP8RT_SUMS_128(X) FP8RT_SUMS_120(X) X(63) X(64) X(65) X(66)
#define FP8RT_SUMS_136(X) FP8RT_SUMS_128(X) X(67) X(68) X(69) X(70)
#define FP8RT_SUMS_144(X) FP8RT_SUMS_136(X) X(71) X(72) X(73) X(74)
#define FP8RT_SUMS_152(X) FP8RT_SUMS_144(X) X(75) X(76) X(77) X(78)
#define FP8RT_SUMS_160(X) FP8RT_SUMS_152(X) X(79) X(80) X(81) X(82)
#define FP8RT_SUMS_168(X) FP8RT_SUMS_160(X) X(83) X(84) X(85) X(86)
#define FP8RT_SUMS_176(X) FP8RT_SUMS_168(X) X(87) X(88) X(89) X(90)
#define FP8RT_SUMS_184(X) FP8RT_SUMS_176(X) X(91) X(92) X(93) X(94)
#define FP8RT_SUMS_192(X) FP8RT_SUMS_184(X) X(95) X(96) X(97) X(98)
#define FP8RT_SUMS_208(X) FP8RT_SUMS_192(X) X(99) X(100) X(101) X(102) X(103) X(104) X(105) X(106)
#define FP8RT_SUMS_224(X) FP8RT_SUMS_208(X) X(107) X(108) X(109) X(110) X(111) X(112) X(113) X(114)
#define FP8RT_SUMS_240(X) FP8RT_SUMS_224(X) X(115) X(116) X(117) X(118) X(119) X(120) X(121) X(122)
#define FP8RT_SUMS_256(X) FP8RT_SUMS_240(X) X(123) X(124) X(125) X(126) X(127) X(128) X(129) X(130)

#define FP8RT_SUM_TEXT(n) ", %" #n
#define FP8RT_SUM_OPERAND(n) , "+f"(sums[n - 3])
#define FP8RT_DEFINE_MMA(cols)                                                                   \
  template <>                                                                                    \
  struct Mma<cols> {                                                                             \
    static FP8RT_DEVICE void run(float* sums, u64 lhs, u64 rhs, int keep) {                      \
      asm volatile("{.reg .pred keep; setp.ne.b32 keep, %0, 0;\n"                                \
                   "wgmma.mma_async.sync.aligned.m64n" #cols "k32.f32"                           \
                   FP8RT_LHS_NAME FP8RT_RHS_NAME                                                 \
                   " {%3" FP8RT_SUMS_##cols(FP8RT_SUM_TEXT) "}, %1, %2, keep, 1, 1;}"            \
                   : "+r"(keep), "+l"(lhs), "+l"(rhs),                                           \
                     "+f"(sums[0]) FP8RT_SUMS_##cols(FP8RT_SUM_OPERAND));                        \
    }                                                                                            \
  };

FP8RT_DEFINE_MMA(8) FP8RT_DEFINE_MMA(16) FP8RT_DEFINE_MMA(32) FP8RT_DEFINE_MMA(48)
FP8RT_DEFINE_MMA(64) FP8RT_DEFINE_MMA(72) FP8RT_DEFINE_MMA(80) FP8RT_DEFINE_MMA(88)
FP8RT_DEFINE_MMA(96) FP8RT_DEFINE_MMA(104) FP8RT_DEFINE_MMA(112) FP8RT_DEFINE_MMA(120)
FP8RT_DEFINE_MMA(128) FP8RT_DEFINE_MMA(136) FP8RT_DEFINE_MMA(144) FP8RT_DEFINE_MMA(152)
FP8RT_DEFINE_MMA(160) FP8RT_DEFINE_MMA(168) FP8RT_DEFINE_MMA(176) FP8RT_DEFINE_MMA(184)
FP8RT_DEFINE_MMA(192) FP8RT_DEFINE_MMA(208) FP8RT_DEFINE_MMA(224) FP8RT_DEFINE_MMA(240)
FP8RT_DEFINE_MMA(256)
// clang-format on

}  // namespace fp8rt::sm90
