// What the conformance suite cannot ask of the HIP layer: two GPUs, other users of HIP, and forks.
#include <hip/hip_runtime_api.h>

#include <array>
#include <set>

#include "gpu/graph.hpp"
#include "support.hpp"

namespace fp8rt::test {
namespace {

constexpr fp8rt_context_options kSecondGpu{.struct_size = sizeof kSecondGpu, .device = "hip:1"};

bool says(std::string_view part) {
  return std::string_view(error.message).find(part) != std::string::npos;
}

/// Allocates, compiles, loads, launches, waits and frees.
fp8rt_status copy_a_matrix(fp8rt_context* context) {
  const fp8rt_tensor_desc desc{
      .struct_size = sizeof desc, .dtype = FP8RT_FLOAT32, .rows = 1, .cols = 3};
  const std::array<float, 3> sent{1, 2, 3};
  std::array<float, 3> received{};
  fp8rt_tensor* x = nullptr;
  fp8rt_tensor* y = nullptr;
  fp8rt_status status = fp8rt_tensor_create(context, &desc, &x, &error);
  if (status == FP8RT_OK) status = fp8rt_tensor_create(context, &desc, &y, &error);
  if (status == FP8RT_OK)
    status = fp8rt_tensor_upload(x, sent.data(), sizeof sent, nullptr, &error);
  if (status == FP8RT_OK) status = fp8rt_copy(x, y, nullptr, &error);
  if (status == FP8RT_OK)
    status = fp8rt_tensor_download(y, received.data(), sizeof received, nullptr, &error);
  fp8rt_tensor_destroy(x);
  fp8rt_tensor_destroy(y);
  return status == FP8RT_OK && received != sent ? FP8RT_INTERNAL : status;
}

void the_default_device_is_the_first_gpu(void** /*state*/) {
  fp8rt_context* context = nullptr;
  fp8rt_context_info info{sizeof info};
  assert_ok(fp8rt_context_create(nullptr, &context, &error));
  assert_ok(fp8rt_context_describe(context, &info, &error));
  assert_string_equal(info.device, "hip:0");
  assert_string_equal(info.architecture, "gfx942");
  assert_ok(copy_a_matrix(context));
  assert_contains(cache_entries().at(0).compiler, ":sramecc+:xnack-");
  fp8rt_context_destroy(context);

  const fp8rt_context_options third{.struct_size = sizeof third, .device = "hip:2"};
  assert_status(fp8rt_context_create(&third, &context, &error), FP8RT_UNAVAILABLE);
  assert_contains(error.message, "the last GPU that the driver sees is hip:1");
}

void the_system_is_described(void** /*state*/) {
  std::array<char, 8192> text{};
  uint64_t size = 0;
  assert_ok(fp8rt_system_describe(nullptr, text.data(), text.size(), &size, &error));
  assert_contains(text.data(), "HIP 7.0\nhip:0: Emulated gfx942, gfx942, 4 multiprocessors");
  assert_contains(text.data(), "hip:1: Emulated gfx1201, gfx1201, 4 multiprocessors");
  assert_contains(text.data(), "AMD compiler: hiprtc 7 at ");
}

void a_gpu_has_the_traits_that_the_runtime_reports(void** /*state*/) {
  for (const int ordinal : {0, 1}) {
    const gpu::Traits traits = gpu::hip::open_driver(ordinal, Log())->device().traits;
    assert_true(traits.is_amd() && traits.cooperative && !traits.offline);
    assert_int_equal(traits.capability, 0);
    assert_int_equal(traits.warp_size, ordinal == 0 ? 64 : 32);
    assert_int_equal(traits.shared_bytes_per_block, 64 << 10);
    assert_true(traits.cluster_reach[1] == 4 && traits.cluster_reach[2] == 0);
  }
}

void the_callers_device_and_another_librarys_capture_survive(void** /*state*/) {
  hipStream_t stream = nullptr;
  assert_int_equal(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), hipSuccess);
  assert_int_equal(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), hipSuccess);
  assert_ok(copy_a_matrix(Session(kSecondGpu).context()));

  int device = -1;
  hipGraph_t graph = nullptr;
  hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
  assert_true(hipGetDevice(&device) == hipSuccess && device == 0);
  assert_true(hipThreadExchangeStreamCaptureMode(&mode) == hipSuccess &&
              mode == hipStreamCaptureModeGlobal);
  assert_int_equal(hipStreamEndCapture(stream, &graph), hipSuccess);
  assert_true(hipGraphDestroy(graph) == hipSuccess && hipStreamDestroy(stream) == hipSuccess);
}

void addresses_are_checked_to_their_last_byte_and_their_gpu(void** /*state*/) {
  const auto driver = gpu::hip::open_driver(1, Log());
  const Address address = driver->allocate(1000);
  assert_true(driver->can_reach({address + 10, address + 1000}));
  assert_false(driver->can_reach({address + 10, address + 1001}));
  assert_false(gpu::hip::open_driver(0, Log())->can_reach({address, address + 1}));
  driver->release(address);
}

/// PyTorch asks for the last error after each of its launches, and would raise ours.
void failures_are_not_left_as_the_threads_last_error(void** /*state*/) {
  const Session session(kSecondGpu);
  const fp8rt_tensor_desc huge{
      .struct_size = sizeof huge, .dtype = FP8RT_FLOAT32, .rows = 1 << 30, .cols = 64};
  fp8rt_tensor* tensor = nullptr;
  assert_status(fp8rt_tensor_create(session.context(), &huge, &tensor, &error),
                FP8RT_OUT_OF_MEMORY);
  assert_contains(error.message, "on hip:1: hipErrorOutOfMemory");
  assert_int_equal(hipGetLastError(), hipSuccess);

  const auto host = reinterpret_cast<Address>(&error);
  assert_false(gpu::hip::open_driver(0, Log())->can_reach({host, host + 4}));
  assert_int_equal(hipGetLastError(), hipSuccess);
}

void the_blocks_of_a_cooperative_grid_run_at_once_and_keep_their_own_lds(void** /*state*/) {
  for (const int ordinal : {0, 1}) {
    const TestKernel kernel(R"(
      __shared__ u32 fixed[128];
      extern __shared__ u32 dynamic[];
      fixed[thread] = 1000 * blockIdx.x;
      dynamic[thread] = thread;
      if (thread == 0) {
        out[512 + blockIdx.x] = blockIdx.x + 1;
        __scoped_atomic_fetch_add(&out[1000], 1, __ATOMIC_RELEASE, __MEMORY_SCOPE_DEVICE);
        while (__scoped_atomic_load_n(&out[1000], __ATOMIC_ACQUIRE, __MEMORY_SCOPE_DEVICE) < gridDim.x) {
          __builtin_amdgcn_s_sleep(1);
        }
      }
      sync_block();
      out[blockIdx.x * 128 + thread] =
          fixed[127 - thread] + dynamic[127 - thread] + 10000 * out[515 - blockIdx.x];)",
                            ordinal);
    const std::vector<u32> out =
        kernel.run({.grid = {4, 1, 1}, .threads = 128, .shared_bytes = 512, .cooperative = true});
    for (u32 i = 0; i < 512; ++i) {
      assert_int_equal(out[i], 1000 * (i / 128) + 127 - i % 128 + 10000 * (4 - i / 128));
    }
  }
}

void a_cooperative_kernel_is_kept_out_of_a_recording(void** /*state*/) {
  const TestKernel kernel("");
  const Stream stream = kernel.driver().create_stream();
  kernel.driver().begin_capture(stream);
  assert_contains(kernel.failure({.threads = 64, .cooperative = true}, stream),
                  "unsupported: stream");
  kernel.driver().destroy_graph(kernel.driver().end_capture(stream));
  kernel.driver().destroy_stream(stream);
}

void a_graph_destroyed_at_once_still_runs_on_rocm_6_1(void** /*state*/) {
  const TestKernel kernel("out[thread] += 1;");
  gpu::Driver& driver = kernel.driver();
  const Stream stream = driver.create_stream();
  driver.begin_capture(stream);
  kernel.launch({.threads = 64}, stream);
  auto* const graph = driver.end_capture(stream);
  kernel.run({.threads = 64});
  driver.launch_graph(graph, stream);
  setenv("FP8RT_LANES_ROCM_6_1", "1", 1);
  driver.destroy_graph(graph);
  unsetenv("FP8RT_LANES_ROCM_6_1");
  driver.synchronize(stream);
  assert_int_equal(kernel.words().at(0), 2);
  driver.destroy_stream(stream);
}

void waiting_for_an_earlier_event_does_not_ruin_a_recording(void** /*state*/) {
  const auto driver = gpu::hip::open_driver(0, Log());
  const Stream stream = driver->create_stream();
  const auto event = gpu::make_event(driver);
  event->record(stream);
  const auto graph = gpu::begin_recording(driver, stream);
  std::string message;
  try {
    event->synchronize();
  } catch (const Error& refusal) {
    message = refusal.what();
  }
  assert_contains(message, "now recording");
  graph->end();
  event->synchronize();
  driver->destroy_stream(stream);
}

Address borrow_scratch(gpu::Driver& driver, u64 bytes, Stream stream) {
  const Address address = driver.allocate_scratch(bytes, stream);
  driver.release_scratch(address, stream);
  return address;
}

bool is_allocated(const gpu::Driver& driver, Address address) {
  return driver.can_reach({address, address + 1});
}

void scratch_on_gfx12_serves_one_stream_and_one_call_at_a_time(void** /*state*/) {
  const auto driver = gpu::hip::open_driver(1, Log());
  const Stream stream = driver->create_stream();
  const Address first = borrow_scratch(*driver, 1000, stream);
  assert_int_not_equal(borrow_scratch(*driver, 1000, 0), first);
  assert_int_equal(driver->allocate_scratch(10, stream), first);
  assert_int_not_equal(borrow_scratch(*driver, 10, stream), first);
  driver->release_scratch(first, stream);
  const Address larger = borrow_scratch(*driver, 1 << 20, stream);
  assert_true(driver->can_reach({larger, larger + (1 << 20)}));
  driver->destroy_stream(stream);
}

void scratch_on_gfx12_is_bounded(void** /*state*/) {
  auto driver = gpu::hip::open_driver(1, Log());
  const Address huge = borrow_scratch(*driver, driver->device().memory_bytes / 64 + 1, 0);
  driver->synchronize(0);
  assert_false(is_allocated(*driver, huge));

  std::array<Stream, 100> streams{};
  std::array<Address, streams.size()> blocks{};
  for (size_t i = 0; i < streams.size(); ++i) {
    streams.at(i) = driver->create_stream();
    blocks.at(i) = borrow_scratch(*driver, 1, streams.at(i));
  }
  // A freed block's address may be given out again.
  std::set<Address> kept(blocks.begin(), blocks.end());
  std::erase_if(kept, [&](Address block) { return !is_allocated(*driver, block); });
  assert_in_range(kept.size(), 1, 65);
  for (const Stream stream : streams) driver->destroy_stream(stream);
  driver = gpu::hip::open_driver(1, Log());
  assert_false(is_allocated(*driver, blocks.back()));
}

void a_graph_on_gfx12_has_its_own_scratch_for_as_long_as_it_lives(void** /*state*/) {
  auto driver = gpu::hip::open_driver(1, Log());
  const Stream stream = driver->create_stream();
  const Address eager = borrow_scratch(*driver, 1000, stream);
  driver->begin_capture(stream);
  const Address recorded = borrow_scratch(*driver, 1000, stream);
  assert_int_equal(borrow_scratch(*driver, 1000, stream), recorded);
  auto* const graph = driver->end_capture(stream);
  assert_int_not_equal(recorded, eager);
  assert_int_equal(borrow_scratch(*driver, 1000, stream), eager);

  driver = gpu::hip::open_driver(1, Log());
  assert_true(is_allocated(*driver, recorded));
  driver->destroy_graph(graph);
  driver->destroy_stream(stream);
  driver = gpu::hip::open_driver(1, Log());
  assert_false(is_allocated(*driver, recorded));
}

void a_forked_child_gets_a_clear_error_and_the_cpu(void** /*state*/) {
  const Session session(kSecondGpu);
  assert_true(in_child([&] {
    fp8rt_context* context = nullptr;
    const fp8rt_context_options cpu{.struct_size = sizeof cpu, .device = "cpu"};
    return copy_a_matrix(session.context()) == FP8RT_UNAVAILABLE && says("fork") &&
           fp8rt_context_create(&kSecondGpu, &context, &error) == FP8RT_UNAVAILABLE &&
           says("fork") && fp8rt_context_create(&cpu, &context, &error) == FP8RT_OK &&
           copy_a_matrix(context) == FP8RT_OK;
  }));
  assert_ok(copy_a_matrix(session.context()));
}

}  // namespace
}  // namespace fp8rt::test

int main() {
  using namespace fp8rt::test;
  model_gpus("gfx942,gfx1201");
  const CMUnitTest tests[] = {
      JIT_TEST(the_default_device_is_the_first_gpu),
      JIT_TEST(the_system_is_described),
      JIT_TEST(a_gpu_has_the_traits_that_the_runtime_reports),
      JIT_TEST(the_callers_device_and_another_librarys_capture_survive),
      JIT_TEST(addresses_are_checked_to_their_last_byte_and_their_gpu),
      JIT_TEST(failures_are_not_left_as_the_threads_last_error),
      JIT_TEST(the_blocks_of_a_cooperative_grid_run_at_once_and_keep_their_own_lds),
      JIT_TEST(a_cooperative_kernel_is_kept_out_of_a_recording),
      JIT_TEST(a_graph_destroyed_at_once_still_runs_on_rocm_6_1),
      JIT_TEST(waiting_for_an_earlier_event_does_not_ruin_a_recording),
      JIT_TEST(scratch_on_gfx12_serves_one_stream_and_one_call_at_a_time),
      JIT_TEST(scratch_on_gfx12_is_bounded),
      JIT_TEST(a_graph_on_gfx12_has_its_own_scratch_for_as_long_as_it_lives),
      JIT_TEST(a_forked_child_gets_a_clear_error_and_the_cpu),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
