// Times warm calls of the C ABI on the host, beside the bare launches that they make.
//
// Each call is first recorded in a CUDA graph. The graph's nodes tell its launches, which are then
// repeated straight through the driver with the same kernels, grids, attributes and arguments.
#include <cuda.h>
#include <dlfcn.h>
#include <fp8rt.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kSize = 256;
/// Few enough that the driver's queue never fills and makes the host wait.
constexpr int kCallsInBatch = 50;
constexpr int kBatches = 401;

fp8rt_error error{.struct_size = sizeof error};

void check(fp8rt_status status) {
  if (status != FP8RT_OK) throw std::runtime_error(error.message);
}

void* driver_function(const char* name) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = kDriver != nullptr ? dlsym(kDriver, name) : nullptr;
  if (function == nullptr) throw std::runtime_error(std::string("libcuda.so.1 lacks ") + name);
  return function;
}

// cuda.h renames some functions by macro, so the name is expanded before it is quoted.
#define QUOTED(name) #name
#define DRIVER(name, ...)                                                                  \
  do {                                                                                     \
    static const auto kFunction =                                                          \
        reinterpret_cast<decltype(&(name))>(driver_function(QUOTED(name)));                \
    if (kFunction(__VA_ARGS__) != CUDA_SUCCESS) throw std::runtime_error(#name " failed"); \
  } while (false)

class BareLaunch {
 public:
  explicit BareLaunch(CUgraphNode node) {
    DRIVER(cuGraphKernelNodeGetParams, node, &kernel_);
    attributes_.push_back({.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION});
    attributes_.back().value.programmaticStreamSerializationAllowed = 1;
    for (const auto id : {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}) {
      CUlaunchAttribute attribute{.id = id};
      DRIVER(cuGraphKernelNodeGetAttribute, node, id, &attribute.value);
      const bool is_set = id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE ? attribute.value.cooperative != 0
                                                                : attribute.value.clusterDim.x > 1;
      if (is_set) attributes_.push_back(attribute);
    }
  }

  void operator()(CUstream stream) {
    const CUlaunchConfig config{kernel_.gridDimX,       kernel_.gridDimY,
                                kernel_.gridDimZ,       kernel_.blockDimX,
                                kernel_.blockDimY,      kernel_.blockDimZ,
                                kernel_.sharedMemBytes, stream,
                                attributes_.data(),     static_cast<unsigned>(attributes_.size())};
    DRIVER(cuLaunchKernelEx, &config, kernel_.func, kernel_.kernelParams, nullptr);
  }

 private:
  CUDA_KERNEL_NODE_PARAMS kernel_{};
  std::vector<CUlaunchAttribute> attributes_;
};

/// The graph is never destroyed, since it holds the launches' arguments.
std::vector<BareLaunch> launches_of(const std::function<void()>& call, CUstream stream) {
  CUgraph graph = nullptr;
  DRIVER(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  call();
  DRIVER(cuStreamEndCapture, stream, &graph);
  size_t count = 0;
  DRIVER(cuGraphGetNodes, graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  DRIVER(cuGraphGetNodes, graph, nodes.data(), &count);
  std::vector<BareLaunch> launches;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type{};
    DRIVER(cuGraphNodeGetType, node, &type);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) launches.emplace_back(node);
  }
  return launches;
}

double microseconds_of(const std::function<void()>& call, CUstream stream) {
  DRIVER(cuStreamSynchronize, stream);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCallsInBatch; ++i) call();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return time.count() / kCallsInBatch;
}

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

void report(
    const char* name, const std::function<fp8rt_status(const fp8rt_run*)>& call,
    const fp8rt_run& run, const std::function<void()>& between_batches = [] {}) {
  auto* const stream = reinterpret_cast<CUstream>(run.stream);
  const fp8rt_run without_workspace{.struct_size = sizeof run, .stream = run.stream};
  const std::function<void()> ours = [&] { check(call(&run)); };
  const std::function<void()> on_scratch = [&] { check(call(&without_workspace)); };
  ours();
  std::vector<BareLaunch> launches = launches_of(ours, stream);
  const std::function<void()> bare = [&] {
    for (BareLaunch& launch : launches) launch(stream);
  };

  std::vector<double> of_bare;
  std::vector<double> more;
  std::vector<double> more_on_scratch;
  for (int batch = 0; batch < kBatches; ++batch) {
    between_batches();
    of_bare.push_back(microseconds_of(bare, stream));
    more.push_back(microseconds_of(ours, stream) - of_bare.back());
    more_on_scratch.push_back(microseconds_of(on_scratch, stream) - of_bare.back());
  }
  std::printf("%-18s %8zu %8.2f %15.2f %8.2f\n", name, launches.size(), median(of_bare),
              median(more), median(more_on_scratch));
}

void report_all() {
  const fp8rt_context_options on_cuda{.struct_size = sizeof on_cuda, .device = "cuda"};
  fp8rt_context* context = nullptr;
  check(fp8rt_context_create(&on_cuda, &context, &error));
  CUcontext primary = nullptr;
  DRIVER(cuDevicePrimaryCtxRetain, &primary, 0);
  DRIVER(cuCtxSetCurrent, primary);

  const auto tensor = [&](fp8rt_dtype dtype, int64_t rows = kSize) {
    const fp8rt_tensor_desc desc{sizeof desc, dtype, rows, kSize};
    fp8rt_tensor* made = nullptr;
    check(fp8rt_tensor_create(context, &desc, &made, &error));
    return made;
  };
  const auto scaler = [&](fp8rt_scaling scaling) {
    const fp8rt_scaler_desc desc{sizeof desc, scaling, FP8RT_E4M3FN};
    fp8rt_scaler* made = nullptr;
    check(fp8rt_scaler_create(context, &desc, &made, &error));
    return made;
  };
  fp8rt_tensor* x = tensor(FP8RT_BFLOAT16);
  fp8rt_tensor* w = tensor(FP8RT_BFLOAT16);
  fp8rt_tensor* y = tensor(FP8RT_BFLOAT16);
  fp8rt_tensor* a = tensor(FP8RT_E4M3FN);
  fp8rt_tensor* b = tensor(FP8RT_E4M3FN);
  fp8rt_tensor* b_transposed = nullptr;
  check(fp8rt_tensor_view_transposed(b, &b_transposed, &error));
  fp8rt_scaler* dynamic = scaler(FP8RT_SCALING_DYNAMIC);
  fp8rt_scaler* delayed = scaler(FP8RT_SCALING_DELAYED);

  fp8rt_stream* stream = nullptr;
  check(fp8rt_stream_create(context, &stream, &error));
  fp8rt_tensor_desc workspace{.struct_size = sizeof workspace};
  check(fp8rt_tensor_describe(tensor(FP8RT_UINT8, int64_t{16} * kSize), &workspace, &error));
  const fp8rt_run given{.struct_size = sizeof given,
                        .stream = fp8rt_stream_value(stream),
                        .workspace = workspace.address,
                        .workspace_bytes = static_cast<uint64_t>(workspace.rows * workspace.cols)};

  std::printf("%-18s %8s %8s %15s %8s\n", "us", "launches", "bare", "with workspace", "without");
  const auto quantize_by = [&](fp8rt_scaler* chosen) {
    return [=](auto* run) { return fp8rt_quantize(chosen, x, a, b, nullptr, run, &error); };
  };
  report("dynamic quantize", quantize_by(dynamic), given);
  // Without updates the scaler would go stale, and be timed as a dynamic one.
  report("delayed quantize", quantize_by(delayed), given,
         [&] { check(fp8rt_scaler_update(delayed, nullptr, &given, &error)); });
  report(
      "update", [&](auto* run) { return fp8rt_scaler_update(delayed, nullptr, run, &error); },
      given);
  report(
      "matmul", [&](auto* run) { return fp8rt_matmul(a, b_transposed, y, nullptr, run, &error); },
      given);
  report(
      "linear_forward",
      [&](auto* run) { return fp8rt_linear_forward(x, w, nullptr, y, a, b, nullptr, run, &error); },
      given);
  report(
      "linear_backward",
      [&](auto* run) {
        return fp8rt_linear_backward(y, a, b, x, w, nullptr, nullptr, run, &error);
      },
      given);
}

}  // namespace

int main() {
  try {
    report_all();
  } catch (const std::exception& failure) {
    (void)std::fprintf(stderr, "host_time: %s\n", failure.what());
    return 1;
  }
}
