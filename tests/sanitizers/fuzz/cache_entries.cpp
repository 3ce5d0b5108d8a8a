// Files of the cache. One is either reported as damaged and never used, or read back to the byte.
#include "jit/cache.hpp"
#include "jit/hiprtc.hpp"
#include "jit/nvrtc.hpp"
#include "target.hpp"

namespace fp8rt::fuzz {
namespace {

using jit::Part;

/// The damage of the cache's one file.
std::string reported_damage() {
  std::vector<std::string> damages;
  const auto add = [](void* user, const fp8rt_cache_entry* entry) {
    static_cast<std::vector<std::string>*>(user)->emplace_back(entry->damage);
  };
  require(fp8rt_cache_visit(cache_dir().c_str(), add, &damages, nullptr) == FP8RT_OK);
  require(damages.size() == 1);
  return damages.front();
}

void test_file(std::string_view bytes) {
  static const auto kFolder =
      jit::RecordFolder::create(cache_dir(), Part::kernels, jit::Audience::owner);
  const auto [record, damage] = jit::decode(bytes);
  const PlantedFile file(kFolder.path_of(kFolder.name_of(record.key, record.compiler)), bytes);
  jit::Cache cache({.cache_dir = cache_dir()});
  const std::optional<jit::Record> found = cache.find(Part::kernels, record.key, record.compiler);
  require(reported_damage() == damage, damage);
  require(found.has_value() == damage.empty());
  require(cache.compilers_of(Part::kernels, record.key).size() == (found ? 1 : 0));
  if (!found) return;
  require(jit::encode(*found) == bytes);

  // A machine without a compiler reads this field to see whether it can run the code.
  const Settings settings;
  const bool nvidia = jit::make_nvrtc({90, 13}, settings)->can_run_output_of(record.compiler);
  const bool amd = jit::make_hiprtc({"gfx942"}, settings)->can_run_output_of(record.compiler);
  require(!nvidia || !amd);
}

}  // namespace

void test_input(std::string_view bytes) {
  test_file(bytes);
  test_file(resealed(bytes));
}

}  // namespace fp8rt::fuzz
