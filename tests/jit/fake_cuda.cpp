// Written against cuda.h, so it reads our structs as the driver would.
#include "fake_cuda.hpp"

#include "common/counters.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>
#include <thread>

// The versions that fp8rt asks for.
#undef cuEventElapsedTime
#undef cuStreamGetCaptureInfo_v2

namespace {

fp8rt::test::FakeCuda state;
std::map<CUevent, uint64_t> captured_events;
std::atomic<uint64_t> last_handle = 1U << 20;
const auto kPrimary = reinterpret_cast<CUcontext>(&state);
const std::thread::id kFirstThread = std::this_thread::get_id();

std::mutex images_mutex;
std::map<const void*, std::string> images;

double clock_seconds = 0;
std::map<CUevent, double> event_seconds;
std::map<uint64_t, double> capture_seconds;
std::map<const void*, double> graph_seconds;

struct UserObject {
  CUhostFn destroy;
  void* pointer;
};
std::map<CUuserObject, UserObject> user_objects;
/// The graphs that hold each user object. While recording, a graph's handle is its capture's id.
std::multimap<const void*, CUuserObject> holders;

void release(CUuserObject object) {
  if (std::ranges::any_of(holders, [&](const auto& held) { return held.second == object; })) return;
  const UserObject released = user_objects.extract(object).mapped();
  released.destroy(released.pointer);
}

void release_objects_of(const void* graph) {
  while (const auto held = holders.extract(graph)) release(held.mapped());
}

void share_objects(const void* from, const void* to) {
  for (auto [held, end] = holders.equal_range(from); held != end && held->first == from; ++held) {
    holders.emplace(to, held->second);
  }
}

fp8rt::test::FakeThread& this_thread() {
  thread_local fp8rt::test::FakeThread own;
  return std::this_thread::get_id() == kFirstThread ? state : own;
}

template <class Handle>
Handle new_handle() {
  return std::bit_cast<Handle>(last_handle += 8);
}

template <class T, class Value>
CUresult give(T* out, Value value) {
  ++state.calls;
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

CUresult in_context() {
  ++state.calls;
  if (this_thread().context_stack.empty() || this_thread().context_stack.back() != kPrimary) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  return state.sticky_error;
}

/// For a call that a global capture forbids, and that may wait for `stream`.
CUresult unsafe_call(CUstream stream = nullptr) {
  if (state.captures.contains(stream) ||
      (state.global_capture && this_thread().mode != CU_STREAM_CAPTURE_MODE_RELAXED)) {
    ++state.ruined_captures;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return in_context();
}

template <class Handle>
CUresult create(Handle* handle) {
  const CUresult result = unsafe_call();
  if (result != CUDA_SUCCESS) return result;
  ++state.live_objects;
  return give(handle, new_handle<Handle>());
}

CUresult destroy() {
  const CUresult result = unsafe_call();
  if (result == CUDA_SUCCESS) --state.live_objects;
  return result;
}

/// Full of NaN in every type, so that nothing can rely on what it finds there.
CUdeviceptr real_memory(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes) != 0) std::abort();
  return reinterpret_cast<CUdeviceptr>(std::memset(memory, 0xFF, state.poisons ? bytes : 0));
}

CUresult copy(void* to, const void* from, size_t bytes, CUstream stream) {
  if (state.device != nullptr) std::memcpy(to, from, bytes);
  return unsafe_call(stream);
}

CUresult play(const CUlaunchConfig& config, CUfunction function, const void* params) {
  const std::scoped_lock lock(images_mutex);
  const std::string& image = images.at(function);
  const auto capture = state.captures.find(config.hStream);
  const bool runs = capture == state.captures.end();
  (runs ? clock_seconds : capture_seconds[capture->second]) += state.device->seconds_of(image);
  return runs ? state.device->run(image, config, params) : CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-non-const-parameter)
extern "C" {

fp8rt::test::FakeCuda* fake_cuda() { return &state; }

CUresult cuInit(unsigned) { return state.init_result; }
CUresult cuDriverGetVersion(int* version) { return give(version, state.version); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "as the test asked"); }
CUresult cuGetErrorName(CUresult error, const char** name) {
  return give(name, error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "OTHER");
}

CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, size_t{1} << 30); }
CUresult cuDeviceGetName(char* name, int capacity, CUdevice) {
  std::strncpy(name, "Fake GPU", capacity);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  static const std::map<CUdevice_attribute, int> kValues{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 1}};
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, state.major);
  return give(value, kValues.at(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, kPrimary); }
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return give(id, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context,
              this_thread().context_stack.empty() ? nullptr : this_thread().context_stack.back());
}
CUresult cuCtxPushCurrent(CUcontext context) {
  this_thread().context_stack.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = this_thread().context_stack.back();
  this_thread().context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes > size_t{1} << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = create(address);
  if (result != CUDA_SUCCESS) return result;
  *address = state.device != nullptr ? real_memory(bytes) : *address << 16;
  state.allocations[*address] = bytes;
  return result;
}
CUresult cuMemFree(CUdeviceptr address) {
  if (state.counters.erase(address) != 0) {
    ++state.live_objects;
  } else if (state.allocations.erase(address) == 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (state.device != nullptr) std::free(reinterpret_cast<void*>(address));
  return destroy();
}
/// Only counters are ever cleared, and the process keeps those for good unless they are one set.
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  if (state.device != nullptr) std::memset(reinterpret_cast<void*>(address), value, bytes);
  if (bytes == fp8rt::kCounterBytes) return in_context();
  state.counters.insert(state.allocations.extract(address));
  --state.live_objects;
  return unsafe_call(stream);
}
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) { return create(pool); }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return unsafe_call(); }
CUresult cuMemPoolDestroy(CUmemoryPool) { return destroy(); }
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
  return cuMemAlloc(address, bytes);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return cuMemFree(address); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream on) {
  return copy(reinterpret_cast<void*>(to), from, bytes, on);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream on) {
  return copy(to, reinterpret_cast<const void*>(from), bytes, on);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  for (const auto& [start, bytes] : state.allocations) {
    for (unsigned i = 0; i < count && address - start < bytes; ++i) {
      const auto answer = [&](CUpointer_attribute attribute, auto value) {
        if (attributes[i] == attribute) std::memcpy(values[i], &value, sizeof value);
      };
      answer(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_MEMORYTYPE_DEVICE);
      answer(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 0);
      answer(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, start);
      answer(CU_POINTER_ATTRIBUTE_RANGE_SIZE, bytes);
    }
  }
  return in_context();
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return create(stream); }
CUresult cuStreamDestroy(CUstream) { return destroy(); }
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  *id = std::bit_cast<uintptr_t>(stream);
  return state.captures.contains(stream) ? unsafe_call(stream) : in_context();
}
CUresult cuStreamSynchronize(CUstream stream) {
  state.queued_replays = 0;
  return unsafe_call(stream);
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (captured_events[event] != 0) state.captures[stream] = captured_events[event];
  return in_context();
}

CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventDestroy(CUevent) { return destroy(); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  captured_events[event] = state.captures.contains(stream) ? state.captures[stream] : 0;
  event_seconds[event] = clock_seconds;
  return in_context();
}
CUresult cuEventSynchronize(CUevent event) {
  if (captured_events[event] != 0) ++state.ruined_captures;
  return unsafe_call();
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  if (state.device == nullptr) return give(milliseconds, 250);
  return give(milliseconds, 1000 * (event_seconds.at(end) - event_seconds.at(start)));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread().mode);
  return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  state.captures[stream] = new_handle<uint64_t>();
  return in_context();
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  if (!state.captures.contains(stream)) return CUDA_ERROR_ILLEGAL_STATE;
  const uint64_t id = state.captures.at(stream);
  std::erase_if(state.captures, [&](const auto& capture) { return capture.second == id; });
  const CUresult result = create(graph);
  graph_seconds[*graph] = capture_seconds[id];
  share_objects(std::bit_cast<CUgraph>(id), *graph);
  release_objects_of(std::bit_cast<CUgraph>(id));
  return result;
}
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode**, size_t*) {
  const bool active = state.captures.contains(stream);
  *status = active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (active) *id = state.captures[stream];
  if (active && graph != nullptr) *graph = std::bit_cast<CUgraph>(*id);
  return in_context();
}
CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn end, unsigned, unsigned) {
  user_objects[*object = new_handle<CUuserObject>()] = {end, pointer};
  return in_context();
}
CUresult cuUserObjectRelease(CUuserObject object, unsigned) {
  release(object);
  return in_context();
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  holders.emplace(graph, object);
  return in_context();
}
CUresult cuGraphDestroy(CUgraph graph) {
  release_objects_of(graph);
  return destroy();
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* graph, CUgraph recording, unsigned long long) {
  const CUresult result = create(graph);
  graph_seconds[*graph] = graph_seconds.at(recording);
  share_objects(recording, *graph);
  return result;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  clock_seconds += graph_seconds.at(graph);
  state.most_queued_replays = std::max(state.most_queued_replays, ++state.queued_replays);
  return in_context();
}
CUresult cuGraphExecDestroy(CUgraphExec graph) {
  release_objects_of(graph);
  return destroy();
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const bool is_ptx = !std::string_view(static_cast<const char*>(image)).starts_with("\177ELF");
  if (is_ptx && !state.compiles_ptx) return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
  const std::scoped_lock lock(images_mutex);
  ++state.modules_loaded;
  *module = new_handle<CUmodule>();
  images[*module] = static_cast<const char*>(image);
  return unsafe_call();
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return unsafe_call();
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return give(value, 0); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return in_context(); }

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* config) {
  const unsigned size = config->attrs[0].value.clusterDim.x;
  return give(clusters, 5 * (18 / size) + 2 * (16 / size) + 10 / size);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params,
                          void**) {
  auto& launch = state.launches.emplace_back(*config);
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    launch.attributes[config->attrs[i].id] = config->attrs[i].value;
  }
  if (state.refuses_grids && launch.attributes.contains(CU_LAUNCH_ATTRIBUTE_COOPERATIVE)) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  const CUresult result = in_context();
  return result == CUDA_SUCCESS && state.device != nullptr ? play(*config, function, *params)
                                                           : result;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* pitches,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const unsigned size = 1U << type;
  const bool valid = (rank == 2 || (rank == 3 && extents[2] > 0 && pitches[1] % 16 == 0)) &&
                     reinterpret_cast<uintptr_t>(address) % 16 == 0 && extents[0] > 0 &&
                     extents[1] > 0 && pitches[0] % 16 == 0 && pitches[0] >= extents[0] * size &&
                     box[0] - 1 < 256 && box[1] - 1 < 256 && box[0] * size % 16 == 0 &&
                     (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] * size == 16U << swizzle);
  *map = {};
  state.tensor_map_addresses.insert(reinterpret_cast<CUdeviceptr>(address));
  return valid ? in_context() : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-non-const-parameter)
