#include "gpu/matmul/choice.hpp"

#include <algorithm>

#include "gpu/matmul/portable.hpp"

namespace fp8rt::gpu::matmul {
namespace {

/// Calls work(a default configuration) for the first family that passes `test`.
template <size_t Index = 0, class Test, class Work>
auto with_first(Test test, Work work) {
  const std::variant_alternative_t<Index, Families> family;
  if constexpr (Index + 1 < std::variant_size_v<Families>) {
    if (!test(family)) return with_first<Index + 1>(test, work);
  }
  return work(family);
}

template <class Work>
auto with_family(const Problem& problem, const Traits& traits, Work work) {
  return with_first([&](auto family) { return family.supports(problem, traits); }, work);
}

/// The same, among fp8rt's own kernels.
template <class Work>
auto with_own_family(const Problem& problem, const Traits& traits, Work work) {
  static_assert(std::is_same_v<std::variant_alternative_t<0, Families>, CublasLtConfig>);
  return with_first<1>([&](auto family) { return family.supports(problem, traits); }, work);
}

Problem unfused_problem(AnyMatmul step) {
  Problem problem = Problem::of(step);
  if (step.product.fused) problem.out = DType::float32;
  return problem;
}

/// The calls that share the step's winner.
std::vector<Problem> sharing_problems(AnyMatmul step, const Traits& traits) {
  Problem problem = unfused_problem(step);
  std::vector problems{problem};
  if (problem.out == DType::float32 && !step.product.addend() && writes_fp8(step, traits)) {
    for (const DType format : {DType::e4m3fn, DType::e5m2}) {
      problem.out = format;
      problems.push_back(problem);
    }
  }
  return problems;
}

}  // namespace

bool writes_fp8(AnyMatmul step, const Traits& traits) {
  return step.grouped == nullptr && has_choices(step) && step.product.out.has_contiguous_rows() &&
         !CublasLtConfig::owns(step.product.config, traits) &&
         with_family(Problem::of(step), traits,
                     [](auto family) { return WritesFp8<decltype(family)>; });
}

std::vector<const KernelFamily*> kernel_families() {
  std::vector<const KernelFamily*> all{&kPortableMatmul};
  [&]<class... Configs>(const std::variant<Configs...>& /*families*/) {
    (std::ranges::copy(Configs::kernel_families(), std::back_inserter(all)), ...);
  }(Families{});
  return all;
}

Choice Choice::choose(AnyMatmul step, const Traits& traits) {
  const Problem problem = unfused_problem(step);
  return with_family(problem, traits, [&](auto family) {
    return Choice(family.choose(problem, traits)).for_output(step.product.out.dtype);
  });
}

Choice Choice::choose_own(AnyMatmul step, const Traits& traits) {
  const Problem problem = Problem::of(step);
  return with_own_family(problem, traits,
                         [&](auto family) { return Choice(family.choose(problem, traits)); });
}

std::vector<Choice> Choice::shortlist(AnyMatmul step, const Traits& traits) {
  const Problem problem = unfused_problem(step);
  return with_own_family(problem, traits, [&](auto family) {
    std::vector<Choice> choices;
    if (CublasLtConfig::supports(problem, traits)) choices.emplace_back(CublasLtConfig{});
    for (const Choice choice : family.shortlist(problem, traits)) {
      choices.push_back(choice.for_output(step.product.out.dtype));
    }
    return choices;
  });
}

Candidates<Choice> Choice::candidates(AnyMatmul step, const Traits& traits, Space space) {
  if (!has_choices(step)) return {};
  const Problem problem = Problem::of(step);
  Candidates<Choice> all = with_own_family(problem, traits, [&](auto family) {
    auto found = family.candidates(problem, traits, space);
    return Candidates<Choice>{{found.valid.begin(), found.valid.end()}, std::move(found.dropped)};
  });
  const auto more = CublasLtConfig::candidates(problem, traits, space).valid;
  const bool come_first = CublasLtConfig::supports(problem, traits);
  all.valid.insert(come_first ? all.valid.begin() : all.valid.end(), more.begin(), more.end());
  return all;
}

Choice Choice::parse(std::string_view line, const Traits& traits) {
  return with_first([&](auto family) { return family.owns(line, traits); },
                    [&](auto family) { return Choice(family.parse(line, traits)); });
}

std::optional<Obstacle> Choice::kernel_obstacle(const Problem& problem,
                                                const Traits& traits) const {
  return std::visit([&](const auto& config) { return config.kernel_obstacle(problem, traits); },
                    config_);
}

std::optional<Obstacle> Choice::obstacle(const Problem& problem, const Traits& traits) const {
  return std::visit([&](const auto& config) { return config.obstacle(problem, traits); }, config_);
}

Kernel Choice::kernel(const Problem& problem) const {
  return std::visit([&](const auto& config) { return config.kernel(problem); }, config_);
}

std::vector<Kernel> Choice::kernels(const Problem& problem) const {
  std::vector<Kernel> all;
  if (std::holds_alternative<CublasLtConfig>(config_)) all = CublasLtConfig::other_kernels();
  all.push_back(kernel(problem));
  return all;
}

void Choice::launch(AnyMatmul step, Sequence& sequence) const {
  std::visit(
      [&](const auto& config) {
        if (step.grouped != nullptr) return config.launch(*step.grouped, sequence);
        config.launch(step.product, sequence);
      },
      config_);
}

Choice Choice::for_output(DType out) const {
  return std::visit(
      [&]<class Config>(const Config& config) -> Choice {
        if constexpr (WritesFp8<Config>) {
          if (is_fp8(out)) return config.with_fp8_output();
        }
        return config;
      },
      config_);
}

bool Choice::could_be_winner(AnyMatmul step, const Traits& traits) const {
  const Problem problem = unfused_problem(step);
  const auto is_own = [&](auto family) {
    return std::holds_alternative<decltype(family)>(config_);
  };
  return (is_own(CublasLtConfig{}) || with_own_family(problem, traits, is_own)) &&
         !kernel_obstacle(problem, traits);
}

std::optional<Obstacle> Choice::obstacle_as_winner(AnyMatmul step, const Traits& traits) const {
  for (const Problem& problem : sharing_problems(step, traits)) {
    if (const auto found = for_output(problem.out).obstacle(problem, traits)) return found;
  }
  if (could_be_winner(step, traits)) return std::nullopt;
  return Obstacle{Obstacle::Kind::unsuited, "it is for another kernel"};
}

std::vector<Kernel> Choice::kernels_as_winner(AnyMatmul step, const Traits& traits) const {
  std::vector<Kernel> kernels;
  for (const Problem& problem : sharing_problems(step, traits)) {
    const Choice choice = for_output(problem.out);
    if (choice.kernel_obstacle(problem, traits)) return {};
    std::ranges::copy(choice.kernels(problem), std::back_inserter(kernels));
  }
  return kernels;
}

void append(std::string& text, const Choice& choice) {
  std::visit([&](const auto& config) { append(text, config); }, choice.config_);
}

}  // namespace fp8rt::gpu::matmul
