#include "cpu/host.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <climits>
#include <limits>
#include <new>
#include <thread>

#include "core/backend.hpp"
#include "core/error.hpp"
#include "core/text.hpp"

namespace fp8rt::cpu {
namespace {

/// The first page of a file, or "" if it cannot be read.
std::string read_start(const std::string& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  std::array<char, 4096> buffer{};
  const ssize_t size = ::read(file, buffer.data(), buffer.size());
  ::close(file);
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

/// The number that `text` starts with, or 0.
i64 leading_number(std::string_view text) {
  i64 number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// No limit is written as a quota of "max" or -1.
i64 cores_for(std::string_view quota, std::string_view period) {
  const i64 allowed = leading_number(quota);
  const i64 every = leading_number(period);
  return allowed > 0 && every > 0 ? ceil_div(allowed, every) : INT_MAX;
}

i64 quota_of_group(const std::string& group, bool unified) {
  if (unified) {
    const std::string limit = read_start(concat("/sys/fs/cgroup", group, "/cpu.max"));
    const std::vector<std::string_view> fields = split(limit, ' ');
    return fields.size() == 2 ? cores_for(fields[0], fields[1]) : INT_MAX;
  }
  const std::string prefix = concat("/sys/fs/cgroup/cpu", group, "/cpu.cfs_");
  return cores_for(read_start(prefix + "quota_us"), read_start(prefix + "period_us"));
}

/// The tightest quota of the process's groups and their ancestors.
i64 quota_cores() {
  i64 cores = INT_MAX;
  const std::string groups = read_start("/proc/self/cgroup");
  for (const std::string_view line : split(groups, '\n')) {
    // Each line is "id:controllers:path", and the unified hierarchy names no controllers.
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string_view::npos) continue;
    const auto controllers = split(line.substr(first + 1, second - first - 1), ',');
    const bool unified = controllers.empty();
    if (!unified && std::ranges::count(controllers, "cpu") == 0) continue;

    std::string group;
    cores = std::min(cores, quota_of_group(group, unified));
    for (const std::string_view folder : split(line.substr(second + 1), '/')) {
      group += concat('/', folder);
      cores = std::min(cores, quota_of_group(group, unified));
    }
  }
  return cores;
}

i64 affinity_cores() {
#ifdef __linux__
  std::array<cpu_set_t, 8> mask{};  // One cpu_set_t ends at 1024 cores.
  if (sched_getaffinity(0, sizeof mask, mask.data()) == 0) {
    return CPU_COUNT_S(sizeof mask, mask.data());
  }
#endif
  return std::thread::hardware_concurrency();
}

u64 page_bytes() { return static_cast<u64>(sysconf(_SC_PAGESIZE)); }

/// Lies just before the memory that it counts the owners of.
struct Header {
  void* block;
  std::atomic<int> owners;
};

Header& header_of(Address address) { return *pointer<Header>(address - sizeof(Header)); }

/// Page faults are most of the cost of filling a new tensor, and huge pages take far fewer.
void prefer_huge_pages([[maybe_unused]] Address address, [[maybe_unused]] u64 bytes) {
#ifdef MADV_HUGEPAGE
  constexpr u64 kHugePage = u64{2} << 20;
  const Address first = round_up(address, kHugePage);
  const Address end = (address + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(pointer<void>(first), end - first, MADV_HUGEPAGE);
#endif
}

constinit std::mutex mutex;
constinit u64 generation = 0;

void watch_forks() {
  static const int status = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                                           [] {
                                             ++generation;
                                             mutex.unlock();
                                           });
  if (status != 0) throw std::bad_alloc();
}

}  // namespace

int usable_cores() {
  return static_cast<int>(std::max<i64>(1, std::min(affinity_cores(), quota_cores())));
}

std::string processor_name() {
  const std::string description = read_start("/proc/cpuinfo");
  for (const std::string_view line : split(description, '\n')) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string_view::npos) {
      return std::string(line.substr(colon + 2));
    }
  }
  utsname system{};
  return uname(&system) == 0 ? system.machine : "unknown";
}

u64 physical_memory_bytes() {
  return static_cast<u64>(std::max(sysconf(_SC_PHYS_PAGES), 0L)) * page_bytes();
}

bool is_mapped(Extent extent) {
  if (extent.first == extent.end) return true;
  // An asynchronous msync writes nothing, and fails on a hole in the range.
  const Address first = extent.first - extent.first % page_bytes();
  return msync(pointer<void>(first), extent.end - first, MS_ASYNC) == 0 || errno != ENOMEM;
}

Address allocate_memory(u64 bytes) {
  // Aligned by hand: glibc's aligned allocations do not reuse a freed block of the same size.
  constexpr u64 kSlack = sizeof(Header) + Backend::kAlignment;
  const bool fits = bytes <= std::numeric_limits<size_t>::max() - kSlack;
  void* block = fits ? ::operator new(bytes + kSlack, std::nothrow) : nullptr;
  if (block == nullptr) fail(FP8RT_OUT_OF_MEMORY, "the host cannot allocate ", bytes, " bytes");
  const Address address = round_up(address_of(block) + sizeof(Header), Backend::kAlignment);
  new (&header_of(address)) Header{block, 1};
  prefer_huge_pages(address, bytes);
  return address;
}

void release_memory(Address address) noexcept {
  if (address == 0) return;
  Header& header = header_of(address);
  if (--header.owners == 0) ::operator delete(header.block);
}

std::shared_ptr<const void> share_memory(Address address) {
  ++header_of(address).owners;
  return {pointer<const void>(address), [](const void* data) { release_memory(address_of(data)); }};
}

u64 fork_generation() {
  watch_forks();
  return generation;
}

std::mutex& fork_safe_mutex() {
  watch_forks();
  return mutex;
}

}  // namespace fp8rt::cpu
