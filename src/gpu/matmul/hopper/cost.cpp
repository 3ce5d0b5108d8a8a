// The constants are a least-squares fit to timings on an H100 SXM; docs/tuning.md has the method.
// Times are in microseconds, and rates in bytes per microsecond. An area of 1 is a 128x256 tile.
#include <algorithm>
#include <array>
#include <cmath>

#include "gpu/matmul/hopper/fit.hpp"

namespace fp8rt::gpu::matmul {
namespace {

/// One step of 128 along K, when its data are there.
struct StepCost {
  double per_area;
  double fixed;
  /// In place of `fixed` for a tile with a single consumer, whose promotions nothing hides. For 64
  /// columns.
  double alone;
};
/// In the order of `Sums`.
constexpr std::array<StepCost, 4> kStepCosts{
    {{0.748, 0.021, 0.002}, {0.686, 0.07, 0.046}, {0.528, 0.159, 0.04}, {0.946, 0.154, 0.068}}};
constexpr double kSecondPiece = 0.029;
constexpr double kSecondScaledPiece = 0.112;
/// In a single piece, for each run of columns that has a scale of its own.
constexpr double kSpan = 0.013;

constexpr double kMemoryRate = 3.41e6;
constexpr double kL2Rate = 9.52e6;
constexpr double kRateOfOneFromL2 = 109e3;
constexpr double kRateOfOneFromMemory = 70.6e3;
constexpr double kLoadLatency = 1.04;
/// Neighbouring blocks ask for the same tile at once, and this share of their requests reaches L2.
constexpr double kUnmergedShare = 0.56;
/// What more an operand costs when several clusters read it, and when they are not neighbours.
constexpr double kRereading = 0.23;
constexpr double kRereadingApart = 0.251;
constexpr double kWriting = 1.25;

/// For each area stored.
constexpr double kStore = 0.667;
constexpr double kLastStore = 1.27;
constexpr double kUnalignedStore = 0.878;
constexpr double kTerms = 0.5;
constexpr double kPingpongStoreShare = 0.265;
constexpr double kSplitExchange = 6.5;
constexpr double kSplitStore = 1.93;
/// For each 64 columns past those that the slots hold.
constexpr double kWaitForSlot = 0.345;
/// What remains of a store that is spread over the next tile's steps.
constexpr double kLateStore = 0.33;

constexpr double kLaunch = 2.34;
constexpr double kClusterStart = 0.098;
constexpr double kEarlyStartGain = 0.516;
constexpr double kBlockChange = 1.86;
/// Single blocks that leave room for a second land unevenly while the previous kernel ends.
constexpr double kCrowding = 0.077;
/// Idle multiprocessors leave their power to the others, which then run faster.
constexpr double kIdleRefund = 0.308;

/// The longest of times that overlap, and a little more where they are close.
template <class... Times>
double overlapped(Times... times) {
  const auto eighth_power = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt((eighth_power(times) + ...))));
}

double real(i64 number) { return static_cast<double>(number); }

class Estimate {
 public:
  Estimate(const HopperConfig& config, const Problem& problem, const Traits& traits)
      : config_(config),
        problem_(problem),
        tile_(tile_of(config, problem)),
        grid_(grid_of(config, problem)),
        multiprocessors_(traits.multiprocessors),
        reach_(traits.cluster_reach.at(static_cast<size_t>(config.cluster()))),
        leaves_room_(leaves_room_for_another(config, problem, traits)),
        area_(config.rows * config.cols / (128.0 * 256)) {}

  double total() const {
    const double waves = real(ceil_div(grid_.blocks, reach_));
    const double paid_waves =
        waves + kIdleRefund * (real(grid_.blocks) / real(multiprocessors_) - waves);
    const double steps = real(ceil_div(ceil_div(problem_.k, config_.k), config_.split));
    const double work = paid_waves * steps * step() + (waves - 1) * between_tiles();
    const bool crowds = leaves_room_ && config_.split == 1 && waves == 1;
    return start() + overlapped(work, memory()) * (crowds ? 1 + kCrowding : 1) + finish();
  }

 private:
  double start() const {
    const bool early = grid_.blocks <= (leaves_room_ ? reach_ : multiprocessors_ / 2);
    const bool shares = config_.cluster() > config_.split;
    return kLaunch + (shares ? kClusterStart : 0) - (early ? kEarlyStartGain : 0);
  }

  double multiplying() const {
    const StepCost& cost = kStepCosts.at(static_cast<size_t>(tile_.sums));
    const double width = config_.cols / 64.0;
    double time = cost.per_area * area_ * config_.k / 128;
    time += tile_.team() == 1 ? cost.alone * (1 + width) * tile_.fragments()
                              : cost.fixed * std::min(width, 1.0);
    if (tile_.sums != sm90::Sums::fast && area_ > 0.75) {
      time += tile_.sums == sm90::Sums::blocks ? kSecondScaledPiece : kSecondPiece;
    } else if (tile_.sums == sm90::Sums::blocks) {
      time += kSpan * config_.cols / tile_.scale_span();
    }
    return time;
  }

  double step() const {
    const double lhs = real(std::min<i64>(config_.rows, grid_.lhs_rows) * config_.k);
    const double rhs = real(std::min<i64>(config_.cols, grid_.rhs_rows) * config_.k);
    const bool merges = config_.cluster() == 1 && grid_.down > 1;
    const double from_l2 =
        lhs / config_.cluster_across + rhs / config_.cluster_down * (merges ? kUnmergedShare : 1);
    const double from_memory = lhs / real(grid_.across) + rhs / real(grid_.down);
    return overlapped(
        multiplying(), (lhs + rhs) / kRateOfOneFromL2, from_memory / kRateOfOneFromMemory,
        from_l2 * real(std::min(grid_.blocks, reach_)) / kL2Rate, kLoadLatency / config_.stages);
  }

  double terms() const {
    return epilogue_of(problem_) == sm90::Epilogue::plain ? 0 : area_ * kTerms;
  }

  double misalignment() const {
    return problem_.n * size_of(problem_.out) % 16 == 0 ? 0 : area_ * kUnalignedStore;
  }

  /// Nothing hides the last store, and one of two teams takes twice as long over it.
  double finish() const {
    if (config_.is_split()) return area_ * (kSplitExchange + kSplitStore / config_.split);
    return (terms() + area_ * kLastStore + misalignment()) * tile_.teams();
  }

  double between_tiles() const {
    if (config_.is_split()) return finish() + (leaves_room_ ? 0 : kBlockChange);
    if (tile_.holds_last_tile(size_of(problem_.out))) return terms() + kLateStore + misalignment();
    const double waits = kWaitForSlot * std::max(0, ceil_div(config_.cols, 64) - 2);
    const double store = area_ * kStore + (misalignment() > 0 ? misalignment() : waits);
    return tile_.teams() > 1 ? store * kPingpongStoreShare : terms() + store;
  }

  double memory() const {
    const bool apart = config_.cluster() > 1 && config_.cluster_down == 1;
    const double lhs_reads = grid_.across == 1 ? 1 : 1 + kRereading;
    const double rhs_reads = grid_.down == 1 ? 1 : 1 + kRereading + (apart ? kRereadingApart : 0);
    const double read =
        (real(grid_.lhs_rows) * lhs_reads + real(grid_.rhs_rows) * rhs_reads) * real(problem_.k);
    const double written = real(problem_.m) * real(problem_.n) * size_of(problem_.out);
    return (read + kWriting * written) / kMemoryRate;
  }

  const HopperConfig& config_;
  const Problem& problem_;
  sm90::Tile tile_;
  Grid grid_;
  i64 multiprocessors_;
  i64 reach_;
  bool leaves_room_;
  double area_;
};

}  // namespace

double estimated_time(const HopperConfig& config, const Problem& problem, const Traits& traits) {
  return Estimate(config, problem, traits).total();
}

bool is_memory_bound(const Problem& problem) {
  constexpr double kProductsPerByte = 190;
  return real(problem.m) * real(problem.n) < kProductsPerByte * real(problem.m + problem.n);
}

}  // namespace fp8rt::gpu::matmul
