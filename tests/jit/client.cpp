// A program for tests that need a process of their own, since a library cannot be unloaded.
//   client --search   prints the copies of NVRTC that are found, and the places that have none
//   client LINES      compiles those kernels offline, and prints the log and the outcome
#include <dlfcn.h>

#include <cinttypes>
#include <cstdio>
#include <string_view>

#include "fp8rt.h"
#include "jit/nvrtc.hpp"

namespace {

void search() {
  const fp8rt::jit::Search found = fp8rt::jit::search_for_nvrtc("");
  for (const auto& file : found.files) std::printf("found %s\n", file.path.c_str());
  for (const auto& place : found.tried) std::printf("tried %s\n", place.c_str());
}

bool is_loaded(const char* library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

void compile(const char* lines) {
  const fp8rt_context_options options{
      .struct_size = sizeof options,
      .log_level = FP8RT_LOG_INFO,
      .log = [](void*, fp8rt_log_level, const char* message) { std::puts(message); },
      .offline_architecture = "sm_90"};
  fp8rt_error error{sizeof error};
  fp8rt_context* context = nullptr;
  fp8rt_context_info info{sizeof info};
  if (fp8rt_context_create(&options, &context, &error) != FP8RT_OK ||
      fp8rt_kernels_compile(context, lines, &error) != FP8RT_OK ||
      fp8rt_context_describe(context, &info, &error) != FP8RT_OK) {
    std::printf("%s: %s\n", fp8rt_status_name(error.status), error.message);
  } else {
    std::printf("ok: %" PRIu64 " compiled, %" PRIu64 " cached, NVRTC %s\n", info.kernels_compiled,
                info.kernels_from_cache,
                is_loaded("libnvrtc.so.12") || is_loaded("libnvrtc.so.13") ? "loaded" : "unused");
  }
  fp8rt_context_destroy(context);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return 2;
  if (std::string_view(arguments[1]) == "--search") {
    search();
  } else {
    compile(arguments[1]);
  }
  return 0;
}
