#include "gpu/runtime/library.hpp"

#include <pthread.h>

#include <atomic>

#include "core/error.hpp"

namespace fp8rt::gpu::runtime {
namespace {

std::atomic<bool> forked = false;

}  // namespace

void Library::report(Result result, std::string_view action) const {
  const std::string message = concat("cannot ", action, ": ", explain(result));
  forget_failure();
  if (result == kOutOfMemory) fail(FP8RT_OUT_OF_MEMORY, message);
  if (result >= kFirstCaptureError && result <= kLastCaptureError) invalid(message);
  if (is_fatal(result)) {
    fail(FP8RT_DEVICE_FAILED, message,
         ". This error is fatal: it may come from any earlier work on the GPU, which this process "
         "cannot use again");
  }
  fail(FP8RT_DEVICE_FAILED, message);
}

int Library::handle_of_device(int ordinal) const {
  int handle = 0;
  check(device_get(&handle, ordinal), "find the GPU");
  return handle;
}

int Library::attribute_of(int handle, int attribute) const {
  int value = 0;
  check(device_attribute(&value, attribute, handle), "read the GPU's attributes");
  return value;
}

Function Library::load_function(u64 owner, const std::string& image,
                                const std::string& entry_point) const {
  const std::scoped_lock lock(modules_mutex_);
  auto& [key, module] = *modules_.try_emplace({owner, image}, nullptr).first;
  if (module == nullptr) {
    Module loaded = nullptr;
    check(module_load(&loaded, key.second.c_str()), "load a kernel");
    module = loaded;
  }
  Function function = nullptr;
  const Result found = module_function(&function, module, entry_point.c_str());
  if (found != kSuccess) report(found, concat("load ", entry_point));
  return function;
}

bool Library::is_fatal(Result result) const {
  return result == kEccUncorrectable || result == kIllegalAddress || result == kLaunchTimeout ||
         result == kAssert;
}

std::string Library::explain(Result result) const {
  const auto ask = [&](auto function) {
    const char* text = nullptr;
    return function != nullptr && function(result, &text) == kSuccess ? text : nullptr;
  };
  const char* name = ask(error_name);
  const char* meaning = ask(error_string);
  if (name == nullptr || meaning == nullptr) return concat(kind(), " error ", result);
  return concat(name, " (", meaning, ")");
}

Device Library::name_device(int ordinal, Traits traits) const {
  const int handle = handle_of_device(ordinal);
  std::array<char, 256> name{};
  size_t memory_bytes = 0;
  check(device_name(name.data(), name.size() - 1, handle), "read the GPU's name");
  check(device_memory(&memory_bytes, handle), "read the size of the GPU's memory");
  traits.name = name[0] != '\0' ? name.data() : traits.architecture;
  return {concat(kind(), ':', ordinal), memory_bytes, std::move(traits)};
}

void Library::give_up(State reason, std::string text) {
  state = reason;
  problem = std::move(text);
}

void Library::count_devices(std::string_view who) {
  if (const Result counted = device_count(&devices); counted != kSuccess) {
    give_up(State::broken, concat(who, " cannot count its GPUs: ", explain(counted)));
  } else if (devices == 0) {
    give_up(State::absent, concat(who, " sees no GPU"));
  } else {
    state = State::ready;
  }
}

bool is_missing(const jit::SharedLibrary& file, std::string_view name) {
  // The loader names a file that it found by its path, and one that it did not as it was asked.
  return file.failure().starts_with(concat(name, ": ")) ||
         file.failure().find(concat(' ', name, ": ")) != std::string::npos;
}

void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool is_forked() noexcept { return forked.load(std::memory_order_relaxed); }

void check_not_forked() {
  if (is_forked()) {
    fail(FP8RT_UNAVAILABLE, "the GPU was initialized before this process was forked, and its ",
         "driver does not survive a fork; ", kForkCure);
  }
}

}  // namespace fp8rt::gpu::runtime
