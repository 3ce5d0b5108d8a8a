#include "machine_code.hpp"

#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>

#include "core/error.hpp"
#include "gpu/backend.hpp"
#include "gpu/catalog.hpp"
#include "gpu/hip/targets.hpp"
#include "jit/hiprtc.hpp"

namespace fp8rt::test {
namespace {

std::string run_llvm_tool(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the words are the test's own.
  FILE* pipe = popen(concat("'" LLVM_FOLDER "/bin'/", command, " 2>&1").c_str(), "r");
  if (pipe == nullptr) fail(FP8RT_INTERNAL, "cannot start ", command);
  std::string output;
  std::array<char, 4096> piece{};
  while (std::fgets(piece.data(), piece.size(), pipe) != nullptr) output += piece.data();
  if (pclose(pipe) != 0) fail(FP8RT_COMPILE_FAILED, command, " failed:\n", output);
  return output;
}

fs::path new_folder() {
  static std::atomic<int> count = 0;
  return folder() / concat("kernel-", ++count);
}

jit::Compiled compile_with_clang(const jit::Program& program, const std::string& architecture,
                                 const std::vector<std::string>& options) {
  const std::string root = new_folder();
  for (const jit::SourceFile& file : program.files) {
    write_file(fs::path(root) / file.path, std::string(file.text));
  }
  std::string command = concat(
      "clang --no-default-config -x hip --offload-device-only --no-gpu-bundle-output -nogpuinc ",
      "-nogpulib --offload-arch=", architecture, " -I", root, ' ', root, '/',
      program.files.at(0).path, " -o ", root, "/code");
  for (const std::string& option : options) command += concat(' ', option);
  for (const std::string& macro : program.macros) command += concat(" -D", macro);
  std::string report = run_llvm_tool(command);
  return {read_file(root + "/code"), std::move(report)};
}

MachineCode examine(const std::string& line, jit::Compiled compiled) {
  const std::string file = new_folder() / "code";
  write_file(file, compiled.binary);
  const std::string notes = run_llvm_tool("llvm-readelf --notes " + file);
  const auto number = [&](const std::string& key) {
    const size_t at = notes.find(key);
    if (at == std::string::npos) fail(FP8RT_INTERNAL, line, " has no ", key);
    return std::stoi(notes.substr(at + key.size()));
  };
  const std::string listing = run_llvm_tool("llvm-objdump -D -j .text -j .rodata " + file);
  const size_t data = listing.find("section .rodata");
  const size_t code = listing.find("section .text");
  std::string assembly;
  for (const std::string_view row : split(std::string_view(listing).substr(code), '\n')) {
    if (!row.starts_with('\t')) continue;
    const std::string_view instruction = row.substr(1, row.find("//") - 1);
    assembly += concat(instruction.substr(0, instruction.find_last_not_of(' ') + 1), '\n');
  }
  return {.line = line,
          .binary = std::move(compiled.binary),
          .report = std::move(compiled.report),
          .assembly = std::move(assembly),
          .descriptor = listing.substr(data, code - data),
          .registers = number(".vgpr_count:"),
          .scratch_bytes = number(".private_segment_fixed_size:"),
          .shared_bytes = number(".group_segment_fixed_size:"),
          .wave_size = number(".wavefront_size:")};
}

/// Keeps what it compiles. Its identity is new each time, so that no cache answers in its place.
class Examiner final : public jit::Compiler {
 public:
  explicit Examiner(const std::string& target)
      : target_(target), hiprtc_(jit::make_hiprtc(gpu::hip::split_target(target), {})) {}

  std::vector<std::string> options() const override { return hiprtc_->options(); }
  std::string identity() override { return identity_; }
  bool load() override { return takes_clang() || hiprtc_->load(); }
  bool can_run_output_of(std::string_view /*identity*/) const override { return false; }
  std::string describe() override { return hiprtc_->describe(); }

  jit::Compiled compile(const jit::Program& program) const override {
    jit::Compiled compiled =
        takes_clang() ? compile_with_clang(program, target_, options()) : hiprtc_->compile(program);
    MachineCode code = examine(program.label, compiled);
    const std::scoped_lock lock(mutex_);
    by_line_[program.label] = std::move(code);
    return compiled;
  }

  const MachineCode& code_of(const std::string& line) const { return by_line_.at(line); }

 private:
  bool takes_clang() const { return target_.starts_with("gfx950"); }

  std::string target_;
  std::string identity_ = new_folder();
  std::unique_ptr<jit::Compiler> hiprtc_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, MachineCode> by_line_;
};

/// CMocka cannot catch an exception.
template <class Body>
auto or_fail_the_test(const Body& body) {
  try {
    return body();
  } catch (const Error& failure) {
    print_error("%s\n", failure.what());
  }
  _fail(__FILE__, __LINE__);
  return decltype(body()){};
}

}  // namespace

int set_up_amd(void** state) {
  if (set_up(state) != 0) return 1;
  for (const char* variable : {"ROCM_PATH", "HIP_PATH", "HIPRTC_COMPILE_OPTIONS_APPEND"}) {
    unsetenv(variable);
  }
  setenv("FP8RT_HIPRTC", hiprtc_file().c_str(), 1);
  return 0;
}

fs::path hiprtc_file() { return fs::canonical(ROCM_FOLDER "/lib/libhiprtc.so"); }

int MachineCode::count(const std::string& instruction) const {
  int found = 0;
  for (size_t at = assembly.find(instruction); at != std::string::npos;
       at = assembly.find(instruction, at + 1)) {
    ++found;
  }
  return found;
}

std::vector<MachineCode> compile_for_amd(const std::string& architecture,
                                         const std::vector<std::string>& lines) {
  return or_fail_the_test([&] {
    const gpu::Traits traits = gpu::hip::typical_traits(architecture);
    auto compiler = std::make_unique<Examiner>(architecture);
    const Examiner& examiner = *compiler;
    gpu::GpuBackend backend(nullptr, {"offline", 0, traits}, std::move(compiler), {});
    const std::vector<std::string_view> views(lines.begin(), lines.end());
    backend.compile_kernels(views);
    std::vector<MachineCode> codes;
    for (const gpu::Kernel& kernel : gpu::parse_kernels(views, traits)) {
      codes.push_back(examiner.code_of(concat(kernel)));
    }
    return codes;
  });
}

MachineCode compile_source_for_amd(const std::string& architecture, const std::string& source) {
  return or_fail_the_test([&] {
    std::vector<jit::SourceFile> files(jit::embedded_files().begin(), jit::embedded_files().end());
    files.push_back({"test.cu", source});
    Examiner examiner(architecture);
    examiner.load();
    examiner.compile({"test", jit::with_includes("test.cu", files)});
    return examiner.code_of("test");
  });
}

}  // namespace fp8rt::test
