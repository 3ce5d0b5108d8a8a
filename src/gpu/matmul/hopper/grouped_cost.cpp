// The estimate for problems with groups. Its constants are fitted to timings on an H200 at its
// power limit. Times are in microseconds, and an area of 1 is a 128x256 tile.
#include <algorithm>
#include <array>
#include <cmath>

#include "gpu/matmul/hopper/fit.hpp"

namespace fp8rt::gpu::matmul {
namespace {

/// Ragged groups as the host must imagine them: rows fall into them at random, and the sizes of
/// those that get any are exponentially distributed, which is about as uneven as routing is.
class LikelyGroups {
 public:
  explicit LikelyGroups(const Problem& problem)
      : rows_(static_cast<double>(problem.expected_rows)),
        live_(static_cast<double>(problem.groups)) {
    if (problem.ragged != Ragged::none) live_ *= -std::expm1(-rows_ / live_);
  }

  double rows() const { return rows_; }
  /// Those that are not empty.
  double live() const { return live_; }
  /// How many pieces of this length cover them all.
  double pieces(int length) const { return live_ / -std::expm1(-length * live_ / rows_); }

 private:
  double rows_;
  double live_;
};

class GroupedEstimate {
 public:
  GroupedEstimate(const HopperConfig& config, const Problem& problem, const Traits& traits)
      : config_(config),
        problem_(problem),
        tile_(tile_of(config, problem)),
        groups_(problem),
        reach_(traits.cluster_reach.at(static_cast<size_t>(config.cluster()))),
        area_(config.rows * config.cols / (128.0 * 256)) {}

  double total() const {
    const double tile = steps() * step() * busy_share() + between_tiles();
    const double work = waves() * tile * cluster_factor();
    return kLaunch + (config_.cluster() > 1 ? kClusterStart : 0) +
           overlapped(work, bytes() / kMemoryRate + kLastTileShare * tile);
  }

 private:
  struct StepCost {
    double per_area;
    double fixed;  ///< Halved with a single consumer.
  };
  // NOLINTBEGIN(modernize-use-std-numbers): a fitted value may lie near any constant.
  /// In the order of `Sums`.
  static constexpr std::array<StepCost, 4> kStepCosts{
      {{0.658, 0.0669}, {0.794, 0.00982}, {0.835, 0.07}, {0.826, 0.212}}};
  static constexpr double kSingleConsumer = 0.0472;
  /// What is left of a step if every consumer sits it out.
  static constexpr double kIdleShare = 0.4;

  static constexpr double kLaunch = 3.29;
  static constexpr double kTileChange = 0.79;
  // For each area.
  static constexpr double kStore = 0.583;
  static constexpr double kScaleBias = 0.376;
  static constexpr double kAccumulate = 6.94;

  static constexpr double kMemoryRate = 4.36e6;
  /// What the last tile adds once memory has delivered it.
  static constexpr double kLastTileShare = 0.265;
  /// The waves that are lost at the end because ragged K makes tiles unequal.
  static constexpr double kUnequalTail = 0.663;
  /// How far a ragged group's count of tile rows is from its expected one.
  static constexpr double kSpread = 0.3;
  /// Idle SMs leave their power to the others.
  static constexpr double kIdleRefund = 0.223;
  /// Multicasting the weights saves power, but not in a group's odd row of tiles.
  static constexpr double kPairGain = 0.02;
  static constexpr double kOddRowLoss = 0.05;
  static constexpr double kClusterStart = 0.4;
  static constexpr double kAcrossLoss = 0.01;
  // NOLINTEND(modernize-use-std-numbers)

  /// Of this height, down the outputs of all groups.
  double tiles_down(int height) const {
    if (problem_.ragged == Ragged::rows) return groups_.pieces(height);
    return groups_.live() * static_cast<double>(ceil_div(problem_.m, height));
  }

  double steps() const {
    if (problem_.ragged == Ragged::k) return groups_.pieces(config_.k) / groups_.live();
    return static_cast<double>(ceil_div(problem_.k, config_.k));
  }

  double step() const {
    const StepCost& cost = kStepCosts.at(static_cast<size_t>(tile_.sums));
    return cost.per_area * area_ +
           (tile_.team() == 1 ? cost.fixed / 2 + kSingleConsumer : cost.fixed);
  }

  double busy_share() const {
    const double consumers = tiles_down(config_.rows / tile_.team()) / tiles_down(config_.rows);
    return std::lerp(kIdleShare, 1, consumers / tile_.team());
  }

  double between_tiles() const {
    return kTileChange + area_ * (kStore + (tile_.scales_along_k() ? 0 : kScaleBias) +
                                  (problem_.full_epilogue ? kAccumulate : 0));
  }

  double waves() const {
    const auto across =
        static_cast<double>(grid_of(config_, problem_).across * config_.cluster_across);
    const double exact = across * tiles_down(config_.rows) / reach_;
    const auto whole = [](double waves) { return std::max(std::ceil(waves), 1.0); };
    double paid = whole(exact);
    if (problem_.ragged == Ragged::k) {
      paid = std::max(exact + kUnequalTail, 1.0);
    } else if (problem_.ragged == Ragged::rows) {
      const double spread = kSpread * std::sqrt(groups_.live()) * across / reach_;
      paid = (whole(exact - spread) + paid + whole(exact + spread)) / 3;
    }
    return std::lerp(paid, exact, kIdleRefund);
  }

  double cluster_factor() const {
    if (config_.cluster_down > 1) {
      return 1 - kPairGain + kOddRowLoss * groups_.live() / tiles_down(config_.rows);
    }
    return config_.cluster_across > 1 ? 1 + kAcrossLoss : 1;
  }

  double bytes() const {
    const auto n = static_cast<double>(problem_.n);
    const auto k = static_cast<double>(problem_.typical_k());
    const auto groups = static_cast<double>(problem_.groups);
    const bool by_rows = problem_.ragged == Ragged::rows;
    const double rows = by_rows ? groups_.rows() : groups * static_cast<double>(problem_.m);
    const int out_bytes = size_of(problem_.out) * (problem_.full_epilogue ? 2 : 1);
    return (rows + (by_rows ? groups_.live() : groups) * n) * k + rows * n * out_bytes;
  }

  const HopperConfig& config_;
  const Problem& problem_;
  sm90::Tile tile_;
  LikelyGroups groups_;
  int reach_;
  double area_;
};

}  // namespace

double estimated_grouped_time(const HopperConfig& config, const Problem& problem,
                              const Traits& traits) {
  return GroupedEstimate(config, problem, traits).total();
}

}  // namespace fp8rt::gpu::matmul
