// The CUDA layer's handling of contexts, captures, forks and failures, against a stand-in driver.
#include <dlfcn.h>

#include <array>
#include <utility>

#include "fake_cuda.hpp"
#include "gpu/cuda/driver.hpp"
#include "support.hpp"

namespace fp8rt::test {
namespace {

FakeCuda* cuda = nullptr;

constexpr fp8rt_context_options kGpu{.struct_size = sizeof kGpu, .device = "cuda"};
constexpr fp8rt_tensor_desc kMatrix{
    .struct_size = sizeof kMatrix, .dtype = FP8RT_FLOAT32, .rows = 8, .cols = 64};

bool says(std::string_view part) {
  return std::string(error.message).find(part) != std::string::npos;
}

/// A context with a stream and two tensors. It checks that nothing outlives it.
struct Bench {
  explicit Bench(const fp8rt_context_options& options = kGpu) : session(options) {
    assert_ok(fp8rt_stream_create(session.context(), &stream, &error));
    assert_ok(fp8rt_tensor_create(session.context(), &kMatrix, &x, &error));
    assert_ok(fp8rt_tensor_create(session.context(), &kMatrix, &y, &error));
    run.stream = fp8rt_stream_value(stream);
  }

  void close() {
    session.close();
    fp8rt_tensor_destroy(x);
    fp8rt_tensor_destroy(y);
    fp8rt_stream_destroy(stream);
  }

  void finish() {
    close();
    assert_int_equal(cuda->live_objects, 0);
    assert_int_equal(cuda->ruined_captures, 0);
    assert_true(cuda->captures.empty() && cuda->mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  }

  fp8rt_status copy() const { return fp8rt_copy(x, y, &run, &error); }
  fp8rt_status wait() const { return fp8rt_synchronize(session.context(), run.stream, &error); }
  fp8rt_status begin(fp8rt_graph** graph) const {
    return fp8rt_graph_begin(session.context(), run.stream, graph, &error);
  }

  Session session;
  fp8rt_stream* stream = nullptr;
  fp8rt_tensor* x = nullptr;
  fp8rt_tensor* y = nullptr;
  fp8rt_run run{sizeof run};
};

/// A process starts the driver once, so this must run first, and in children.
void an_absent_gpu_gives_the_cpu_and_a_broken_one_an_error(void** /*state*/) {
  fp8rt_context* context = nullptr;
  assert_true(in_child([&] {
    cuda->init_result = CUDA_ERROR_NO_DEVICE;
    fp8rt_context_info info{sizeof info};
    return fp8rt_context_create(&kGpu, &context, &error) == FP8RT_UNAVAILABLE && says("no GPU") &&
           fp8rt_context_create(nullptr, &context, &error) == FP8RT_OK &&
           fp8rt_context_describe(context, &info, &error) == FP8RT_OK &&
           std::string_view(info.device) == "cpu";
  }));
  assert_true(in_child([&] {
    cuda->init_result = CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    return fp8rt_context_create(nullptr, &context, &error) == FP8RT_UNAVAILABLE &&
           says("nvidia-smi") && says("FP8RT_DEVICE=cpu");
  }));
  assert_true(in_child([&] {
    cuda->version = 11080;
    return fp8rt_context_create(nullptr, &context, &error) == FP8RT_UNAVAILABLE &&
           says("CUDA 11.8") && says("525");
  }));
  assert_true(in_child([&] {
    cuda->major = 7;
    return fp8rt_context_create(nullptr, &context, &error) == FP8RT_UNAVAILABLE && says("sm_70") &&
           says("FP8RT_DEVICE=cpu");
  }));
  for (const char* device : {"cuda:1", "hip:0"}) {
    const fp8rt_context_options options{.struct_size = sizeof options, .device = device};
    assert_status(fp8rt_context_create(&options, &context, &error), FP8RT_UNAVAILABLE);
    assert_contains(error.message, device);
  }
}

void the_reach_of_clusters_is_asked_for_or_else_estimated(void** /*state*/) {
  const auto reach = [] { return gpu::cuda::open_driver(0, Log())->device().traits.cluster_reach; };
  cuda->compiles_ptx = false;
  const auto estimated = reach();
  cuda->compiles_ptx = true;
  const auto asked = reach();
  assert_true(asked[1] == 132 && asked[2] == 132 && asked[8] == 120);
  for (size_t size = 3; size < asked.size(); ++size) {
    assert_in_range(estimated[size], size, asked[size] - 1);
  }
}

void each_recorded_call_has_a_replay_counter_while_its_graph_lasts(void** /*state*/) {
  const auto driver = gpu::cuda::open_driver(0, Log());
  const Stream stream = driver->create_stream();
  assert_int_equal(driver->allocate_replay_counter(stream), 0);
  std::array<std::set<Address>, 2> rounds;
  for (std::set<Address>& in_use : rounds) {
    std::array<gpu::GraphHandle, 2> graphs{};
    for (gpu::GraphHandle& graph : graphs) {
      driver->begin_capture(stream);
      assert_true(in_use.insert(driver->counters(stream).address).second);
      // More than a set of counters has room for.
      for (int call = 0; call < 300; ++call) {
        assert_true(in_use.insert(driver->allocate_replay_counter(stream)).second);
      }
      graph = driver->end_capture(stream);
    }
    for (auto* const graph : graphs) driver->destroy_graph(graph);
  }
  assert_true(rounds[0] == rounds[1]);
  assert_int_equal(cuda->ruined_captures, 0);
  driver->destroy_stream(stream);
}

void launches_that_may_overlap_never_share_counters(void** /*state*/) {
  const auto driver = gpu::cuda::open_driver(0, Log());
  const Stream stream = driver->create_stream();
  const Stream other = driver->create_stream();
  std::set<Address> seen{driver->counters(stream).address, driver->counters(other).address};
  assert_int_equal(seen.size(), 2);
  assert_true(seen.contains(driver->counters(stream).address));

  // More graphs than the pool starts with, twice over.
  constexpr size_t kGraphs = 600;
  size_t allocations = 0;
  for (int round = 0; round < 2; ++round) {
    std::set<Address> in_use = seen;
    std::vector<gpu::GraphHandle> graphs;
    for (size_t i = 0; i < kGraphs; ++i) {
      driver->begin_capture(stream);
      const Address counters = driver->counters(stream).address;
      assert_true(in_use.insert(counters).second && driver->counters(stream).address == counters);
      graphs.push_back(driver->end_capture(stream));
    }
    for (auto* const graph : graphs) driver->destroy_graph(graph);
    if (round == 0) allocations = cuda->counters.size();
  }

  // A stream keeps its set, however long its work waits and however many others come and go.
  const Address own = driver->counters(stream).address;
  int from_scratch = 0;
  for (int i = 0; i < 2000; ++i) {
    const Stream brief = driver->create_stream();
    const gpu::Counters counters = driver->counters(brief);
    assert_true(counters.address != own && counters.address != 0);
    if (counters.is_scratch) driver->release_scratch(counters.address, brief);
    from_scratch += counters.is_scratch ? 1 : 0;
    driver->destroy_stream(brief);
  }
  assert_true(from_scratch > 0 && driver->counters(stream).address == own);
  assert_int_equal(cuda->counters.size(), allocations);
  assert_int_equal(cuda->ruined_captures, 0);
  driver->destroy_stream(stream);
  driver->destroy_stream(other);
}

void the_system_is_described(void** /*state*/) {
  std::array<char, 4096> text{};
  uint64_t size = 0;
  assert_ok(fp8rt_system_describe(nullptr, text.data(), text.size(), &size, &error));
  assert_contains(text.data(), "cuda:0: Fake GPU, sm_90, 132 multiprocessors");
  assert_contains(text.data(), nvrtc_file());
  assert_contains(text.data(), cache_folder());
}

void the_callers_context_and_another_librarys_capture_survive(void** /*state*/) {
  const std::vector<CUcontext> callers{reinterpret_cast<CUcontext>(&error)};
  cuda->context_stack = callers;
  cuda->global_capture = true;
  cuda->launches.clear();
  Bench bench;
  assert_ok(bench.copy());
  std::array<float, 8 * 64> host{};
  assert_ok(fp8rt_tensor_upload(bench.x, host.data(), sizeof host, nullptr, &error));
  assert_int_equal(cuda->launches.size(), 1);
  assert_int_equal(reinterpret_cast<uint64_t>(cuda->launches[0].config.hStream), bench.run.stream);
  bench.finish();
  assert_true(cuda->context_stack == callers);
  cuda->context_stack.clear();
  cuda->global_capture = false;
}

void contexts_share_their_loaded_modules(void** /*state*/) {
  std::array<int, 2> loaded{};
  for (int& count : loaded) {
    assert_ok(Session(kGpu).compile("gather"));
    count = cuda->modules_loaded;
  }
  assert_int_equal(loaded[0], loaded[1]);
}

/// Such a driver runs the newer compiler's machine code, but cannot compile its PTX.
void a_driver_of_an_older_minor_version_loads_the_kernels(void** /*state*/) {
  cuda->compiles_ptx = false;
  const Session session(kGpu);
  const int before = cuda->modules_loaded;
  const fp8rt_status status = session.compile("update");
  cuda->compiles_ptx = true;
  assert_ok(status);
  assert_int_equal(cuda->modules_loaded, before + 1);
}

void a_launch_carries_its_attributes(void** /*state*/) {
  const auto driver = gpu::cuda::open_driver(0, Log());
  const int params = 0;
  driver->launch(nullptr, {{6, 2, 1}, 384, 1000, 2, false, true}, &params, 0);
  FakeLaunch launch = cuda->launches.back();
  assert_true(launch.config.gridDimX == 6 && launch.config.gridDimY == 2);
  assert_true(launch.config.blockDimX == 384 && launch.config.sharedMemBytes == 1000);
  assert_int_equal(launch.attributes.size(), 2);
  const auto cluster = launch.attributes[CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION].clusterDim;
  assert_true(cluster.x == 2 && cluster.y == 1 && cluster.z == 1);
  assert_int_equal(launch.attributes[CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION]
                       .programmaticStreamSerializationAllowed,
                   1);

  driver->launch(nullptr, {.threads = 32, .cooperative = true, .dependent = true}, &params, 0);
  launch = cuda->launches.back();
  assert_int_equal(launch.attributes.size(), 2);
  assert_int_equal(launch.attributes[CU_LAUNCH_ATTRIBUTE_COOPERATIVE].cooperative, 1);
}

void a_refused_cooperative_grid_gives_way_to_a_plain_one(void** /*state*/) {
  Bench bench({.struct_size = sizeof kGpu, .device = "cuda", .exclusive_device = 1});
  const fp8rt_scaler_desc dynamic{.struct_size = sizeof dynamic, .format = FP8RT_E4M3FN};
  fp8rt_tensor_desc desc{sizeof desc, FP8RT_BFLOAT16, 1024, 1024, FP8RT_LAYOUT_ROW_MAJOR};
  desc.address = uint64_t{1} << 40;
  fp8rt_scaler* scaler = nullptr;
  fp8rt_tensor* x = nullptr;
  fp8rt_tensor* codes = nullptr;
  assert_ok(fp8rt_scaler_wrap(bench.session.context(), &dynamic, 0, &scaler, &error));
  assert_ok(fp8rt_tensor_wrap(bench.session.context(), &desc, &x, &error));
  desc.dtype = FP8RT_E4M3FN;
  desc.address *= 2;
  desc.scales_address = 2 * desc.address;
  assert_ok(fp8rt_tensor_wrap(bench.session.context(), &desc, &codes, &error));
  const auto launches = [&] {
    cuda->launches.clear();
    assert_ok(fp8rt_quantize(scaler, x, codes, nullptr, nullptr, &bench.run, &error));
    return cuda->launches.size();
  };

  assert_int_equal(launches(), 1);
  // Another failure is no reason to give up grids.
  cuda->sticky_error = CUDA_ERROR_UNKNOWN;
  const fp8rt_run with_workspace{sizeof with_workspace, 0, bench.run.stream, 4 * desc.address,
                                 1 << 20};
  assert_status(fp8rt_quantize(scaler, x, codes, nullptr, nullptr, &with_workspace, &error),
                FP8RT_DEVICE_FAILED);
  cuda->sticky_error = CUDA_SUCCESS;
  assert_int_equal(launches(), 1);
  cuda->refuses_grids = true;
  assert_int_equal(launches(), 2);
  assert_int_equal(launches(), 1);
  cuda->refuses_grids = false;
  assert_int_equal(bench.session.log(FP8RT_LOG_WARNING).size(), 1);
  assert_contains(bench.session.log(FP8RT_LOG_WARNING).at(0), "max_multiprocessors");
  fp8rt_scaler_destroy(scaler);
  fp8rt_tensor_destroy(x);
  fp8rt_tensor_destroy(codes);
  bench.finish();
}

void a_single_row_gets_a_valid_tensor_map(void** /*state*/) {
  const auto driver = gpu::cuda::open_driver(0, Log());
  const auto is_valid = [&](const Matrix& matrix, int box_bytes) {
    try {
      driver->tensor_map(matrix, 64, box_bytes, 2);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  assert_true(is_valid({256, DType::e4m3fn, 1, 100, -3, 1}, 128));
  assert_true(is_valid({256, DType::bfloat16, 1, 7, 0, 1}, 64));
  assert_true(is_valid({256, DType::float32, 5, 7, 8, 1}, 32));
  assert_false(is_valid({256, DType::e4m3fn, 2, 100, 100, 1}, 128));
}

void misuse_is_refused_and_the_recording_goes_on(void** /*state*/) {
  Bench bench;
  fp8rt_graph* graph = nullptr;
  fp8rt_graph* second = nullptr;
  fp8rt_event* event = nullptr;
  assert_ok(fp8rt_event_create(bench.session.context(), &event, &error));
  double seconds = 0;
  assert_status(fp8rt_event_elapsed(event, event, &seconds, &error), FP8RT_INVALID);
  assert_status(fp8rt_graph_begin(bench.session.context(), 0, &graph, &error), FP8RT_INVALID);

  assert_ok(bench.begin(&graph));
  assert_status(bench.begin(&second), FP8RT_INVALID);
  assert_status(fp8rt_graph_launch(graph, 0, &error), FP8RT_INVALID);
  assert_status(bench.wait(), FP8RT_INVALID);
  std::array<float, 8 * 64> host{};
  assert_status(fp8rt_tensor_download(bench.x, host.data(), sizeof host, &bench.run, &error),
                FP8RT_INVALID);
  assert_ok(fp8rt_event_record(event, bench.run.stream, &error));
  assert_status(fp8rt_event_synchronize(event, &error), FP8RT_INVALID);
  assert_ok(fp8rt_graph_end(graph, &error));
  assert_status(fp8rt_graph_end(graph, &error), FP8RT_INVALID);
  assert_ok(fp8rt_graph_launch(graph, 0, &error));
  assert_ok(fp8rt_event_synchronize(event, &error));

  assert_ok(fp8rt_event_record(event, 0, &error));
  assert_ok(fp8rt_event_elapsed(event, event, &seconds, &error));
  assert_true(seconds == 0.25);
  fp8rt_event_destroy(event);
  fp8rt_graph_destroy(graph);
  bench.finish();
}

void a_graph_keeps_the_memory_that_a_forked_stream_used(void** /*state*/) {
  Bench origin;
  Bench forked;
  fp8rt_graph* graph = nullptr;
  fp8rt_event* event = nullptr;
  assert_ok(fp8rt_event_create(origin.session.context(), &event, &error));
  assert_ok(origin.begin(&graph));
  assert_ok(fp8rt_event_record(event, origin.run.stream, &error));
  assert_ok(fp8rt_event_wait(event, forked.run.stream, &error));
  assert_ok(forked.copy());
  assert_ok(fp8rt_graph_end(graph, &error));
  forked.close();
  assert_int_equal(cuda->allocations.size(), 4);
  fp8rt_graph_destroy(graph);
  assert_int_equal(cuda->allocations.size(), 2);
  fp8rt_event_destroy(event);
  origin.finish();
}

void destroying_the_graph_or_its_stream_abandons_a_recording(void** /*state*/) {
  Bench bench;
  fp8rt_graph* graph = nullptr;
  assert_ok(bench.begin(&graph));
  fp8rt_graph_destroy(graph);
  assert_ok(bench.wait());
  assert_ok(bench.begin(&graph));
  fp8rt_stream_destroy(std::exchange(bench.stream, nullptr));
  assert_status(fp8rt_graph_end(graph, &error), FP8RT_INVALID);
  fp8rt_graph_destroy(graph);
  bench.finish();
}

void addresses_are_checked_to_their_last_byte(void** /*state*/) {
  const auto driver = gpu::cuda::open_driver(0, Log());
  const Address address = driver->allocate(1000);
  const auto host = reinterpret_cast<Address>(&error);
  assert_true(driver->can_reach({address + 10, address + 1000}));
  assert_false(driver->can_reach({address + 10, address + 1001}));
  assert_false(driver->can_reach({host, host + 4}));
  driver->release(address);
}

void failures_of_the_device_are_named(void** /*state*/) {
  Bench bench;
  fp8rt_tensor_desc huge = kMatrix;
  huge.rows = int64_t{1} << 30;
  fp8rt_tensor* tensor = nullptr;
  assert_status(fp8rt_tensor_create(bench.session.context(), &huge, &tensor, &error),
                FP8RT_OUT_OF_MEMORY);
  assert_ok(bench.wait());
  cuda->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
  assert_status(bench.wait(), FP8RT_DEVICE_FAILED);
  assert_true(says("CUDA_ERROR_ILLEGAL_ADDRESS") && says("fatal"));
  cuda->sticky_error = CUDA_SUCCESS;
  bench.finish();
}

void a_forked_child_never_touches_the_driver(void** /*state*/) {
  Bench bench;
  assert_ok(bench.copy());
  assert_true(in_child([&] {
    const int calls = cuda->calls;
    fp8rt_context* context = nullptr;
    const fp8rt_context_options cpu{.struct_size = sizeof cpu, .device = "cpu"};
    const bool clear = bench.copy() == FP8RT_UNAVAILABLE && says("fork") &&
                       bench.wait() == FP8RT_UNAVAILABLE &&
                       fp8rt_context_create(&kGpu, &context, &error) == FP8RT_UNAVAILABLE &&
                       says("fork") && fp8rt_context_create(&cpu, &context, &error) == FP8RT_OK;
    bench.close();
    return clear && cuda->calls == calls;
  }));
  assert_ok(bench.copy());
  bench.finish();
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  setenv("ROCR_VISIBLE_DEVICES", "-1", 1);  // An AMD GPU would be the default in the CPU's place.
  // Once the stand-in is loaded, its name finds it, even on a machine with a real driver.
  void* library = dlopen(FAKE_CUDA_LIBRARY, RTLD_NOW);
  if (library == nullptr) return 1;
  cuda = reinterpret_cast<decltype(&fake_cuda)>(dlsym(library, "fake_cuda"))();
  const CMUnitTest tests[] = {
      JIT_TEST(an_absent_gpu_gives_the_cpu_and_a_broken_one_an_error),
      JIT_TEST(the_reach_of_clusters_is_asked_for_or_else_estimated),
      JIT_TEST(each_recorded_call_has_a_replay_counter_while_its_graph_lasts),
      JIT_TEST(launches_that_may_overlap_never_share_counters),
      JIT_TEST(the_system_is_described),
      JIT_TEST(the_callers_context_and_another_librarys_capture_survive),
      JIT_TEST(contexts_share_their_loaded_modules),
      JIT_TEST(a_driver_of_an_older_minor_version_loads_the_kernels),
      JIT_TEST(a_launch_carries_its_attributes),
      JIT_TEST(a_refused_cooperative_grid_gives_way_to_a_plain_one),
      JIT_TEST(a_single_row_gets_a_valid_tensor_map),
      JIT_TEST(misuse_is_refused_and_the_recording_goes_on),
      JIT_TEST(a_graph_keeps_the_memory_that_a_forked_stream_used),
      JIT_TEST(destroying_the_graph_or_its_stream_abandons_a_recording),
      JIT_TEST(addresses_are_checked_to_their_last_byte),
      JIT_TEST(failures_of_the_device_are_named),
      JIT_TEST(a_forked_child_never_touches_the_driver),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
