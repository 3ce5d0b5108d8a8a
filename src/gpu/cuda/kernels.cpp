#include "gpu/cuda/kernels.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace fp8rt::gpu::cuda {
namespace {

/// The occupancy query needs a function, and this one needs no compiler but the driver's own. It is
/// never launched.
constexpr const char* kEmptyKernel = R"(.version 7.8
.target sm_90
.address_size 64
.visible .entry fp8rt_empty()
{
  ret;
}
)";

int map_type(int element_bytes) {
  if (element_bytes == 1) return kMapUint8;
  return element_bytes == 2 ? kMapUint16 : kMapUint32;
}

int swizzle_over(int bytes) {
  if (bytes == 128) return kSwizzle128;
  return bytes == 64 ? kSwizzle64 : kSwizzle32;
}

}  // namespace

Function load_function(const Library& cuda, Context context, const Traits& traits,
                       const std::string& image, const std::string& entry_point) {
  // A context's address stays the same when the device is reset, but its id does not.
  u64 id = 0;
  cuda.check(cuda.context_id(context, &id), "identify the GPU's context");
  Function function = cuda.load_function(id, image, entry_point);
  int static_bytes = 0;
  cuda.check(cuda.function_get(&static_bytes, kStaticSharedBytes, function), "examine a kernel");
  cuda.check(cuda.function_set(function, kMaxDynamicSharedBytes,
                               traits.shared_bytes_per_block - static_bytes),
             "give a kernel its shared memory");
  return function;
}

void launch_function(const Library& cuda, Function function, const Geometry& geometry,
                     const void* params, StreamHandle stream) {
  std::array<LaunchAttribute, 3> attributes;
  u32 count = 0;
  if (geometry.cluster > 1) attributes[count++] = {kClusterDimension, {geometry.cluster, 1, 1}};
  if (geometry.cooperative) attributes[count++] = {kCooperative, {1}};
  if (geometry.dependent) attributes[count++] = {kDependent, {1}};
  const LaunchConfig config{geometry.grid, {geometry.threads, 1, 1}, geometry.shared_bytes,
                            stream,        attributes.data(),        count};
  void* argument = const_cast<void*>(params);  // The driver only reads it.
  cuda.check(cuda.launch(&config, function, &argument, nullptr), "launch a kernel");
}

bool query_cluster_reach(const Library& cuda, Context context, Traits& traits) {
  if (cuda.active_clusters == nullptr) return false;
  Function function = nullptr;
  try {
    function = load_function(cuda, context, traits, kEmptyKernel, "fp8rt_empty");
  } catch (const Error&) {
    return false;  // Some containers leave out the driver's PTX compiler.
  }
  bool answered = false;
  for (u32 size = 2; size <= Traits::kMaxCluster; ++size) {
    // A block that takes all the shared memory has a multiprocessor to itself.
    LaunchAttribute cluster{kClusterDimension, {size, 1, 1}};
    const LaunchConfig config{.grid = {size * static_cast<u32>(traits.multiprocessors), 1, 1},
                              .block = {128, 1, 1},
                              .shared_bytes = static_cast<u32>(traits.shared_bytes_per_block),
                              .attributes = &cluster,
                              .attribute_count = 1};
    int clusters = 0;
    if (cuda.active_clusters(&clusters, function, &config) != kSuccess) continue;
    const int width = static_cast<int>(size);
    traits.cluster_reach.at(size) = std::min(clusters, traits.multiprocessors / width) * width;
    answered = true;
  }
  return answered;
}

TensorMap encode_tensor_map(const Library& cuda, const Matrix& matrix, int box_rows, int box_bytes,
                            int rank) {
  const int element_bytes = size_of(matrix.dtype);
  const int type = map_type(element_bytes);
  const int swizzle = box_rows == 1 ? kNoSwizzle : swizzle_over(box_bytes);
  // The pitch of a single row means nothing, but the driver checks it all the same.
  const auto pitch = static_cast<u64>(matrix.rows > 1 ? matrix.pitch_bytes()
                                                      : round_up(matrix.cols * element_bytes, 16));
  const auto matrix_bytes = static_cast<u64>(matrix.matrix_stride * element_bytes);
  const std::array pitches{pitch, matrix_bytes != 0 ? matrix_bytes : pitch};
  const std::array extents{static_cast<u64>(matrix.cols), static_cast<u64>(matrix.rows),
                           static_cast<u64>(matrix_bytes != 0 ? matrix.matrices : 1)};
  const std::array box{static_cast<u32>(box_bytes / element_bytes), static_cast<u32>(box_rows), 1U};
  const std::array<u32, 3> steps{1, 1, 1};

  alignas(128) TensorMap map{};  // CUDA 13 declares this alignment, and 12 half of it.
  const Result result = cuda.encode_tensor_map(
      &map, type, static_cast<u32>(rank), reinterpret_cast<void*>(matrix.address), extents.data(),
      pitches.data(), box.data(), steps.data(), kNoInterleave, swizzle, kPromote128, kFillZeros);
  if (result != kSuccess) {
    cuda.report(result, concat("describe to TMA a ", matrix, ' ', matrix.dtype, " matrix at ",
                               Hex{matrix.address}, " with a pitch of ", pitch,
                               " bytes, in boxes of ", box_rows, " rows by ", box_bytes, " bytes"));
  }
  return map;
}

}  // namespace fp8rt::gpu::cuda
