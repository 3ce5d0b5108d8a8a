#include "core/checksum.hpp"

#include <array>

namespace fp8rt {
namespace {

/// Table `n` holds what a byte adds to the CRC when `n` more bytes follow it.
using Tables = std::array<std::array<u64, 256>, 8>;

constexpr Tables make_tables() {
  constexpr u64 kReflectedPolynomial = 0xC96C5795D7870F42;
  Tables tables{};
  for (u64 byte = 0; byte < 256; ++byte) {
    u64 crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * kReflectedPolynomial);
      table[byte] = crc;
    }
  }
  return tables;
}

}  // namespace

// Eight bytes at a time, since each kernel's key holds all of its source.
u64 checksum(std::string_view bytes) {
  static constexpr Tables kTables = make_tables();
  u64 crc = ~u64{0};
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    u64 next = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) next ^= kTables[7 - i][static_cast<u8>(bytes[i] ^ crc >> 8 * i)];
    crc = next;
  }
  for (const char byte : bytes) crc = kTables[0][static_cast<u8>(byte ^ crc)] ^ (crc >> 8);
  return ~crc;
}

}  // namespace fp8rt
