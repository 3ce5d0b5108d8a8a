// A vendor's library, opened and initialized once for the process.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "gpu/runtime/api.hpp"
#include "jit/shared_library.hpp"

namespace fp8rt::gpu::runtime {

class Library : public Api, public Pinned {
 public:
  enum class State : u8 { absent, broken, ready };

  State state = State::absent;
  std::string problem;  ///< Unless ready: what is wrong, and the cure.
  std::string release;  ///< "libcuda.so.1, CUDA 12.4".
  int devices = 0;

  /// "cuda" or "hip".
  virtual std::string_view kind() const = 0;
  /// It creates no context.
  virtual Device describe_device(int ordinal) const = 0;

  /// Makes the context current. Unless it already was, gives what `leave` needs to undo that.
  virtual std::optional<Context> enter(Context context) const = 0;
  virtual void leave(Context previous) const noexcept = 0;

  /// Throws unless `result` is success. `action` completes "cannot ...".
  void check(Result result, const char* action) const {
    if (result != kSuccess) report(result, action);
  }
  [[noreturn]] void report(Result result, std::string_view action) const;
  /// Keeps a failure of ours from the next library that asks the vendor for the thread's last one.
  virtual void forget_failure() const noexcept {}

  /// Null, or what to call before destroying a graph whose launches may still be queued.
  virtual Pointer<Result()> wait_for_graphs() const noexcept { return nullptr; }

  int handle_of_device(int ordinal) const;
  int attribute_of(int handle, int attribute) const;

  /// Modules are never unloaded, so all of fp8rt's contexts on a GPU share one copy of each. That
  /// GPU is current, and `owner` identifies it.
  Function load_function(u64 owner, const std::string& image, const std::string& entry_point) const;

 protected:
  /// Whether every call on the GPU will now fail, until the process ends.
  virtual bool is_fatal(Result result) const;
  /// "ERROR_NAME (what it means)".
  std::string explain(Result result) const;
  /// With its label, its name and the size of its memory.
  Device name_device(int ordinal, Traits traits) const;

  void give_up(State reason, std::string text);
  /// The last step of opening. `who` is "the NVIDIA driver".
  void count_devices(std::string_view who);

 private:
  mutable std::mutex modules_mutex_;
  mutable std::map<std::pair<u64, std::string>, Module> modules_;
};

/// Whether a library failed to open because there is none, and not because it is unusable.
bool is_missing(const jit::SharedLibrary& file, std::string_view name);

// Neither vendor's library survives a fork, once it is initialized.

inline constexpr std::string_view kForkCure =
    R"(start the child with exec (in Python, the "spawn" method), or use the device "cpu")";

void watch_for_forks();
bool is_forked() noexcept;
void check_not_forked();

}  // namespace fp8rt::gpu::runtime
