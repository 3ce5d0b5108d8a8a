// Every step but the matmul. None takes scratch, and each expects a FloatMode.
#pragma once

#include <string>

#include "core/steps.hpp"
#include "cpu/machine.hpp"

namespace fp8rt::cpu {

void run(const Machine& machine, const Quantize& step);
void run(const Machine& machine, const Dequantize& step);
void run(const Machine& machine, const Amax& step);
void run(const Machine& machine, const Copy& step);
void run(const Machine& machine, const ToFnuz& step);
void run(const Machine& machine, const SumRows& step);
void run(const Machine& machine, const ScaleColumns& step);
void run(const Machine& machine, const LiveScales& step);
void run(const Machine& machine, const Fill& step);
void run(const Machine& machine, const Update& step);
void run(const Machine& machine, const Gather& step);

std::string explain(const Machine& machine, const Quantize& step);
std::string explain(const Machine& machine, const Dequantize& step);
std::string explain(const Machine& machine, const Amax& step);
std::string explain(const Machine& machine, const Copy& step);
std::string explain(const Machine& machine, const ToFnuz& step);
std::string explain(const Machine& machine, const SumRows& step);
std::string explain(const Machine& machine, const ScaleColumns& step);
std::string explain(const Machine& machine, const LiveScales& step);
std::string explain(const Machine& machine, const Fill& step);
std::string explain(const Machine& machine, const Update& step);
std::string explain(const Machine& machine, const Gather& step);

}  // namespace fp8rt::cpu
