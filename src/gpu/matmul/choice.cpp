#include "gpu/matmul/choice.hpp"

#include "gpu/matmul/families.hpp"
#include "gpu/matmul/hopper.hpp"
#include "gpu/matmul/mma/families.hpp"
#include "gpu/matmul/mma/fit.hpp"
#include "gpu/matmul/mma/space.hpp"
#include "gpu/matmul/space.hpp"

namespace fp8rt::gpu::matmul {
namespace {

template <class Found>
Choices choices_in(Found found) {
  return {{found.valid.begin(), found.valid.end()}, std::move(found.dropped)};
}

}  // namespace

void append(std::string& text, const Choice& choice) {
  std::visit([&](const auto& config) { append(text, config); }, choice);
}

Choice parse_choice(std::string_view line, const Traits& traits) {
  const bool names_mma = line.starts_with("mma=") || line.find(" mma=") != std::string_view::npos;
  if (traits.is_hopper() && !traits.forced_mma && !names_mma) return parse_config(line);
  return parse_mma_config(line, traits);
}

std::optional<Obstacle> obstacle(const Choice& choice, const Problem& problem,
                                 const Traits& traits) {
  if (std::holds_alternative<Config>(choice) && is_fnuz(problem.a)) {
    return Obstacle{Obstacle::Kind::unsuited, "the fnuz formats need a line with mma=fp16"};
  }
  return std::visit([&](const auto& config) { return obstacle(config, problem, traits); }, choice);
}

Kernel kernel_for(const Choice& choice, const Problem& problem) {
  return std::visit([&](const auto& config) { return kernel_for(config, problem); }, choice);
}

Choices choices_for(const Matmul& step, const Traits& traits, Space space) {
  if (!has_choices(step)) return {};
  const Problem problem = Problem::of(step);
  return suits_hopper(step, traits) ? choices_in(candidates(problem, traits, space))
                                    : choices_in(mma_candidates(problem, traits, space));
}

}  // namespace fp8rt::gpu::matmul
