#include "jit/found_compiler.hpp"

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

std::string FoundCompiler::identity() {
  const std::scoped_lock lock(mutex_);
  choose(/*must_load=*/false);
  return identity_;
}

bool FoundCompiler::load() {
  const std::scoped_lock lock(mutex_);
  choose(/*must_load=*/true);
  if (!library_ && search_->forced) fail(FP8RT_UNAVAILABLE, absence());
  return library_.has_value();
}

std::string FoundCompiler::describe() {
  const std::scoped_lock lock(mutex_);
  choose(/*must_load=*/true);
  return library_ ? presence() : absence();
}

Compiled FoundCompiler::compile(const Program& program) const {
  if (!library_) fail(FP8RT_INTERNAL, "the compiler was used before it was loaded");
  return library_->compile(program, options());
}

/// Drops files from the front of the search until one seems to work or, once loaded, does.
void FoundCompiler::choose(bool must_load) {
  if (!search_) search_ = search(compiler_path_);
  if (library_ || (!must_load && !identity_.empty())) return;
  std::vector<FoundFile>& files = search_->files;
  while (!files.empty()) {
    try {
      identity_ = identify(files.front());
      if (!must_load && !identity_.empty()) return;
      library_ = open(files.front());
      identity_ = library_->identity;
      log_->write(FP8RT_LOG_INFO, "found ", presence());
      return;
    } catch (const Error& error) {
      if (error.status() == FP8RT_OUT_OF_MEMORY) throw;
      rejected_.push_back(concat(files.front().path, ": ", error.what()));
      files.erase(files.begin());
      identity_.clear();
    }
  }
}

std::string FoundCompiler::presence() const {
  return concat(library_->name, " at ", search_->files.front().path, " (", identity_, ")");
}

/// The cure comes before the list, which an error record may cut short.
std::string FoundCompiler::absence() const {
  std::string text = cure(search_->forced) + " Tried:";
  for (const std::string& file : rejected_) text += concat("\n  ", file);
  for (const std::string& place : search_->tried) text += concat("\n  ", place);
  return text;
}

Compiled RtcLibrary::compile(const Program& program, std::vector<std::string> options) const {
  for (const std::string& own : own_options) {
    const std::string prefix = own.substr(0, own.find('=')) + '=';
    std::erase_if(options, [&](const std::string& option) { return option.starts_with(prefix); });
    options.push_back(own);
  }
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
