// Checks and times configurations on the device.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gpu/kernel_library.hpp"
#include "gpu/tuning/search.hpp"
#include "portable/compare.h"

namespace fp8rt::gpu::tuning {

/// The parts of a back end that tuning works with.
struct Gpu {
  Backend& backend;
  const Traits& traits;
  KernelLibrary& kernels;
};

/// What a workload may do to judge an answer.
class Comparer : public Pinned {
 public:
  virtual void run(const Step& step) = 0;
  /// `exact` is float32, and has the strides of `got`.
  virtual std::vector<portable::ErrorSum> compare(const Matrix& got, const Matrix& exact) = 0;
};

/// A call on the tuner's own data.
class Workload : public Pinned {
 public:
  /// Of the inputs. Calls that take them in turn find none of them in the L2 cache.
  virtual i64 copies() const = 0;
  /// A guess at the time of a call's work, which need only be of the right order.
  virtual double rough_seconds() const = 0;
  virtual Step step(const std::string& line, i64 copy) const = 0;

  /// Fills the inputs, and computes the right answer for the first copy.
  virtual void generate(Sequence& sequence) const = 0;
  virtual void reset_output(Sequence& sequence) const = 0;
  /// What is wrong with the answer for the first copy, or "".
  virtual std::string judge(Comparer& comparer) const = 0;
};

/// They run on a stream of their own.
std::unique_ptr<Trials> make_trials(const Gpu& gpu, std::unique_ptr<Workload> workload);

}  // namespace fp8rt::gpu::tuning
