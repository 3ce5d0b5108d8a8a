// How each step runs, and its line in a plan. Each function expects a FloatMode.
#pragma once

#include <string>

#include "core/steps.hpp"
#include "cpu/kernels.hpp"
#include "cpu/pool.hpp"

namespace fp8rt::cpu {

/// What steps run on.
struct Machine {
  const Kernels& kernels;
  Pool& pool;
  bool batch_invariant;
};

/// At most (M + N) * K, with the slack that aligns a caller's workspace.
u64 scratch_bytes(const Machine& machine, const Matmul& step);
u64 scratch_bytes(const Machine& machine, const NormForward& step);
u64 scratch_bytes(const Machine& machine, const NormBackward& step);
u64 scratch_bytes(const Machine& machine, const Activate& step);

void run(const Machine& machine, const Matmul& step, Address scratch);
void run(const Machine& machine, const NormForward& step, Address scratch);
void run(const Machine& machine, const NormBackward& step, Address scratch);
void run(const Machine& machine, const Activate& step, Address scratch);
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

std::string explain(const Machine& machine, const Matmul& step);
std::string explain(const Machine& machine, const NormForward& step);
std::string explain(const Machine& machine, const NormBackward& step);
std::string explain(const Machine& machine, const Activate& step);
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
