#include "gpu/tuning/winner.hpp"

#include <array>
#include <span>

#include "gpu/matmul/families.hpp"
#include "gpu/matmul/fit.hpp"
#include "gpu/matmul/heuristic.hpp"
#include "gpu/matmul/hopper.hpp"
#include "gpu/matmul/mma/fit.hpp"

namespace fp8rt::gpu::tuning {
namespace {

using namespace matmul;

/// The formats of the fused outputs that share the step's winner.
std::span<const DType> fused_formats(const Matmul& step) {
  static constexpr std::array kFormats{DType::e4m3fn, DType::e5m2};
  const bool could_fuse =
      step.out.dtype == DType::float32 && step.out.has_contiguous_rows() && !step.accumulate;
  return step.fused || could_fuse ? kFormats : std::span<const DType>();
}

}  // namespace

Problem unfused_problem(const Matmul& step) {
  Problem problem = Problem::of(step);
  if (step.fused) problem.out = DType::float32;
  return problem;
}

bool could_serve(const Choice& winner, const Matmul& step, const Traits& traits) {
  const auto* config = std::get_if<MmaConfig>(&winner);
  if (suits_hopper(step, traits)) return config == nullptr;
  return config != nullptr && !kernel_obstacle(*config, Problem::of(step), traits);
}

std::optional<Obstacle> winner_obstacle(const Choice& winner, const Matmul& step,
                                        const Traits& traits) {
  Problem problem = unfused_problem(step);
  if (const auto found = obstacle(winner, problem, traits)) return found;
  if (!could_serve(winner, step, traits)) {
    return Obstacle{Obstacle::Kind::unsuited, "it is for another kernel"};
  }
  const auto* config = std::get_if<Config>(&winner);
  if (config == nullptr) return std::nullopt;
  for (const DType format : fused_formats(step)) {
    problem.out = format;
    if (const auto found = obstacle(with_fp8_output(*config), problem, traits)) return found;
  }
  return std::nullopt;
}

std::vector<Kernel> winner_kernels(const Choice& winner, const Matmul& step) {
  Problem problem = unfused_problem(step);
  const auto* config = std::get_if<Config>(&winner);
  if (config == nullptr) return {kernel_for(winner, problem)};
  if (kernel_obstacle(*config, problem)) return {};
  std::vector<Kernel> kernels{kernel_for(*config, problem)};
  for (const DType format : fused_formats(step)) {
    problem.out = format;
    const Config fused = with_fp8_output(*config);
    if (kernel_obstacle(fused, problem)) return {};
    kernels.push_back(kernel_for(fused, problem));
  }
  return kernels;
}

}  // namespace fp8rt::gpu::tuning
