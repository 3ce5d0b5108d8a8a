#include "jit/rtc_library.hpp"

#include <memory>

#include "core/error.hpp"

namespace fp8rt::jit {
namespace {

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& string : strings) pointers.push_back(string.c_str());
  return pointers;
}

}  // namespace

Compiled RtcLibrary::compile(const Program& program, std::vector<std::string> options) const {
  options.insert(options.end(), own_options.begin(), own_options.end());
  for (const std::string& macro : program.macros) options.push_back("-D" + macro);

  std::vector<std::string> paths;
  std::vector<std::string> texts;
  for (const SourceFile& file : program.files) {
    paths.emplace_back(file.path);
    texts.emplace_back(file.text);
  }
  rtc::Handle handle = nullptr;
  check(create_program(&handle, texts.at(0).c_str(), paths.at(0).c_str(),
                       static_cast<int>(texts.size()) - 1, c_strings(texts).data() + 1,
                       c_strings(paths).data() + 1));
  const std::unique_ptr<rtc::Handle, decltype(destroy_program)> owner(&handle, destroy_program);
  const rtc::Result result =
      compile_program(handle, static_cast<int>(options.size()), c_strings(options).data());

  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    check(get_size(handle, &size));
    std::string bytes(size, '\0');
    if (size != 0) check(get(handle, bytes.data()));
    return bytes;
  };
  std::string report = fetch(log_size, get_log);
  while (report.ends_with('\0') || report.ends_with('\n')) report.pop_back();
  if (result == rtc::kOutOfMemory) check(result);
  if (result != rtc::kSuccess) {
    fail(FP8RT_COMPILE_FAILED, name, " cannot compile \"", program.label, "\" (",
         error_string(result), "):\n", report);
  }
  return {fetch(code_size, get_code), std::move(report)};
}

void RtcLibrary::check(rtc::Result result) const {
  if (result == rtc::kSuccess) return;
  fail(result == rtc::kOutOfMemory ? FP8RT_OUT_OF_MEMORY : FP8RT_COMPILE_FAILED, name,
       " failed with ", error_string(result));
}

}  // namespace fp8rt::jit
