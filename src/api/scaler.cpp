#include "api/handles.hpp"
#include "core/saved_scaler.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

namespace {

std::string_view saved_bytes(const void* saved, u64 size) {
  if (saved == nullptr) invalid("saved is NULL");
  return {static_cast<const char*>(saved), size};
}

}  // namespace

FP8RT_EXPORT fp8rt_status fp8rt_scaler_create(fp8rt_context* context, const fp8rt_scaler_desc* desc,
                                              fp8rt_scaler** scaler, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("scaler", scaler, [&] {
      const fp8rt_scaler_desc given = read_required_struct("desc", desc);
      const Recipe recipe = recipe_from(given);
      std::vector<float> state(static_cast<size_t>(recipe.state_length()));
      state[kStateScale] = given.scale;
      return fp8rt_scaler{std::make_shared<Scaler>(context_of(context), recipe, state)};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_wrap(fp8rt_context* context, const fp8rt_scaler_desc* desc,
                                            uint64_t state_address, fp8rt_scaler** scaler,
                                            fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("scaler", scaler, [&] {
      const fp8rt_scaler_desc given = read_required_struct("desc", desc);
      return fp8rt_scaler{std::make_shared<Scaler>(context_of(context), recipe_from(given),
                                                   given.scale, state_address)};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_set_address(fp8rt_scaler* scaler, uint64_t state_address,
                                                   fp8rt_error* error) {
  return guard(__func__, error, [&] { scaler_of(scaler).set_address(state_address); });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_describe(const fp8rt_scaler* scaler, fp8rt_scaler_desc* desc,
                                                fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const Scaler& self = scaler_of(scaler);
    write_struct("desc", desc, describe(self.recipe(), self.static_scale()));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_view_state(const fp8rt_scaler* scaler, fp8rt_tensor** view,
                                                  fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("view", view, [&] { return fp8rt_tensor{scaler_of(scaler).state_tensor()}; });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_initialize(fp8rt_scaler* scaler, const fp8rt_run* run,
                                                  fp8rt_error* error) {
  return guard(__func__, error, [&] { ops::initialize(scaler_of(scaler), run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_reset(fp8rt_scaler* scaler, const fp8rt_run* run,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] { ops::reset(scaler_of(scaler), run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_freeze(fp8rt_scaler* scaler, int32_t frozen,
                                              const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::freeze(scaler_of(scaler), frozen != 0, run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_update(fp8rt_scaler* scaler, const fp8rt_tensor* amax,
                                              const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] { ops::update(scaler_of(scaler), amax, run_from(run)); });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_save(const fp8rt_scaler* scaler, void* buffer,
                                            uint64_t capacity, uint64_t* size, const fp8rt_run* run,
                                            fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const Scaler& self = scaler_of(scaler);
    if (!wants_bytes(SavedScaler::size_for(self.recipe()), buffer, capacity, size)) return;
    ops::save(self, run_from(run)).copy(static_cast<char*>(buffer), capacity);
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_load(fp8rt_context* context, const void* saved,
                                            uint64_t size, fp8rt_scaler** scaler,
                                            fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("scaler", scaler, [&] {
      const SavedScaler parsed = SavedScaler::parse(saved_bytes(saved, size));
      return fp8rt_scaler{
          std::make_shared<Scaler>(context_of(context), parsed.recipe, parsed.state)};
    });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_scaler_restore(fp8rt_scaler* scaler, const void* saved,
                                               uint64_t size, const fp8rt_run* run,
                                               fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::restore(scaler_of(scaler), saved_bytes(saved, size), run_from(run)); });
}

FP8RT_EXPORT void fp8rt_scaler_destroy(fp8rt_scaler* scaler) { delete scaler; }

FP8RT_EXPORT fp8rt_status fp8rt_group_create(fp8rt_context* context, fp8rt_scaler* const* scalers,
                                             int64_t count, fp8rt_group** group,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] {
    if (count < 0 || count > Group::kMostMembers) {
      invalid("count is ", count, ", but must be from 0 to ", Group::kMostMembers);
    }
    if (count > 0) required("scalers", scalers);
    std::vector<std::shared_ptr<Scaler>> members;
    for (i64 index = 0; index < count; ++index) {
      if (scalers[index] == nullptr) invalid("scalers[", index, "] is NULL");
      members.push_back(scalers[index]->shared);
    }
    create("group", group, [&] { return fp8rt_group(context_of(context), std::move(members)); });
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_group_gather(const fp8rt_group* group, fp8rt_tensor* amaxes,
                                             const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    ops::gather(required("group", group), required("amaxes", amaxes), run_from(run));
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_group_update(fp8rt_group* group, const fp8rt_tensor* amaxes,
                                             const fp8rt_run* run, fp8rt_error* error) {
  return guard(__func__, error,
               [&] { ops::update(required("group", group), amaxes, run_from(run)); });
}

FP8RT_EXPORT void fp8rt_group_destroy(fp8rt_group* group) { delete group; }
