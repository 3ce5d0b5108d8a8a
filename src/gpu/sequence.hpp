// The launches of one call. Code that lowers a step writes them here; nothing reaches the device
// until the whole call is lowered and every kernel is loaded. The same code serves running,
// explaining and preparing, so the three cannot disagree.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "common/tensor_map.h"
#include "core/scratch.hpp"
#include "core/short_list.hpp"
#include "core/text.hpp"
#include "gpu/kernel.hpp"
#include "gpu/traits.hpp"

namespace fp8rt::gpu {

class Driver;
class Winners;

struct Geometry {
  std::array<u32, 3> grid{1, 1, 1};
  u32 threads = 0;
  u32 shared_bytes = 0;  ///< Dynamic shared memory.
  u32 cluster = 1;       ///< Blocks along x.
  bool cooperative = false;
  /// The kernel may start while the one before it ends, so it calls wait_for_previous_kernel()
  /// before it touches global memory. Ignored by GPUs that cannot do that.
  bool dependent = false;
  /// The kernel's argument has a member `Address counters`, to be set as common/counters.h says.
  bool uses_counters = false;
};

/// Work that a vendor's library queues. Whatever could fail before it is queued is done.
class LibraryCall : public Pinned {
 public:
  virtual void run(Stream stream) const = 0;
};

/// Of one of our kernels, or of a library's.
struct Launch {
  static constexpr size_t kMaxParamBytes = 1536;

  /// Leaves the rest of `params` unset: the driver reads only what the kernel takes.
  template <class Params>
  Launch(const Kernel& launched, const Geometry& shape, const Params& given)
      : kernel(launched), geometry(shape) {
    static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= kMaxParamBytes);
    std::memcpy(params.data(), &given, sizeof given);
    if constexpr (requires { given.counters; }) counters_offset = offsetof(Params, counters);
  }

  Launch(std::string_view name, std::unique_ptr<const LibraryCall> made)
      : function(name), call(std::move(made)) {}

  bool is_kernel() const { return function.empty(); }
  /// The kernel's line, or the library's function.
  std::string name() const { return is_kernel() ? concat(kernel) : std::string(function); }

  alignas(64) std::array<std::byte, kMaxParamBytes> params;
  Kernel kernel;
  Geometry geometry;
  size_t counters_offset = 0;
  std::string_view function;
  std::unique_ptr<const LibraryCall> call;  ///< Only when running.
  std::string note;                         ///< Only when explaining.
};

enum class Purpose : u8 { run, explain, prepare };

class Sequence {
 public:
  /// `driver` is used only to run. `tuning` is null when stored results are ignored.
  Sequence(Purpose purpose, const Traits& traits, Scratch& scratch, Driver* driver, Winners* tuning)
      : purpose_(purpose), traits_(traits), scratch_(scratch), driver_(driver), tuning_(tuning) {}

  Purpose purpose() const { return purpose_; }
  const Traits& traits() const { return traits_; }
  Scratch& scratch() { return scratch_; }
  Winners* tuning() const { return tuning_; }

  template <class Params>
  void launch(const Kernel& kernel, const Geometry& geometry, const Params& params) {
    launches_.emplace_back(kernel, geometry, params);
  }

  void call(std::string_view function, std::unique_ptr<const LibraryCall> made) {
    launches_.emplace_back(function, std::move(made));
  }

  /// Scratch for a library's call and the launches around it, which later steps use again.
  Address library_scratch(u64 bytes);
  bool has_library_scratch() const { return library_bytes_ != 0; }
  /// For a workspace that was sized before the library was tuned or pinned.
  void keep_library_out_of_workspace() { library_avoids_workspace_ = true; }

  /// Adds words to the last launch's line of `explain`, such as why a copy is made.
  template <class... Pieces>
  void note(const Pieces&... pieces) {
    if (purpose_ == Purpose::explain) launches_.back().note += concat(pieces...);
  }

  /// While preparing: a kernel that the step could choose for fewer rows or, offline, on another
  /// GPU of this architecture.
  void also_prepare(const Kernel& kernel) { alternatives_.push_back(kernel); }

  /// Describes a matrix with aligned rows to TMA, in boxes of `box_rows` by `box_bytes` (32, 64 or
  /// 128), swizzled over that width. A box of one row is plain, and up to 256 elements wide. All
  /// zeros unless running. With a `rank` of 3, the last coordinate picks a matrix of a stack.
  TensorMap tensor_map(const Matrix& matrix, int box_rows, int box_bytes, int rank = 2) const;

  std::span<Launch> launches() { return launches_; }
  const std::vector<Kernel>& alternatives() const { return alternatives_; }

 private:
  Purpose purpose_;
  const Traits& traits_;
  Scratch& scratch_;
  Driver* driver_;
  Winners* tuning_;
  ShortList<Launch, 4> launches_;
  std::vector<Kernel> alternatives_;
  Address library_address_ = 0;
  u64 library_bytes_ = 0;
  bool library_avoids_workspace_ = false;
};

}  // namespace fp8rt::gpu
