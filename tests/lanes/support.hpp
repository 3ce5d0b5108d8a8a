// Runs a test's own kernel through fp8rt's HIP driver, on the model.
#pragma once

#include <vector>

#include "../jit/support.hpp"
#include "core/error.hpp"
#include "gpu/hip/driver.hpp"
#include "jit/program.hpp"

namespace fp8rt::test {

/// Before the first call of HIP. fp8rt finds the stand-in for hiprtc beside the one for the
/// runtime.
inline void model_gpus(const char* architectures) {
  setenv("FP8RT_LANES", architectures, 1);
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  unsetenv("FP8RT_HIPRTC");
}

class TestKernel {
 public:
  static constexpr size_t kWords = 1024;

  /// The body sees `u32* out`, with kWords zeros, and `u32 thread`.
  explicit TestKernel(const std::string& body, int ordinal = 0)
      : driver_(gpu::hip::open_driver(ordinal, Log())), out_(driver_->allocate(kBytes)) {
    const std::string source = concat(R"(
      #include "common/intrinsics.cuh"
      namespace fp8rt {
      extern "C" __global__ void fp8rt_test(u32* out) {
        const u32 thread = threadIdx.x;)",
                                      body, "}}");
    std::vector<jit::SourceFile> files(jit::embedded_files().begin(), jit::embedded_files().end());
    files.push_back({"test.cu", source});
    const auto compiler = driver_->make_compiler({});
    compiler->load();
    function_ = driver_->load(
        compiler->compile({"test", jit::with_includes("test.cu", files)}).binary, "fp8rt_test");
  }
  TestKernel(const TestKernel&) = delete;
  TestKernel& operator=(const TestKernel&) = delete;
  ~TestKernel() { driver_->release(out_); }

  gpu::Driver& driver() const { return *driver_; }

  std::vector<u32> run(const gpu::Geometry& geometry) const {
    const std::vector<u32> zeros(kWords);
    driver_->copy_to_device(out_, zeros.data(), kBytes, 0);
    launch(geometry, 0);
    return words();
  }

  void launch(const gpu::Geometry& geometry, Stream stream) const {
    driver_->launch(function_, geometry, &out_, stream);
  }

  std::vector<u32> words() const {
    std::vector<u32> words(kWords);
    driver_->copy_to_host(words.data(), out_, kBytes, 0);
    driver_->synchronize(0);
    return words;
  }

  /// The error that launching on that stream and then waiting gives, or "".
  std::string failure(const gpu::Geometry& geometry, Stream stream = 0) const {
    try {
      launch(geometry, stream);
      driver_->synchronize(stream);
      return "";
    } catch (const Error& failure) {
      return concat(fp8rt_status_name(failure.status()), ": ", failure.what());
    }
  }

 private:
  static constexpr size_t kBytes = kWords * sizeof(u32);

  std::shared_ptr<gpu::Driver> driver_;
  Address out_;
  gpu::Function function_ = nullptr;
};

}  // namespace fp8rt::test
