// The steps that work on scalers' state. They are far too small to share among threads.
#include "cpu/steps/scales.hpp"

namespace fp8rt::cpu {
namespace {

const ScalerEntry& entry_at(const ScalerTable& scalers, i64 index) {
  return scalers.table == 0 ? scalers.single : pointer<const ScalerEntry>(scalers.table)[index];
}

std::atomic_ref<float> pending_of(const ScalerEntry& scaler) {
  return std::atomic_ref(pointer<float>(scaler.state)[kStatePending]);
}

void update(const ScalerEntry& scaler, std::optional<float> given) {
  auto* state = pointer<float>(scaler.state);
  if (scaler.history == 0 || state[kStateFrozen] != 0) return;
  const float pending = pending_of(scaler).exchange(0);
  const float seen = supplied(given.value_or(pending));
  if (seen == 0) return;

  const std::span history(state + kStateHistory, static_cast<size_t>(scaler.history));
  std::ranges::copy_backward(history.first(history.size() - 1), history.end());
  history.front() = seen;
  const float amax = scaler.most_recent != 0 ? seen : std::ranges::max(history);
  state[kStateMultiplier] = multiplier_for(amax, scaler.ceiling, scaler.power_of_two != 0);
  state[kStateScale] = 1 / state[kStateMultiplier];
}

}  // namespace

void run(const Machine& /*machine*/, const Fill& step) {
  for (i64 i = 0; i < step.count; ++i) {
    if (i != step.kept) pointer<float>(step.address)[i] = step.value;
  }
}

void run(const Machine& /*machine*/, const Update& step) {
  for (i64 i = 0; i < step.scalers.count; ++i) {
    update(entry_at(step.scalers, i),
           step.amaxes ? std::optional(float_at(*step.amaxes, 0, i)) : std::nullopt);
  }
}

void run(const Machine& /*machine*/, const Gather& step) {
  for (i64 i = 0; i < step.scalers.count; ++i) {
    const ScalerEntry& scaler = entry_at(step.scalers, i);
    float_at(step.out, 0, i) = scaler.history == 0 ? 0 : pending_of(scaler).load();
  }
}

std::string explain(const Machine& /*machine*/, const Fill& step) {
  return concat("fill values=", step.count);
}

std::string explain(const Machine& /*machine*/, const Update& step) {
  return concat("update scalers=", step.scalers.count);
}

std::string explain(const Machine& /*machine*/, const Gather& step) {
  return concat("gather scalers=", step.scalers.count);
}

}  // namespace fp8rt::cpu
