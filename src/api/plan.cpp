#include "api/handles.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

namespace {

Tuning tuning_from(const fp8rt_tune_options* given) {
  const fp8rt_tune_options options = read_struct("options", given);
  Tuning tuning{space_from(options.space)};
  if (options.progress != nullptr) {
    tuning.progress = [options](fp8rt_tune_progress progress) {
      progress.struct_size = sizeof progress;
      return options.progress(options.progress_user, &progress) != 0;
    };
  }
  return tuning;
}

}  // namespace

FP8RT_EXPORT fp8rt_status fp8rt_plan_create(fp8rt_context* context, fp8rt_plan** plan,
                                            fp8rt_error* error) {
  return guard(__func__, error,
               [&] { create("plan", plan, [&] { return fp8rt_plan(context_of(context)); }); });
}

FP8RT_EXPORT void fp8rt_plan_destroy(fp8rt_plan* plan) { delete plan; }

FP8RT_EXPORT fp8rt_status fp8rt_plan_workspace(const fp8rt_plan* plan, uint64_t* bytes,
                                               fp8rt_error* error) {
  return guard(__func__, error,
               [&] { required("bytes", bytes) = required("plan", plan).workspace_bytes(); });
}

FP8RT_EXPORT fp8rt_status fp8rt_plan_explain(const fp8rt_plan* plan, char* buffer,
                                             uint64_t capacity, uint64_t* size,
                                             fp8rt_error* error) {
  return guard(__func__, error,
               [&] { write_text(required("plan", plan).explain(), buffer, capacity, size); });
}

FP8RT_EXPORT fp8rt_status fp8rt_plan_prepare(const fp8rt_plan* plan, fp8rt_error* error) {
  return guard(__func__, error, [&] { required("plan", plan).prepare(); });
}

FP8RT_EXPORT fp8rt_status fp8rt_plan_configs(const fp8rt_plan* plan, fp8rt_space space,
                                             char* buffer, uint64_t capacity, uint64_t* size,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] {
    write_lines(required("plan", plan).configs(space_from(space)), buffer, capacity, size);
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_plan_tune(const fp8rt_plan* plan, const fp8rt_tune_options* options,
                                          fp8rt_tune_result* result, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const Plan& self = required("plan", plan);
    Tuning tuning = tuning_from(options);
    if (result != nullptr) check_struct_size("result", *result);
    const auto give_result = [&] {
      if (result != nullptr) write_struct("result", result, tuning.result);
    };
    try {
      self.tune(tuning);
    } catch (const Error& failure) {
      if (failure.status() == FP8RT_CANCELLED) give_result();
      throw;
    }
    give_result();
  });
}
