// The steps on a group of scalers, each one launch.
#include "portable/elementwise.h"

#include "gpu/elementwise/families.hpp"
#include "gpu/elementwise/layout.hpp"
#include "gpu/lower.hpp"

namespace fp8rt::gpu {
namespace {

using namespace elementwise;

portable::GroupParams params_of(const ScalerTable& scalers, const std::optional<Matrix>& amaxes) {
  return {scalers.table, scalers.count, scalers.single,
          amaxes ? view_of(*amaxes) : portable::View{}};
}

}  // namespace

void lower(const Update& step, Sequence& sequence) {
  const i64 count = step.scalers.count;
  if (count == 0) return;
  sequence.launch(update_kernel(), grid_for({1, count}), params_of(step.scalers, step.amaxes));
  sequence.note("ends the step of ", count, count == 1 ? " scaler" : " scalers");
}

void lower(const Gather& step, Sequence& sequence) {
  const i64 count = step.scalers.count;
  if (count == 0) return;
  sequence.launch(gather_kernel(), thread_for_each(count), params_of(step.scalers, step.out));
  sequence.note("collects ", count, count == 1 ? " pending amax" : " pending amaxes");
}

}  // namespace fp8rt::gpu
