// Hopper's kernels, and their arguments.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "gpu/matmul/hopper/fit.hpp"

namespace fp8rt::gpu::matmul {
namespace {

using OptionKind = KernelOption::Kind;

constexpr int kResidualVectorBytes = 16;

constexpr std::array<std::string_view, 4> kSums{"fast", "promoted", "blocks", "rows"};
constexpr std::array<std::string_view, 2> kPersistentSchedules{"cooperative", "pingpong"};
constexpr std::array<std::string_view, 3> kEpilogues{"plain", "scale_bias", "accumulate"};

constexpr std::array<KernelOption, 10> kPersistentOptions{
    {{"lhs", OptionKind::dtype},
     {"rhs", OptionKind::dtype},
     {"sums", OptionKind::label, kSums},
     {"rows"},
     {"cols"},
     {"k"},
     {"schedule", OptionKind::label, kPersistentSchedules},
     {"epilogue", OptionKind::label, kEpilogues},
     {"out", OptionKind::dtype},
     {"transposed"}}};
constexpr std::array<KernelOption, 7> kSplitOptions{{{"lhs", OptionKind::dtype},
                                                     {"rhs", OptionKind::dtype},
                                                     {"sums", OptionKind::label, kSums},
                                                     {"rows"},
                                                     {"cols"},
                                                     {"k"},
                                                     {"transposed"}}};

/// One problem for each combination of the things that choose a kernel.
std::vector<Problem> kinds_of_problem() {
  constexpr Block kRows{1, Block::kLength};
  constexpr Block kBlocks{Block::kLength, Block::kLength};
  constexpr std::array<Problem, 4> kScalings{{{.fast_accum = true},
                                              {},
                                              {.a_block = kBlocks, .b_block = kBlocks},
                                              {.a_block = kRows, .b_block = kRows}}};
  constexpr std::array kFormats{DType::e4m3fn, DType::e5m2};
  constexpr std::array kOutputs{DType::bfloat16, DType::float16, DType::float32, DType::e4m3fn,
                                DType::e5m2};
  std::vector<Problem> problems;
  for (Problem problem : kScalings) {
    for (size_t pair = 0; pair < 4; ++pair) {
      problem.a = kFormats.at(pair / 2);
      problem.b = kFormats.at(pair % 2);
      for (const DType out : kOutputs) {
        for (int extras = 0; extras < (is_fp8(out) ? 1 : 3); ++extras) {
          problem.out = out;
          problem.bias = extras == 1;
          problem.full_epilogue = extras == 2;
          problems.push_back(problem);
        }
      }
    }
  }
  return problems;
}

template <bool Split>
std::vector<Kernel> list_kernels(const Traits& traits, Space space) {
  std::vector<Kernel> kernels;
  if (!HopperConfig::supports({}, traits)) return kernels;
  for (const Problem& problem : kinds_of_problem()) {
    for (const HopperConfig& shape : kernel_shapes(space)) {
      if (space == Space::standard && !is_likely_kernel(shape, problem)) continue;
      const HopperConfig config = is_fp8(problem.out) ? shape.with_fp8_output() : shape;
      if (config.is_split() == Split && !config.kernel_obstacle(problem, traits) &&
          !spills_in_epilogue(config, problem)) {
        kernels.push_back(config.kernel(problem));
      }
    }
  }
  return kernels;
}

std::vector<Kernel> list_grouped_kernels(const Traits& traits, Space space) {
  std::vector<Kernel> kernels;
  if (!HopperConfig::supports({}, traits)) return kernels;
  for (Problem problem : kinds_of_problem()) {
    problem.groups = 1;
    for (const HopperConfig& shape : grouped_shapes(problem, space)) {
      if (!is_fp8(problem.out) && !shape.kernel_obstacle(problem, traits))
        kernels.push_back(shape.kernel(problem));
    }
  }
  return kernels;
}

const KernelFamily kGrouped{"matmul_sm90_grouped", "sm90/matmul_grouped.cu", kPersistentOptions,
                            list_grouped_kernels};
const KernelFamily kPersistent{"matmul_sm90", "sm90/matmul.cu", kPersistentOptions,
                               list_kernels<false>};
const KernelFamily kSplit{"matmul_sm90_split", "sm90/matmul_split.cu", kSplitOptions,
                          list_kernels<true>};

/// Whether TMA can bring a tile's scales for one step along K as one box.
bool has_boxed_scales(const Quantized& operand) {
  return operand.block == Block{1, Block::kLength} &&
         is_readable_in_place(operand.scales.transposed());
}

sm90::Operand operand_of(const Quantized& operand, int multicast) {
  const ScaleSteps steps(operand);
  return {.codes = operand.codes.address,
          .row_bytes = operand.codes.pitch_bytes(),
          .scales = operand.scales.address,
          .scale_row_bytes = steps.row_bytes,
          .scale_k_bytes = steps.k_bytes,
          .scale_row_shift = steps.row_shift,
          .rows = static_cast<i32>(operand.codes.rows),
          .multicast = multicast};
}

sm90::Fp8Output fp8_output_of(const FusedOutput& fused, Scratch& scratch) {
  using sm90::OutScaling;
  const ScalerView& scaler = fused.scaler;
  const Recipe& recipe = scaler.recipe;
  const bool is_delayed = recipe.scaling == Scaling::delayed;
  const OutScaling of_tensor = is_delayed ? OutScaling::delayed : OutScaling::fixed;
  return {
      .scaling = fused.block.is_tensor() ? of_tensor : OutScaling::blocks,
      .nan_above = recipe.overflow_to_nan ? largest_value(recipe.format)
                                          : std::numeric_limits<float>::infinity(),
      .power_of_two = recipe.power_of_two ? 1 : 0,
      .ceiling = recipe.ceiling(),
      .tensor_factor = scaler.state + (is_delayed ? kStateMultiplier : kStateScale) * sizeof(float),
      .described_scale = scaler.static_scale,
      .stale = scaler.stale ? 1 : 0,
      .state = scaler.state,
      .replay_counter = scaler.replay_counter,
      .retry_multiplier = is_delayed ? scratch.take(sizeof(float)) : 0,
      .scales = fused.scales.address,
      .scale_row_bytes = fused.scales.pitch_bytes(),
      .scale_col_bytes = fused.scales.transposed().pitch_bytes()};
}

sm90::Output output_of(const Matmul& step, const Oriented& view, bool swap) {
  sm90::Output out{.address = view.out.address,
                   .row_bytes = view.out.pitch_bytes(),
                   .col_bytes = view.out.transposed().pitch_bytes(),
                   .aligned = is_readable_in_place(view.out) ? 1 : 0,
                   .dtype = view.out.dtype,
                   .bias_by_row = view.exchanged != swap ? 1 : 0,
                   .bias_dtype = step.bias ? step.bias->dtype : DType::float32};
  if (step.bias) {
    out.bias_address = step.bias->address;
    out.bias_bytes = step.bias->transposed().pitch_bytes();
  }
  return out;
}

sm90::Raster raster_of(const HopperConfig& config, const Grid& grid) {
  return sm90::Raster::of(static_cast<u32>(grid.down), static_cast<u32>(grid.across),
                          static_cast<u32>(config.band));
}

u32 clusters_for(const HopperConfig& config, u32 tiles, const Traits& traits) {
  if (!config.is_persistent()) return tiles;
  const int size = config.cluster();
  const auto most = static_cast<u32>(traits.cluster_reach.at(static_cast<size_t>(size)) / size);
  return std::min(tiles, most);
}

/// Fills in what dense and grouped launches have in common.
class ParamsWriter {
 public:
  ParamsWriter(const HopperConfig& config, AnyMatmul any, const Sequence& sequence)
      : problem(Problem::of(any)),
        view(any.product),
        sides{config.swap ? &view.b : &view.a, config.swap ? &view.a : &view.b},
        config_(config),
        sequence_(sequence),
        tile_(tile_of(config, problem)),
        memory_(lay_out(config, problem, sequence.traits())),
        rank_(problem.is_grouped() ? 3 : 2) {
    const Matmul& step = any.product;
    params = {.operands = {operand_of(*sides[0], config.cluster_across),
                           operand_of(*sides[1], config.cluster_down)},
              .out = output_of(step, view, config.swap),
              .layout = memory_.layout,
              .k = static_cast<i32>(step.k()),
              .steps = static_cast<i32>(ceil_div(step.k(), config.k)),
              .split = sm90::Divisor::of(static_cast<u32>(config.split)),
              .multicast_shift = static_cast<u32>(config.cluster_down + config.cluster_across - 2),
              .partials_per_block = tile_.partials_per_block(config.split),
              .fillers = 2,
              .prefetch_steps = config.prefetch,
              .epilogue = epilogue_params(step, view.exchanged, kResidualVectorBytes)};
    describe_codes(0, tile_.rows);
    describe_codes(1, tile_.cols);
    if (tile_.scales_along_k()) {
      describe_stage_scales(0, tile_.rows, tile_.boxed_lhs_scales());
      describe_stage_scales(1, tile_.cols / tile_.scale_span(), tile_.cols);
    }
    if (!config.is_split() && params.out.aligned != 0) {
      params.out_map = sequence.tensor_map(view.out, sm90::kSlotRows, sm90::kSlotRowBytes, rank_);
    }
  }

  /// Once the clusters are counted.
  Geometry geometry(bool uses_counters) const {
    const auto blocks = static_cast<u32>(config_.cluster());
    return {.grid = {params.clusters * blocks, 1, 1},
            .threads = static_cast<u32>(tile_.threads()),
            .shared_bytes = static_cast<u32>(memory_.bytes),
            .cluster = blocks,
            .dependent = true,
            .uses_counters = uses_counters};
  }

  /// With its stages spelled out.
  HopperConfig used() const {
    HopperConfig config = config_;
    config.stages = static_cast<int>(memory_.layout.stages);
    return config;
  }

  const Problem problem;
  const Oriented view;
  const std::array<const Quantized*, 2> sides;  ///< The lhs, then the rhs.
  sm90::MatmulParams params;

 private:
  bool is_ragged(size_t side) const { return problem.ragged == Ragged::rows && side == 0; }

  void describe_codes(size_t side, int tile_rows) {
    constexpr int kShortestRaggedBox = 16;
    sm90::Operand& operand = params.operands[side];
    const int box_rows = operand.multicast > 1 ? sm90::half_box_rows(tile_rows) : tile_rows;
    const int last_tile = operand.rows % tile_rows;
    int last_rows =
        last_tile > box_rows ? last_tile - (tile_rows - box_rows) : last_tile % box_rows;
    if (is_ragged(side)) {
      last_rows = std::min(
          {std::max(box_rows - sm90::kMmaRows, kShortestRaggedBox), box_rows, operand.rows});
    }
    params.grouped.operands[side].last_box_rows = last_rows;
    operand.has_whole_boxes = operand.rows >= box_rows || is_ragged(side);
    operand.has_last_box = last_rows != 0;
    const auto map = [&](int rows) {
      return sequence_.tensor_map(sides.at(side)->codes, rows, tile_.k, rank_);
    };
    if (operand.has_whole_boxes) params.maps[side].whole_boxes = map(box_rows);
    if (operand.has_last_box) params.maps[side].last_box = map(last_rows);
  }

  /// For `count` scales in each stage, or a box of `boxed`.
  void describe_stage_scales(size_t side, int count, int boxed) {
    const bool by_tma = has_boxed_scales(*sides.at(side)) && (!is_ragged(side) || boxed > count);
    params.operands[side].scales_by_tma = by_tma;
    params.fillers += by_tma ? 1 : std::min(count, sequence_.traits().warp_size);
    if (!by_tma) return;
    params.maps[side].scales = sequence_.tensor_map(sides.at(side)->scales.transposed(), 1,
                                                    boxed * size_of(DType::float32), rank_);
  }

  const HopperConfig& config_;
  const Sequence& sequence_;
  sm90::Tile tile_;
  SharedMemory memory_;
  int rank_;
};

/// An operand is of no more use once the clusters that start on it together have read it. With
/// several readers the advice has a price, which pays only if the operand would flood L2.
void describe_l2_use(u32 clusters, i64 k, const Traits& traits, sm90::MatmulParams& params) {
  const sm90::Raster& raster = params.raster;
  auto& [lhs, rhs] = params.operands;
  const u32 height = raster.band_height.value;
  lhs.prefetchers = sm90::Divisor::of(std::clamp(clusters / height, 1U, raster.tiles_across));
  rhs.prefetchers = sm90::Divisor::of(std::min(height, clusters));
  const auto floods = [&](const sm90::Operand& operand) {
    return static_cast<u64>(operand.rows * k) > traits.l2_bytes / 2;
  };
  const bool one_band = raster.tiles == raster.band_tiles.value;
  const bool one_wave =
      raster.tiles <= clusters && std::cmp_less_equal(raster.tiles, traits.multiprocessors);
  lhs.read_once = raster.tiles_across == 1 || (one_wave && floods(lhs));
  rhs.read_once = one_band && (height == 1 || floods(rhs));
}

}  // namespace

std::span<const KernelFamily* const> HopperConfig::kernel_families() {
  static constexpr std::array kFamilies{&kPersistent, &kSplit, &kGrouped};
  return kFamilies;
}

Kernel HopperConfig::kernel(const Problem& problem) const {
  const KernelFamily* persistent = problem.is_grouped() ? &kGrouped : &kPersistent;
  Kernel kernel{is_split() ? &kSplit : persistent,
                {static_cast<i32>(swap ? problem.b : problem.a),
                 static_cast<i32>(swap ? problem.a : problem.b),
                 static_cast<i32>(tile_of(*this, problem).sums), rows, cols, k}};
  if (is_split()) {
    kernel.values[6] = swap ? 1 : 0;
  } else {
    kernel.values[6] = static_cast<i32>(schedule);
    kernel.values[7] = static_cast<i32>(epilogue_of(problem));
    kernel.values[8] = static_cast<i32>(problem.out);
    kernel.values[9] = swap ? 1 : 0;
  }
  return kernel;
}

void HopperConfig::launch(const Matmul& step, Sequence& sequence) const {
  const Traits& traits = sequence.traits();
  ParamsWriter writer(*this, step, sequence);
  sm90::MatmulParams& params = writer.params;
  if (step.fused) params.fp8 = fp8_output_of(*step.fused, sequence.scratch());
  params.raster = raster_of(*this, grid_of(*this, writer.problem));
  params.clusters = clusters_for(*this, params.raster.tiles, traits);
  describe_l2_use(params.clusters, step.k(), traits, params);
  const bool claims_tiles = params.raster.tiles > params.clusters && !traits.exclusive_device;
  const bool is_delayed = params.fp8.scaling == sm90::OutScaling::delayed;
  params.claims_tiles = claims_tiles ? 1 : 0;
  const Geometry geometry = writer.geometry(claims_tiles || is_delayed);
  sequence.launch(kernel(writer.problem), geometry, params);
  sequence.note(writer.used());
  if (!is_delayed) return;
  params.fp8.scaling = sm90::OutScaling::retry;
  params.fp8.tensor_factor = params.fp8.retry_multiplier;
  sequence.launch(kernel(writer.problem), geometry, params);
  sequence.note("ends at once unless the scaler is unseeded or stale; ", writer.used());
}

void HopperConfig::launch(const GroupedMatmul& step, Sequence& sequence) const {
  ParamsWriter writer(*this, step, sequence);
  const Problem& problem = writer.problem;
  sm90::MatmulParams& params = writer.params;
  sm90::GroupedParams& grouped = params.grouped;
  const Grid grid = grid_of(*this, problem);
  grouped.groups = groups_params(step);
  const bool pairs = cluster_down == 2 && cluster_across == 1;
  grouped.raster = {
      .pairs = pairs ? 1U : 0U,
      .height = sm90::Divisor::of(static_cast<u32>(pairs ? rows : rows * cluster_down)),
      .tiles_across = static_cast<u32>(grid.across),
      .band = sm90::Divisor::of(static_cast<u32>(band))};
  for (size_t side = 0; side < writer.sides.size(); ++side) {
    grouped.operands[side].code_bytes = writer.sides.at(side)->codes.matrix_bytes();
    grouped.operands[side].scale_bytes = scale_group_bytes(step, *writer.sides.at(side));
  }
  grouped.out_bytes = step.product.out.matrix_bytes();
  grouped.bias_bytes = step.product.bias ? step.product.bias->matrix_bytes() : 0;
  // In decoding, nearly every expert has a single tile's rows.
  params.operands[1].read_once = problem.ragged == Ragged::rows &&
                                 grouped.operands[1].code_bytes != 0 &&
                                 2 * problem.expected_rows <= problem.groups * rows;
  params.clusters =
      clusters_for(*this, static_cast<u32>(grid.blocks / cluster()), sequence.traits());
  sequence.launch(kernel(problem), writer.geometry(true), params);
  sequence.note(writer.used());
}

}  // namespace fp8rt::gpu::matmul
