#include "gpu/hip/driver.hpp"

#include "core/error.hpp"
#include "gpu/hip/library.hpp"
#include "gpu/hip/scratch_cache.hpp"
#include "gpu/hip/targets.hpp"
#include "gpu/runtime/driver.hpp"
#include "gpu/runtime/scope.hpp"

namespace fp8rt::gpu::hip {
namespace {

class HipDriver final : public RuntimeDriver {
 public:
  HipDriver(int ordinal, const Log& log)
      : RuntimeDriver(library(), ordinal, context_of(ordinal), log), hip_(library()) {
    // On gfx12, fresh memory from a pool has been seen to lose stores.
    if (device_.traits.architecture.starts_with("gfx12")) {
      scratch_ = &ScratchCache::of(hip_, ordinal, kept_scratch_bytes());
    } else {
      create_pool(kHasPools);
    }
  }

  ~HipDriver() override {
    with_scratch([](ScratchCache& cache) { cache.clear(); });
  }

  Address allocate_scratch(u64 bytes, Stream stream) override {
    if (scratch_ == nullptr) return RuntimeDriver::allocate_scratch(bytes, stream);
    const RelaxedContext scope(hip_, context_);
    const Address address = scratch_->take(bytes, handle_of(stream));
    if (address == 0) {
      hip_.report(kOutOfMemory, concat("allocate ", bytes, " bytes of scratch on ", device_.label));
    }
    return address;
  }

  void release_scratch(Address address, Stream stream) noexcept override {
    if (scratch_ == nullptr) RuntimeDriver::release_scratch(address, stream);
    with_scratch([&](ScratchCache& cache) { cache.give_back(address); });
  }

  void synchronize(Stream stream) override {
    RuntimeDriver::synchronize(stream);
    with_scratch([&](ScratchCache& cache) { cache.trim(handle_of(stream)); });
  }

  std::unique_ptr<jit::Compiler> make_compiler(const Settings& settings) const override {
    jit::HiprtcTarget target = split_target(hip_.target_of(ordinal_));
    target.runtime_folder = hip_.folder;
    return jit::make_hiprtc(std::move(target), settings);
  }

  Function load(const std::string& binary, const std::string& entry_point) override {
    const RelaxedContext scope(hip_, context_);
    return hip_.load_function(static_cast<u64>(ordinal_), binary, entry_point);
  }

  void launch(Function function, const Geometry& geometry, const void* params,
              Stream stream) override {
    const CurrentContext scope(hip_, context_);
    const auto [x, y, z] = geometry.grid;
    void* argument = const_cast<void*>(params);  // The runtime only reads it.
    if (!geometry.cooperative) {
      hip_.check(hip_.launch(function, x, y, z, geometry.threads, 1, 1, geometry.shared_bytes,
                             handle_of(stream), &argument, nullptr),
                 "launch a kernel");
      return;
    }
    // ROCm 6 would run it at once, and leave it out of the graph.
    if (capture_of(stream).active) {
      unsupported("stream ", Hex{stream}, " is recording, but on AMD GPUs a graph cannot hold a ",
                  "cooperative kernel; do not pin one");
    }
    hip_.check(hip_.launch_cooperative(function, x, y, z, geometry.threads, 1, 1,
                                       geometry.shared_bytes, handle_of(stream), &argument),
               "launch a cooperative kernel");
  }

  Counters counters(Stream /*stream*/) override {
    fail(FP8RT_INTERNAL, "a kernel asked for counters, which AMD GPUs do not have");
  }

  TensorMap tensor_map(const Matrix& /*matrix*/, int /*box_rows*/, int /*box_bytes*/,
                       int /*rank*/) const override {
    fail(FP8RT_INTERNAL, "a kernel that needs TMA was chosen for ", device_.traits.architecture);
  }

 protected:
  CounterPool& counter_pool() const override {
    return CounterPool::of(hip_, static_cast<u64>(ordinal_));
  }

  std::optional<Address> end_of_reachable_range(Address address) const override {
    PointerProperties pointer;
    // An address that the runtime does not know is an error in some releases.
    const Result result = hip_.pointer_properties(&pointer, address);
    if (result == kInvalidValue) {
      hip_.forget_failure();
      return std::nullopt;
    }
    hip_.check(result, "examine an address");
    const bool reachable = pointer.managed != 0 ||
                           (pointer.type == kDeviceMemory && pointer.owner == ordinal_) ||
                           (pointer.type == kHostMemory && pointer.on_device == address);
    if (!reachable) return std::nullopt;
    Address start = 0;
    size_t size = 0;
    if (hip_.address_range(&start, &size, address) != kSuccess) hip_.forget_failure();
    return start + size;
  }

 private:
  /// Making the GPU current fails only where there is nothing left to free.
  template <class Work>
  void with_scratch(Work work) const noexcept {
    if (scratch_ == nullptr) return;
    try {
      const RelaxedContext scope(hip_, context_);
      work(*scratch_);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  }

  const Library& hip_;
  ScratchCache* scratch_ = nullptr;  ///< In place of a pool.
};

}  // namespace

std::shared_ptr<Driver> open_driver(int ordinal, const Log& log) {
  check_supported(library().target_of(ordinal));
  return std::make_shared<HipDriver>(ordinal, log);
}

}  // namespace fp8rt::gpu::hip
