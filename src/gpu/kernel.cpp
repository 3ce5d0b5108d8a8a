#include "gpu/kernel.hpp"

#include <functional>

#include "core/text.hpp"

namespace fp8rt::gpu {

std::string option_text(const Kernel& kernel, size_t option) {
  const KernelOption& described = kernel.family->options[option];
  const i32 value = kernel.values.at(option);
  const auto index = static_cast<size_t>(value);
  if (described.kind == KernelOption::Kind::label && index < described.labels.size()) {
    return std::string(described.labels[index]);
  }
  if (described.kind == KernelOption::Kind::dtype) {
    return value == 0 ? "none" : concat(static_cast<DType>(value));
  }
  return concat(value);
}

void append(std::string& text, const Kernel& kernel) {
  text += kernel.family->name;
  for (size_t option = 0; option < kernel.family->options.size(); ++option) {
    text += concat(' ', kernel.family->options[option].name, '=', option_text(kernel, option));
  }
}

size_t KernelHash::operator()(const Kernel& kernel) const {
  constexpr size_t kMultiplier = 1000003;
  size_t hash = std::hash<const KernelFamily*>{}(kernel.family);
  for (const i32 value : std::span(kernel.values).first(kernel.family->options.size())) {
    hash = hash * kMultiplier + static_cast<u32>(value);
  }
  return hash;
}

}  // namespace fp8rt::gpu
