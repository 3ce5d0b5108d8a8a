#include "cpu/steps/dispatch.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/matmul/matmul.hpp"
#include "cpu/steps/steps.hpp"

namespace fp8rt::cpu {

void check_steps(Steps steps) {
  for (const Step& step : steps) {
    std::string_view config;
    if (const auto* matmul = std::get_if<Matmul>(&step)) config = matmul->config;
    if (const auto* quantize = std::get_if<Quantize>(&step)) config = quantize->config;
    if (!config.empty()) {
      invalid("config is \"", config, "\", but the CPU has no configurations to pin");
    }
  }
}

u64 scratch_bytes(const Machine& machine, Steps steps) {
  const FloatMode mode;  // Planning estimates work in floating point.
  u64 bytes = 0;
  for (const Step& step : steps) {
    if (const auto* matmul = std::get_if<Matmul>(&step)) {
      bytes = std::max(bytes, scratch_bytes(machine, *matmul));
    }
  }
  return bytes;
}

void run_steps(const Machine& machine, Steps steps, Address scratch) {
  const FloatMode mode;
  const auto run_one = [&]<class Kind>(const Kind& step) {
    if constexpr (std::is_same_v<Kind, Matmul>) {
      run(machine, step, scratch);
    } else {
      run(machine, step);
    }
  };
  for (const Step& step : steps) std::visit(run_one, step);
}

std::string explain_steps(const Machine& machine, Steps steps) {
  const FloatMode mode;
  std::string text;
  const auto explain_one = [&](const auto& step) { return explain(machine, step); };
  for (const Step& step : steps) text += concat("cpu ", std::visit(explain_one, step), '\n');
  return text;
}

}  // namespace fp8rt::cpu
