// A configuration's line, what stands in its way, and its launch.
#include "gpu/matmul/weight_only/config.hpp"

#include <algorithm>

#include "gpu/matmul/mma/config.hpp"
#include "gpu/setting.hpp"

namespace fp8rt::gpu::matmul {
namespace {

namespace device = sm90::weight_only;
using Kind = Obstacle::Kind;

constexpr std::string_view kFirstWord = "mma=wgmma";
constexpr i64 kMostTiles = i64{1} << 28;
/// Rows of tiles that are walked together.
constexpr u32 kBand = 8;

constexpr std::array<KernelOption, 4> kOptions{{{"activations", KernelOption::Kind::dtype},
                                                {"weights", KernelOption::Kind::dtype},
                                                {"promotes"},
                                                {"rows"}}};

std::vector<Kernel> list_kernels(const Traits& traits, Space /*space*/) {
  std::vector<Kernel> kernels;
  for (const DType a : {DType::bfloat16, DType::float16}) {
    for (const DType b : {DType::e4m3fn, DType::e5m2}) {
      for (const Block block : {Block{}, Block{1, Block::kLength}}) {
        const Problem problem{.a = a, .b = b, .b_block = block};
        for (const WeightOnlyConfig& config : WeightOnlyConfig::shortlist(problem, traits)) {
          kernels.push_back(config.kernel(problem));
        }
      }
    }
  }
  return kernels;
}

const KernelFamily kWeightOnly{"matmul_sm90_weight_only", "sm90/matmul_weight_only.cu", kOptions,
                               list_kernels};

void launch_tiles(const WeightOnlyConfig& config, AnyMatmul any, mma::ShareTable shares,
                  Sequence& sequence) {
  constexpr int kRank = 3;
  const auto [rows, cols, split, stages, prefetch] = config;
  const Matmul& step = any.product;
  const Problem problem = Problem::of(any);
  const Traits& traits = sequence.traits();
  const device::Tile shape = config.tile(problem);
  const auto box_rows = static_cast<int>(std::min<i64>(rows, problem.m));
  const auto box_cols = static_cast<int>(std::min<i64>(cols, problem.n));
  const auto raster = sm90::Raster::of(static_cast<u32>(problem.most_tiles_down(rows, problem.m)),
                                       static_cast<u32>(config.tiles_across(problem)),
                                       problem.is_grouped() ? 1 : kBand);
  const auto blocks = static_cast<u32>(split);
  const auto at_once = static_cast<u32>(traits.cluster_reach.at(blocks)) / blocks;
  const i64 expected = problem.most_tiles_down(rows, problem.expected_rows) * raster.tiles_across;
  const u32 clusters = std::min(
      raster.tiles, traits.limited ? at_once : std::max(static_cast<u32>(expected), at_once));
  const bool is_one_tile_high =
      problem.is_grouped() ? 2 * problem.expected_rows <= problem.groups * rows : problem.m <= rows;
  const ScaleSteps scales(step.b);
  const int vector_bytes = device::kVectorSums * size_of(step.out.dtype);
  const device::Params params{
      .activations = sequence.tensor_map(step.a.codes, box_rows, device::kBoxBytes, kRank),
      .codes = sequence.tensor_map(step.b.codes, box_cols, shape.k(), kRank),
      .m = static_cast<u32>(problem.m),
      .n = static_cast<u32>(problem.n),
      .steps = static_cast<u32>(ceil_div(problem.k, shape.k())),
      .cols = static_cast<u32>(cols),
      .stages = static_cast<u32>(stages),
      .loaded_bytes = static_cast<u32>((2 * box_rows + box_cols) * shape.k()),
      .prefetch_steps = static_cast<u32>(prefetch),
      .prefetching_tiles = 2 * at_once,
      .clusters = clusters,
      .split = sm90::Divisor::of(blocks),
      .row_vectors = sm90::Divisor::of(static_cast<u32>(shape.row_vectors())),
      .raster = raster,
      .reads_codes_once = is_one_tile_high ? 1 : 0,
      .is_stack = step.b.codes.matrix_bytes() != 0 ? 1 : 0,
      .shares = shares,
      .scale_group_bytes = step.b.scales.matrix_bytes(),
      .bias_group_bytes = step.bias ? step.bias->matrix_bytes() : 0,
      .scale_col_shift = scales.row_shift,
      .scales = step.b.scales.address,
      .scale_col_bytes = scales.row_bytes,
      .scale_k_bytes = scales.k_bytes,
      .bias = step.bias ? step.bias->address : 0,
      .bias_bytes = step.bias ? step.bias->transposed().pitch_bytes() : 0,
      .out = step.out.address,
      .out_row_bytes = step.out.pitch_bytes(),
      .out_col_bytes = step.out.transposed().pitch_bytes(),
      .bias_dtype = step.bias ? step.bias->dtype : DType::float32,
      .out_dtype = step.out.dtype,
      .out_aligned = step.out.has_aligned_rows(vector_bytes) ? 1 : 0,
      .epilogue = epilogue_params(step, false, vector_bytes)};
  sequence.launch(config.kernel(problem),
                  {.grid = {clusters * blocks, 1, 1},
                   .threads = static_cast<u32>(shape.threads()),
                   .shared_bytes = static_cast<u32>(shape.shared_bytes(stages, split)),
                   .cluster = blocks,
                   .dependent = true},
                  params);
  sequence.note(config);
}

}  // namespace

device::Tile WeightOnlyConfig::tile(const Problem& problem) const {
  return {rows, cols, problem.scales_along_k() || problem.k > kLongestDirectK};
}

bool WeightOnlyConfig::supports(const Problem& problem, const Traits& traits) {
  return traits.is_hopper() && !traits.forced_mma && problem.is_weight_only() &&
         !is_fnuz(problem.b) && !problem.is_mx() &&
         (!problem.is_grouped() || problem.ragged == Ragged::rows);
}

bool WeightOnlyConfig::owns(std::string_view line, const Traits& traits) {
  return traits.is_hopper() && line.find(kFirstWord) != std::string_view::npos;
}

void append(std::string& text, const WeightOnlyConfig& config) {
  text += concat(kFirstWord, " tile=", config.rows, 'x', config.cols, " split=", config.split,
                 " stages=", config.stages, " prefetch=", config.prefetch);
}

WeightOnlyConfig WeightOnlyConfig::parse(std::string_view line, const Traits& /*traits*/) {
  WeightOnlyConfig config;
  for (const Setting& setting : settings_in(line)) {
    const std::string_view name = setting.name();
    if (name == "mma") {
      setting.index_in(std::array<std::string_view, 1>{"wgmma"});
    } else if (name == "tile") {
      setting.read({&config.rows, &config.cols}, device::kWarpCols, device::kMostCols);
    } else if (name == "split") {
      setting.read({&config.split}, 1, Traits::kMaxCluster);
    } else if (name == "stages") {
      setting.read({&config.stages}, device::kFewestStages, device::kMostStages);
    } else if (name == "prefetch") {
      setting.read({&config.prefetch}, 0, kMostPrefetch);
    } else {
      setting.refuse("the names are mma, tile, split, stages and prefetch");
    }
  }
  if (config.rows == 0) refuse_incomplete(line, "a tile, as in mma=wgmma tile=16x128");
  return config;
}

std::optional<Obstacle> WeightOnlyConfig::kernel_obstacle(const Problem& problem,
                                                          const Traits& traits) const {
  if (!supports(problem, traits)) {
    return Obstacle{Kind::unsuited,
                    "mma=wgmma is for a 16-bit a and an OCP b, and takes no batch and no MXFP8"};
  }
  if (std::ranges::find(kHeights, rows) == kHeights.end()) {
    return Obstacle{Kind::unsuited, "a tile has 16, 32, 64, 128 or 256 rows"};
  }
  if (tile(problem).promotes && tile(problem).k() != Block::kLength) {
    return Obstacle{Kind::registers, "a tile whose sums are promoted has at most 128 rows"};
  }
  return std::nullopt;
}

std::optional<Obstacle> WeightOnlyConfig::obstacle(const Problem& problem,
                                                   const Traits& traits) const {
  if (const auto found = kernel_obstacle(problem, traits)) return found;
  if (cols % device::kWarpCols != 0 || cols > tile(problem).most_cols()) {
    return Obstacle{Kind::registers,
                    "a tile's columns are a multiple of 16, and at most 128 above 64 rows"};
  }
  if (tile(problem).shared_bytes(stages, split) > traits.shared_bytes_per_block) {
    return Obstacle{Kind::shared_memory, "it needs more shared memory than a block has"};
  }
  if (traits.cluster_reach.at(static_cast<size_t>(split)) < split) {
    return Obstacle{Kind::unsuited, "the SMs in use cannot hold a cluster of that size"};
  }
  if (split > 1 && problem.is_batch_invariant(traits)) {
    return Obstacle{Kind::unsuited, "batch_invariant needs split=1"};
  }
  if (problem.most_tiles_down(rows, problem.m) * tiles_across(problem) >= kMostTiles) {
    return Obstacle{Kind::unsuited, "the output has too many tiles of that size"};
  }
  return std::nullopt;
}

std::span<const KernelFamily* const> WeightOnlyConfig::kernel_families() {
  static constexpr std::array kFamilies{&kWeightOnly};
  return kFamilies;
}

Kernel WeightOnlyConfig::kernel(const Problem& problem) const {
  return {&kWeightOnly,
          {static_cast<i32>(problem.a), static_cast<i32>(problem.b), tile(problem).promotes ? 1 : 0,
           rows}};
}

void WeightOnlyConfig::launch(const Matmul& step, Sequence& sequence) const {
  launch_tiles(*this, step, {}, sequence);
}

void WeightOnlyConfig::launch(const GroupedMatmul& step, Sequence& sequence) const {
  launch_tiles(*this, step, list_shares(step, rows, sequence), sequence);
}

}  // namespace fp8rt::gpu::matmul
