// Device memory is the host's, poisoned, between pages that cannot be touched.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "state.hpp"

namespace lanes {
namespace {

constexpr size_t kDeviceBytes = size_t{8} << 30;
constexpr size_t kPageBytes = 4096;
constexpr size_t kAlignment = 256;

size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

class Allocation {
 public:
  explicit Allocation(size_t size) : bytes(size), pages_bytes_(round_up(size, kPageBytes)) {
    require(size <= kDeviceBytes, hipErrorOutOfMemory);
    mapping_ =
        mmap(nullptr, pages_bytes_ + 2 * kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapping_ != MAP_FAILED, hipErrorOutOfMemory);
    char* pages = static_cast<char*>(mapping_) + kPageBytes;
    mprotect(pages, pages_bytes_, PROT_READ | PROT_WRITE);
    start = pages + pages_bytes_ - round_up(size, kAlignment);
    poison();
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { munmap(mapping_, pages_bytes_ + 2 * kPageBytes); }

  /// Huge as a float32 or bfloat16, and NaN as a float16 or an OCP code.
  void poison() const { std::memset(start, 0x7F, round_up(bytes, kAlignment)); }

  char* start = nullptr;
  size_t bytes;
  int device = this_thread.device;

 private:
  size_t pages_bytes_;
  void* mapping_ = nullptr;
};

using Allocations = std::map<const void*, std::shared_ptr<Allocation>, std::greater<>>;

Allocations& allocations() {
  static auto* const kAll = new Allocations;
  return *kAll;
}

std::shared_ptr<Allocation> allocate(size_t bytes) {
  auto allocation = std::make_shared<Allocation>(bytes);
  return allocations()[allocation->start] = allocation;
}

std::shared_ptr<Allocation> take(void* start) {
  const auto entry = allocations().extract(start);
  require(!entry.empty());
  return entry.mapped();
}

/// Null unless one allocation holds all those bytes.
const Allocation* find(const void* address, size_t bytes = 1) {
  const auto below = allocations().lower_bound(address);
  if (below == allocations().end()) return nullptr;
  const Allocation& allocation = *below->second;
  const auto offset = static_cast<size_t>(static_cast<const char*>(address) - allocation.start);
  return offset + bytes <= allocation.bytes ? &allocation : nullptr;
}

}  // namespace
}  // namespace lanes

using namespace lanes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t) {
  return call([&] { *bytes = kDeviceBytes; });
}

hipError_t hipMalloc(void** address, size_t bytes) {
  return call([&] {
    note_unsafe_call();
    *address = allocate(bytes)->start;
  });
}

hipError_t hipFree(void* address) {
  return call([&] {
    note_unsafe_call();
    const std::shared_ptr<Allocation> allocation = take(address);
    for (const auto& queue : state().queues) {
      if (queue->device == allocation->device) queue->run_to(queue->end());
    }
  });
}

hipError_t hipMemPoolCreate(hipMemPool_t* pool, const hipMemPoolProps* properties) {
  return call([&] {
    require(properties->allocType == hipMemAllocationTypePinned &&
            properties->location.type == hipMemLocationTypeDevice);
    // The real ones lose stores there.
    require(state().devices.at(properties->location.id)->generation != "GFX12",
            hipErrorNotSupported);
    *pool = reinterpret_cast<hipMemPool_t>(new int(properties->location.id));
  });
}

hipError_t hipMemPoolSetAttribute(hipMemPool_t, hipMemPoolAttr attribute, void*) {
  return call([&] { require(attribute == hipMemPoolAttrReleaseThreshold); });
}

hipError_t hipMemPoolDestroy(hipMemPool_t pool) {
  return call([&] { delete reinterpret_cast<int*>(pool); });
}

// A graph holds its allocations, and finds them poisoned at each launch.
hipError_t hipMallocFromPoolAsync(void** address, size_t bytes, hipMemPool_t pool,
                                  hipStream_t stream) {
  return call([&] {
    Queue& queue = *queue_of(stream);
    require(*reinterpret_cast<int*>(pool) == queue.device);
    const std::shared_ptr<Allocation> allocation = allocate(bytes);
    if (queue.capture) queue.add([allocation] { allocation->poison(); });
    *address = allocation->start;
  });
}

hipError_t hipFreeAsync(void* address, hipStream_t stream) {
  return call(
      [&] { queue_of(stream)->add([allocation = take(address)] { allocation->poison(); }); });
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes,
                            hipStream_t stream) {
  return call([&] {
    require(find(to, bytes) != nullptr);
    queue_of(stream)->add([=] { std::memset(to, value, bytes); });
  });
}

// ROCm 7 made the source const.
using Source = std::conditional_t<(HIP_VERSION_MAJOR >= 7), const void*, void*>;

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, Source from, size_t bytes, hipStream_t stream) {
  return call([&] {
    require(find(to, bytes) != nullptr);
    const auto* first = static_cast<const char*>(from);
    queue_of(stream)->add([to, staged = std::vector(first, first + bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  });
}

hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  return call([&] {
    require(find(from, bytes) != nullptr);
    queue_of(stream)->add([=] { std::memcpy(to, from, bytes); });
  });
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* address) {
  return call([&] {
    const Allocation* allocation = find(address);
    require(allocation != nullptr);
    *attributes = {hipMemoryTypeDevice, allocation->device, const_cast<void*>(address)};
  });
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t* start, size_t* bytes, hipDeviceptr_t address) {
  return call([&] {
    const Allocation* allocation = find(address);
    require(allocation != nullptr, hipErrorNotFound);
    *start = allocation->start;
    *bytes = allocation->bytes;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
