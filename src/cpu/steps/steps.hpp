// How each step runs, and its line in a plan. Each function expects a FloatMode.
#pragma once

#include <algorithm>
#include <cmath>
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
  /// What a matmul may take, if its size was unknown when the scratch was reserved.
  u64 most_scratch_bytes = ~u64{0};
};

/// For common/activation.h.
struct HostMath {
  static float exp2(float x) { return std::exp2(x); }
  static float reciprocal(float x) { return 1 / x; }
  /// Unfused, since std::fma is a slow call on a processor without the instruction.
  static float fma(float a, float b, float c) { return a * b + c; }
  static float abs(float x) { return std::abs(x); }
  static float min(float a, float b) { return std::min(a, b); }
};

/// At most (M + N) * K, with the slack that aligns a caller's workspace.
u64 scratch_bytes(const Machine& machine, const Matmul& step);
u64 scratch_bytes(const Machine& machine, const NormForward& step);
u64 scratch_bytes(const Machine& machine, const NormBackward& step);
u64 scratch_bytes(const Machine& machine, const Activate& step);
u64 scratch_bytes(const Machine& machine, const QuantizeGroups& step);
u64 scratch_bytes(const Machine& machine, const GroupedMatmul& step);
u64 scratch_bytes(const Machine& machine, const SumGroups& step);
u64 scratch_bytes(const Machine& machine, const ActivateGroups& step);

void run(const Machine& machine, const Matmul& step, Address scratch);
void run(const Machine& machine, const NormForward& step, Address scratch);
void run(const Machine& machine, const NormBackward& step, Address scratch);
void run(const Machine& machine, const Activate& step, Address scratch);
void run(const Machine& machine, const QuantizeGroups& step, Address scratch);
void run(const Machine& machine, const GroupedMatmul& step, Address scratch);
void run(const Machine& machine, const SumGroups& step, Address scratch);
void run(const Machine& machine, const ActivateGroups& step, Address scratch);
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
void run(const Machine& machine, const QuantizeStack& step);
void run(const Machine& machine, const ScaleGroups& step);
void run(const Machine& machine, const Route& step);
void run(const Machine& machine, const Combine& step);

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
std::string explain(const Machine& machine, const QuantizeGroups& step);
std::string explain(const Machine& machine, const GroupedMatmul& step);
std::string explain(const Machine& machine, const SumGroups& step);
std::string explain(const Machine& machine, const ActivateGroups& step);
std::string explain(const Machine& machine, const QuantizeStack& step);
std::string explain(const Machine& machine, const ScaleGroups& step);
std::string explain(const Machine& machine, const Route& step);
std::string explain(const Machine& machine, const Combine& step);

}  // namespace fp8rt::cpu
