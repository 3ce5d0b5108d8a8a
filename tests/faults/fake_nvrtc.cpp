// Its machine code is ELF's magic, and then the source's name and the options.
#include "fake_nvrtc.hpp"

#include <nvrtc.h>

#include <cstdlib>
#include <cstring>

namespace {

fp8rt::test::FakeNvrtc state;

constexpr size_t kCodeBytes = 2048;

char* code_of(nvrtcProgram program) { return reinterpret_cast<char*>(program); }

void append(nvrtcProgram program, const char* text) {
  std::strncat(code_of(program), text, kCodeBytes - 1 - std::strlen(code_of(program)));
}

template <class Body>
nvrtcResult unless_it_fails(Body body, bool is_about_a_program = true) {
  const auto result = static_cast<nvrtcResult>(state.failure(is_about_a_program));
  if (result == NVRTC_SUCCESS) body();
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
extern "C" {

fp8rt::test::FakeNvrtc* fake_nvrtc() { return &state; }

const char* nvrtcGetErrorString(nvrtcResult) { return "the test's error"; }

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *minor = 0;
  return unless_it_fails([&] { *major = 13; }, false);
}
nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  return unless_it_fails([&] { *count = 1; }, false);
}
nvrtcResult nvrtcGetSupportedArchs(int* capabilities) {
  return unless_it_fails([&] { *capabilities = 90; }, false);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char* name, int,
                               const char* const*, const char* const*) {
  return unless_it_fails([&] {
    *program = static_cast<nvrtcProgram>(std::calloc(kCodeBytes, 1));
    ++state.live_programs;
    append(*program, "\177ELF");
    append(*program, name);
  });
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  std::free(*program);
  --state.live_programs;
  return unless_it_fails([] {});
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  return unless_it_fails([&] {
    for (int i = 0; i < count; ++i) append(program, options[i]);
  });
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) {
  return unless_it_fails([&] { *size = 1; });
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) {
  return unless_it_fails([&] { *log = '\0'; });
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return unless_it_fails([&] { *size = std::strlen(code_of(program)) + 1; });
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* code) {
  const char* text = code_of(program);
  return unless_it_fails([&] { std::memcpy(code, text, std::strlen(text) + 1); });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
