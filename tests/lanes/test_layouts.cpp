// Pins the emulator's scaled MFMA to entries of AMD's register tables: those of Composable Kernel's
// test/mx_mfma_op/mx_mfma_op.hpp. No kernel of fp8rt's takes part.
#include <array>
#include <bit>
#include <cmath>
#include <span>

#include "support.hpp"

namespace fp8rt::test {
namespace {

/// "Thread Id `lane`, v[`byte`] holds K`k`, whose scale is x(M, `block`)".
struct TableEntry {
  int lane;
  int byte;
  int k;
  int block;
};

// The tables of A and B are alike. These are of row or column 0.
constexpr std::array<TableEntry, 12> kOf16x128{{{0, 0, 0, 0},
                                                {0, 15, 15, 0},
                                                {16, 0, 16, 0},
                                                {16, 14, 30, 0},
                                                {32, 1, 33, 1},
                                                {48, 15, 63, 1},
                                                {0, 16, 64, 2},
                                                {16, 21, 85, 2},
                                                {32, 16, 96, 3},
                                                {32, 31, 111, 3},
                                                {48, 16, 112, 3},
                                                {48, 31, 127, 3}}};
constexpr std::array<TableEntry, 6> kOf32x64{{{0, 0, 0, 0},
                                              {32, 0, 16, 0},
                                              {32, 15, 31, 0},
                                              {0, 16, 32, 1},
                                              {0, 31, 47, 1},
                                              {32, 22, 54, 1}}};

constexpr int kRow = 13;
constexpr int kCol = 6;

/// Block b of the grid multiplies one code of A's row kRow, at entry b, by B's column kCol, which
/// holds a code at every entry. Each sum of each lane is a word, and at most one is not 0.
std::vector<u32> probe(int side, std::span<const TableEntry> table, const char* scale_of_a) {
  std::string entries;
  for (const TableEntry& entry : table) entries += concat('{', entry.lane, ',', entry.byte, "},");
  const TestKernel kernel(concat("constexpr int kSide = ", side, ", kRow = ", kRow,
                                 ", kCol = ", kCol, ", kEntries[][2]{", entries, "};", R"(
      using Codes = u8 __attribute__((ext_vector_type(32)));
      Codes a{}, b{};
      float __attribute__((ext_vector_type(kSide * kSide / 64))) sums{};
      for (u32 index = 0; index < gridDim.x; ++index) {
        const auto [lane, byte] = kEntries[index];
        if (thread == lane + kRow && index == blockIdx.x) a[byte] = 0x3C;  // 1 in e5m2
        if (thread == lane + kCol) b[byte] = 0x38 + index;                 // From 1 up, in e4m3
      }
      // The row or column, and the block, whose scale a thread loads.
      const int row = thread % kSide, block = thread / kSide;
      const int of_a = row == kRow ? )",
                                 scale_of_a, R"( : 0, of_b = row == kCol ? 127 + 4 * block : 0;
      sums = __builtin_amdgcn_mfma_scale_f32_)",
                                 side == 16 ? "16x16x128" : "32x32x64",
                                 R"(_f8f6f4(a, b, sums, 1, 0, 0, of_a, 2, of_b << 16);
      for (int i = 0; i < kSide * kSide / 64; ++i) {
        if (sums[i] == 0) continue;
        out[3 * blockIdx.x] = bits_of(sums[i]);
        out[3 * blockIdx.x + 1] = thread;
        out[3 * blockIdx.x + 2] = i;
      })"));
  return kernel.run({.grid = {static_cast<u32>(table.size()), 1, 1}, .threads = 64});
}

void check(int side, std::span<const TableEntry> table, u32 lane_of_sum, u32 register_of_sum) {
  const std::vector<u32> out = probe(side, table, "127 + block");
  for (size_t index = 0; index < table.size(); ++index) {
    assert_int_equal(table[index].k / 32, table[index].block);
    const float code = std::ldexp(1 + static_cast<float>(index % 8) / 8, index < 8 ? 0 : 1);
    assert_true(std::bit_cast<float>(out[3 * index]) == std::ldexp(code, 5 * table[index].block));
    assert_int_equal(out[3 * index + 1], lane_of_sum);
    assert_int_equal(out[3 * index + 2], register_of_sum);
  }
}

/// Threads 48 to 63 hold rows 12 to 15 of the sums.
void the_16x16x128_follows_amds_tables(void** /*state*/) { check(16, kOf16x128, 48 + kCol, 1); }

/// Threads 32 to 63 hold rows 4 to 7, and then 12 to 15.
void the_32x32x64_follows_amds_tables(void** /*state*/) { check(32, kOf32x64, 32 + kCol, 5); }

void a_scale_of_255_is_nan(void** /*state*/) {
  assert_true(std::isnan(std::bit_cast<float>(probe(16, kOf16x128, "255").at(0))));
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  model_gpus("gfx950");
  const CMUnitTest tests[] = {
      JIT_TEST(the_16x16x128_follows_amds_tables),
      JIT_TEST(the_32x32x64_follows_amds_tables),
      JIT_TEST(a_scale_of_255_is_nan),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
