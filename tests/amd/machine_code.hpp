// Compiles kernels for AMD's GPUs and reads the result. Nothing here runs one.
#pragma once

#include <string>
#include <vector>

#include "../jit/support.hpp"
#include "jit/program.hpp"

#define AMD_TEST(name) cmocka_unit_test_setup_teardown(name, set_up_amd, tear_down)

namespace fp8rt::test {

/// `set_up`, and it points FP8RT_HIPRTC at `hiprtc_file`.
int set_up_amd(void** state);
fs::path hiprtc_file();

struct MachineCode {
  std::string line;  ///< The kernel's.
  std::string binary;
  std::string report;      ///< The compiler's warnings.
  std::string assembly;    ///< An instruction to a line.
  std::string descriptor;  ///< How the kernel starts, as directives of the assembler.
  int registers = 0;       ///< Vector registers, with the accumulators.
  int scratch_bytes = 0;
  int shared_bytes = 0;  ///< Static.
  int wave_size = 0;

  /// How often the text occurs in the assembly.
  int count(const std::string& instruction) const;
};

/// In the order of `lines`. hiprtc compiles them, except for gfx950, which it is too old to know
/// and clang does.
std::vector<MachineCode> compile_for_amd(const std::string& architecture,
                                         const std::vector<std::string>& lines);

/// The same for a test's own source, which may include the files of kernels_src.
MachineCode compile_source_for_amd(const std::string& architecture, const std::string& source);

}  // namespace fp8rt::test
