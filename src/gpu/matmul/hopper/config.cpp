#include "gpu/matmul/hopper/config.hpp"

#include <algorithm>
#include <array>

#include "gpu/setting.hpp"

namespace fp8rt::gpu::matmul {
namespace {

constexpr std::array<std::string_view, 3> kSchedules{"cooperative", "pingpong", "split"};

void apply(const Setting& setting, HopperConfig& config) {
  const std::string_view name = setting.name();
  if (name == "tile") {
    setting.read({&config.rows, &config.cols, &config.k}, 8, 1024);
  } else if (name == "stages") {
    setting.read({&config.stages}, 2, sm90::kMostStages);
  } else if (name == "cluster") {
    setting.read({&config.cluster_down, &config.cluster_across}, 1, 2);
  } else if (name == "band") {
    setting.read({&config.band}, 1, 1024);
  } else if (name == "split") {
    setting.read({&config.split}, 1, sm90::kMostSplit);
  } else if (name == "prefetch") {
    setting.read({&config.prefetch}, 0, 1024);
  } else if (name == "schedule") {
    config.schedule = static_cast<sm90::Schedule>(setting.index_in(kSchedules));
  } else if (name == "swap") {
    config.swap = setting.flag();
  } else {
    setting.refuse("the names are tile, schedule, swap, stages, cluster, band, split and prefetch");
  }
}

}  // namespace

void append(std::string& text, const HopperConfig& config) {
  text += concat("tile=", config.rows, 'x', config.cols, 'x', config.k,
                 " schedule=", kSchedules.at(static_cast<size_t>(config.schedule)),
                 " swap=", config.swap ? 1 : 0);
  if (config.stages != 0) text += concat(" stages=", config.stages);
  text += concat(" cluster=", config.cluster_down, 'x', config.cluster_across,
                 " band=", config.band, " split=", config.split, " prefetch=", config.prefetch);
}

bool HopperConfig::supports(const Problem& problem, const Traits& traits) {
  return traits.is_hopper() && !traits.forced_mma && !is_fnuz(problem.a) &&
         !problem.is_weight_only() && !problem.is_mx();
}

bool HopperConfig::owns(std::string_view line, const Traits& traits) {
  const bool names_mma = line.starts_with("mma=") || line.find(" mma=") != std::string_view::npos;
  return supports({}, traits) && !names_mma;
}

HopperConfig HopperConfig::parse(std::string_view line, const Traits& /*traits*/) {
  HopperConfig config;
  for (const Setting& setting : settings_in(line)) apply(setting, config);
  if (config.rows == 0) refuse_incomplete(line, "a tile, as in tile=128x256x128");
  return config;
}

HopperConfig HopperConfig::with_fp8_output() const {
  HopperConfig config = *this;
  config.stages = 0;
  if (is_split()) {
    config.swap = true;
    config.rows = sm90::kScaleBlock;
    config.cols = std::min(swap ? cols : rows, 128);
  } else {
    config.rows = 128;
    config.cols = cols > 128 ? 256 : 128;
    config.schedule = sm90::Schedule::cooperative;
  }
  return config;
}

}  // namespace fp8rt::gpu::matmul
