#include "jit/found_compiler.hpp"

#include "core/error.hpp"

namespace fp8rt::jit {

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

}  // namespace fp8rt::jit
