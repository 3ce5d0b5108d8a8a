// A device for the stand-in driver, on which a whole search can run.
//
// The tuner's own kernels run from their sources. A Hopper kernel cannot, so the portable one plays
// it: that repeats the reference's product, into the matrix that the tuner filled last.
#pragma once

#include <functional>
#include <vector>

#include "fake_cuda.hpp"
#include "host_kernels/kernels.hpp"

namespace fp8rt::test {

class PlayedGpu final : public FakeDevice {
 public:
  static constexpr double kUsualSeconds = 20e-6;

  /// How a Hopper kernel differs from a right one of the usual speed.
  struct Role {
    double seconds = kUsualSeconds;
    std::function<void(portable::MatmulParams&)> flaw;
    CUresult launch = CUDA_SUCCESS;
  };

  CUresult run(const std::string& image, const CUlaunchConfig& config, const void* params) override;
  double seconds_of(const std::string& image) override;

  /// By the kernel's line.
  std::map<std::string, Role> roles;
  /// The root mean square of the latest reference.
  double typical_answer = 0;

 private:
  struct Reference {
    portable::MatmulParams params;
    Grid grid;
    u64 first_element;  ///< Where element (0, 0) of its output is, in what is filled.
  };

  CUresult play(const Role& role) const;

  portable::RandomParams last_fill_{.dtype = DType::float32};
  std::vector<Reference> references_;  ///< One for each group.
  bool is_in_references_ = false;
};

}  // namespace fp8rt::test
