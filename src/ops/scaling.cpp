// Operations on scalers' state.
#include <bit>

#include "core/saved_scaler.hpp"
#include "ops/operations.hpp"

namespace fp8rt::ops {
namespace {

void use_state(Call& call, const Scaler& scaler) {
  call.use("the scaler's state", scaler.context(), scaler.state(), Access::write);
}

Fill fill(const Scaler& scaler, i64 first, i64 count, float value) {
  return {scaler.state().at(0, first), count, value};
}

Matrix use_amaxes(Call& call, const Group& group, const Tensor& amaxes, Access access) {
  check_amaxes("amaxes", amaxes.matrix(), 1, group.size(), "with a value for each scaler");
  call.use("amaxes", amaxes, access);
  if (group.overlaps(amaxes.matrix())) invalid("amaxes overlaps the state of one of the scalers");
  return amaxes.matrix();
}

void use_table(Call& call, const Group& group) {
  call.use("a scaler of the group", group.context(), group.table_bytes(), Access::read);
}

std::string summary(const Recipe& recipe) {
  return concat(recipe.scaling, ' ', recipe.format, " (history ", recipe.history, ", algorithm ",
                recipe.most_recent ? "most_recent" : "max", ", margin ", recipe.margin,
                ", power_of_two ", recipe.power_of_two ? 1 : 0, ", overflow ",
                recipe.overflow_to_nan ? "nan" : "saturate", ')');
}

}  // namespace

void initialize(const Scaler& scaler, const Run& run) {
  Call call("initialize", scaler.context(), run);
  use_state(call, scaler);
  call.add(fill(scaler, 0, scaler.recipe().state_length(), 0));
  if (scaler.recipe().scaling == Scaling::fixed) {
    call.add(fill(scaler, kStateScale, 1, scaler.static_scale()));
  }
  call.submit();
  call.renew(scaler);
}

void reset(const Scaler& scaler, const Run& run) {
  Call call("reset", scaler.context(), run);
  if (scaler.recipe().scaling == Scaling::delayed) {
    use_state(call, scaler);
    // In one step, so that a failure cannot leave half of the state.
    Fill step = fill(scaler, 0, scaler.recipe().state_length(), 0);
    step.kept = kStateFrozen;
    call.add(step);
  }
  call.submit();
  call.renew(scaler);
}

void freeze(const Scaler& scaler, bool frozen, const Run& run) {
  Call call("freeze", scaler.context(), run);
  use_state(call, scaler);
  call.add(fill(scaler, kStateFrozen, 1, frozen ? 1 : 0));
  call.submit();
  call.renew(scaler);
}

void update(const Scaler& scaler, const Tensor* amax, const Run& run) {
  Call call("update", scaler.context(), run);
  Update step{{.count = 1, .single = scaler.view().entry()}};
  if (amax != nullptr) {
    check_amaxes("amax", amax->matrix(), 1, 1, "a single value");
    call.use("amax", *amax, Access::read);
    step.amaxes = amax->matrix();
  }
  if (scaler.recipe().scaling == Scaling::delayed) {
    use_state(call, scaler);
    call.add(step);
  }
  call.submit();
  call.renew(scaler);
}

void update(const Group& group, const Tensor* amaxes, const Run& run) {
  Call call("update", group.context(), run);
  use_table(call, group);
  Update step{group.table()};
  if (amaxes != nullptr) step.amaxes = use_amaxes(call, group, *amaxes, Access::read);
  if (group.size() > 0) call.add(step);
  call.submit();
  for (const auto& member : group.members()) call.renew(*member);
}

void gather(const Group& group, const Tensor& amaxes, const Run& run) {
  Call call("gather", group.context(), run);
  use_table(call, group);
  const Gather step{group.table(), use_amaxes(call, group, amaxes, Access::write)};
  if (group.size() > 0) call.add(step);
  call.submit();
}

std::string save(const Scaler& scaler, const Run& run) {
  if (run.plan != nullptr) invalid("plan is set, but saving a scaler cannot be planned");
  SavedScaler saved{scaler.recipe(), std::vector<float>(static_cast<size_t>(scaler.state().cols))};
  download(scaler.state_tensor(), saved.state.data(), saved.state.size() * sizeof(float), run);
  if (std::bit_cast<u32>(saved.state[kStateScale]) == 0)
    saved.state[kStateScale] = scaler.static_scale();
  return saved.serialize();
}

void restore(Scaler& scaler, std::string_view bytes, const Run& run) {
  if (run.plan != nullptr) invalid("plan is set, but restoring a scaler cannot be planned");
  const SavedScaler saved = SavedScaler::parse(bytes);
  if (saved.recipe != scaler.recipe()) {
    invalid("the saved scaler is ", summary(saved.recipe), " and this one is ",
            summary(scaler.recipe()), ", but they must match; fp8rt_scaler_load takes any");
  }
  upload(scaler.state_tensor(), saved.state.data(), saved.state.size() * sizeof(float), run);
  scaler.adopt(saved.state);
}

}  // namespace fp8rt::ops
