#include "gpu/cuda/driver.hpp"

#include <tuple>

#include "common/counters.h"
#include "core/error.hpp"
#include "gpu/cuda/kernels.hpp"
#include "gpu/memo.hpp"
#include "gpu/runtime/driver.hpp"
#include "gpu/runtime/scope.hpp"
#include "jit/nvrtc.hpp"

namespace fp8rt::gpu::cuda {
namespace {

constexpr int kOldestCapability = 80;

/// Graphs hold dependent launches from this version on.
constexpr int kDependentGraphsVersion = 12030;

/// Never released, as in the CUDA runtime: queued work and loaded kernels depend on it.
Context primary_context(const Library& cuda, int ordinal) {
  Context context = nullptr;
  cuda.check(cuda.retain_primary(&context, cuda.handle_of_device(ordinal)),
             "create the GPU's context");
  return context;
}

/// CUDA does not promise that a cooperative launch may be dependent too. It works on this one.
constexpr int kDependentGridsVersion = 13000;

class CudaDriver final : public RuntimeDriver {
 public:
  CudaDriver(int ordinal, const Log& log)
      : RuntimeDriver(library(), ordinal, primary_context(library(), ordinal), log),
        cuda_(library()) {
    create_pool(kHasPools);
    Traits& traits = device_.traits;
    const RelaxedContext scope(cuda_, context_);
    u64 id = 0;
    cuda_.check(cuda_.context_id(context_, &id), "identify the GPU's context");
    counters_ = &CounterPool::of(cuda_, id);
    if (traits.cluster_reach[2] == 0) return;
    const bool known = query_cluster_reach(cuda_, context_, traits);
    std::string reaches;
    for (const int reach : std::span(traits.cluster_reach).subspan(1))
      reaches += concat(' ', reach);
    log.write(FP8RT_LOG_INFO, "multiprocessors that clusters of 1 to ", Traits::kMaxCluster,
              known ? " reach:" : " are estimated to reach:", reaches);
  }

  std::unique_ptr<jit::Compiler> make_compiler(const Settings& settings) const override {
    return jit::make_nvrtc({device_.traits.capability, cuda_.cuda_version / 1000}, settings);
  }

  Function load(const std::string& binary, const std::string& entry_point) override {
    const RelaxedContext scope(cuda_, context_);
    return load_function(cuda_, context_, device_.traits, binary, entry_point);
  }

  void launch(Function function, const Geometry& geometry, const void* params,
              Stream stream) override {
    const CurrentContext scope(cuda_, context_);
    Geometry allowed = geometry;
    allowed.dependent =
        geometry.dependent && device_.traits.capability >= 90 &&
        (cuda_.cuda_version >= kDependentGridsVersion || !geometry.cooperative) &&
        (cuda_.cuda_version >= kDependentGraphsVersion || !capture_of(stream).active);
    launch_function(cuda_, function, allowed, params, handle_of(stream));
  }

  Counters counters(Stream stream) override {
    const CurrentContext scope(cuda_, context_);
    if (const Address recorded = counters_->for_graph(handle_of(stream))) return {recorded};
    u64 id = 0;
    cuda_.check(cuda_.stream_id(handle_of(stream), &id), "identify the stream");
    if (const Address kept = counters_->for_stream(id)) return {kept};
    const Address scratch = allocate_scratch(kCounterBytes, stream);
    const Result result = cuda_.set_bytes(scratch, 0, kCounterBytes, handle_of(stream));
    if (result != kSuccess) release_scratch(scratch, stream);
    cuda_.check(result, "clear the kernels' counters");
    return {scratch, true};
  }

  TensorMap tensor_map(const Matrix& matrix, int box_rows, int box_bytes, int rank) const override {
    // A loop's calls ask for the same few again and again.
    const std::tuple key{matrix.address,  matrix.rows,
                         matrix.cols,     matrix.row_stride,
                         matrix.matrices, matrix.matrix_stride,
                         matrix.dtype,    box_rows,
                         box_bytes,       rank,
                         context_};
    return remembered(key, matrix.address, [&] {
      const CurrentContext scope(cuda_, context_);
      return encode_tensor_map(cuda_, matrix, box_rows, box_bytes, rank);
    });
  }

 protected:
  CounterPool& counter_pool() const override { return *counters_; }

  std::optional<Address> end_of_reachable_range(Address address) const override {
    u32 type = 0;
    u32 managed = 0;
    int owner = -1;
    Address on_device = 0;
    Address start = 0;
    size_t size = 0;
    std::array attributes{kMemoryType,    kIsManaged,  kDeviceOrdinal,
                          kDevicePointer, kRangeStart, kRangeSize};
    std::array<void*, attributes.size()> values{&type, &managed, &owner, &on_device, &start, &size};
    // An address that the driver does not know is no error, and leaves the values zero.
    cuda_.check(
        cuda_.pointer_attributes(attributes.size(), attributes.data(), values.data(), address),
        "examine an address");
    const bool reachable = managed != 0 || (type == kDeviceMemory && owner == ordinal_) ||
                           (type == kHostMemory && on_device == address);
    return reachable ? std::optional(start + size) : std::nullopt;
  }

 private:
  const Library& cuda_;
  CounterPool* counters_ = nullptr;
};

}  // namespace

std::shared_ptr<Driver> open_driver(int ordinal, const Log& log) {
  const Traits traits = library().describe_device(ordinal).traits;
  if (traits.capability < kOldestCapability) {
    fail(FP8RT_UNAVAILABLE, "the ", traits.name, " is ", traits.architecture,
         ", but fp8rt needs sm_80 or later. To run without the GPU, set FP8RT_DEVICE=cpu");
  }
  return std::make_shared<CudaDriver>(ordinal, log);
}

}  // namespace fp8rt::gpu::cuda
