#include "jit/builder.hpp"

#include <chrono>

#include "core/error.hpp"

namespace fp8rt::jit {

Builder::Builder(std::unique_ptr<Compiler> compiler, std::string architecture,
                 const Settings& settings)
    : compiler_(std::move(compiler)),
      architecture_(std::move(architecture)),
      log_(settings.log),
      cache_(settings) {}

std::string Builder::build(const Program& program) {
  RecordKey key = key_of(program);
  if (std::optional<Record> cached = find(key)) {
    ++from_cache_;
    return std::move(cached->payload);
  }

  const auto start = std::chrono::steady_clock::now();
  Compiled compiled = compiler_->compile(program);
  const auto took = std::chrono::steady_clock::now() - start;
  ++compiled_;
  log_->write(FP8RT_LOG_INFO, "compiled ", program.label, " for ", architecture_, " in ",
              took / std::chrono::milliseconds(1), " ms");
  log_->write(FP8RT_LOG_DEBUG, program.label, ":\n", compiled.report);

  Record record{std::move(key), compiler_->identity(), std::move(compiled.binary)};
  cache_.store(Part::kernels, record);
  return std::move(record.payload);
}

bool Builder::can_build(const Program& program) {
  try {
    find(key_of(program));
    return true;
  } catch (const Error& error) {
    if (error.status() != FP8RT_UNAVAILABLE) throw;
    return false;
  }
}

RecordKey Builder::key_of(const Program& program) const {
  std::string inputs;
  for (const std::string& option : compiler_->options()) inputs += concat("option ", option, '\n');
  for (const std::string& macro : program.macros) inputs += concat("macro ", macro, '\n');
  for (const SourceFile& file : program.files) {
    inputs += concat("file ", file.path, ' ', file.text.size(), '\n', file.text);
  }
  return {program.label, architecture_, std::move(inputs)};
}

std::optional<Record> Builder::find(const RecordKey& key) {
  const std::string expected = compiler_->identity();
  if (!expected.empty()) {
    if (std::optional<Record> record = cache_.find(Part::kernels, key, expected)) return record;
  }
  if (compiler_->load()) {
    const std::string loaded = compiler_->identity();
    return loaded == expected ? std::nullopt : cache_.find(Part::kernels, key, loaded);
  }
  for (const std::string& compiler : cache_.compilers_of(Part::kernels, key)) {
    if (!compiler_->can_run_output_of(compiler)) continue;
    if (std::optional<Record> record = cache_.find(Part::kernels, key, compiler)) return record;
  }
  fail(FP8RT_UNAVAILABLE, "the kernel \"", key.subject, "\" is not in the cache, ",
       cache_.describe(), ", and ", compiler_->describe());
}

}  // namespace fp8rt::jit
