#include "gauges.h"

#include <dirent.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kMiB = 1024, kNotJudged = -1 };

static const struct {
  const char* name;
  int64_t allowed[kDriver + 1];
} kGauges[kGaugeCount] = {
    [kHeap] = {"heap KiB", {32, 32, 8 * kMiB}},
    // The model's lanes touch more of their stacks now and then. Its device memory is mappings.
    [kResident] = {"resident KiB", {4 * kMiB, 64 * kMiB, 64 * kMiB}},
    // The C library keeps the stacks of a few threads that have ended.
    [kMappings] = {"mappings", {48, 48, kNotJudged}},
    [kDescriptors] = {"descriptors", {0, 0, 16}},
    // A thread is listed for a moment after it is joined.
    [kThreads] = {"threads", {4, 4, 8}},
    // The driver's pools grow in large steps, to the most that was ever in flight.
    [kGpuOwn] = {"GPU, own KiB", {[kDriver] = 64 * kMiB}},
    [kGpuInUse] = {"GPU, all KiB", {[kDriver] = 64 * kMiB}},
    [kGpuGraphs] = {"graphs KiB", {[kDriver] = 512 * kMiB}},
};

// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizers' name for it.
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);

bool is_sanitized(void) { return __sanitizer_get_current_allocated_bytes != NULL; }

// glibc counts the freed blocks in a thread's cache as in use. A full cache always counts the same.
void settle_heap(void) {
  for (size_t bytes = 24; bytes <= 1032; bytes += 16) {
    void* volatile blocks[32];
    for (int i = 0; i < 32; ++i) blocks[i] = malloc(bytes);
    for (int i = 0; i < 32; ++i) free(blocks[i]);
  }
}

static int64_t heap_bytes(void) {
  if (is_sanitized()) return (int64_t)__sanitizer_get_current_allocated_bytes();
  const struct mallinfo2 heap = mallinfo2();
  return (int64_t)(heap.uordblks + heap.hblkhd);
}

static int64_t resident_bytes(void) {
  malloc_trim(0);
  FILE* file = fopen("/proc/self/statm", "re");
  if (!file) abort();
  char line[128];
  const char* second = fgets(line, sizeof line, file) ? strchr(line, ' ') : NULL;
  if (!second) abort();
  (void)fclose(file);
  return strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static int64_t count_lines(const char* path) {
  FILE* file = fopen(path, "re");
  if (!file) abort();
  int64_t lines = 0;
  for (int letter = getc(file); letter != EOF; letter = getc(file)) lines += letter == '\n';
  (void)fclose(file);
  return lines;
}

static int64_t count_entries(const char* path) {
  DIR* folder = opendir(path);
  if (!folder) abort();
  int64_t count = 0;
  for (const struct dirent* entry = readdir(folder); entry; entry = readdir(folder)) {
    count += entry->d_name[0] != '.';
  }
  closedir(folder);
  return count;
}

Reading read_gauges(const char* device) {
  Reading reading;
  for (int i = 0; i < kGaugeCount; ++i) reading.of[i] = kUnknown;
  if (strncmp(device, "cuda:", 5) == 0) {
    read_nvidia_gauges((int)strtol(device + 5, NULL, 10), &reading);
  }
  settle_heap();
  reading.of[kHeap] = heap_bytes() / 1024;
  // A sanitizer holds on to freed memory, and maps more as it goes.
  if (!is_sanitized()) {
    reading.of[kResident] = resident_bytes() / 1024;
    reading.of[kMappings] = count_lines("/proc/self/maps");
  }
  reading.of[kDescriptors] = count_entries("/proc/self/fd");
  reading.of[kThreads] = count_entries("/proc/self/task");
  return reading;
}

void print_heading(const Reading* first) {
  if (first->of[kGpuInUse] != kUnknown && first->of[kGpuOwn] == kUnknown) {
    printf("NVML does not list this process, so the run must have the GPU to itself.\n");
  }
  printf("%-10s %9s", "", "calls");
  for (int i = 0; i < kGaugeCount; ++i) {
    if (first->of[i] != kUnknown) printf(" %13s", kGauges[i].name);
  }
  printf("\n");
}

void print_reading(const char* label, int64_t calls, const Reading* reading) {
  printf("%-10s %9" PRId64, label, calls);
  for (int i = 0; i < kGaugeCount; ++i) {
    if (reading->of[i] != kUnknown) printf(" %13" PRId64, reading->of[i]);
  }
  printf("\n");
}

bool is_flat(const Reading* warm, const Reading* last, Platform platform) {
  const bool knows_own = warm->of[kGpuOwn] != kUnknown && last->of[kGpuOwn] != kUnknown;
  bool flat = true;
  for (int i = 0; i < kGaugeCount; ++i) {
    const int64_t allowed = kGauges[i].allowed[platform];
    if (warm->of[i] == kUnknown || last->of[i] == kUnknown || allowed == kNotJudged) continue;
    if (i == kGpuInUse && knows_own) continue;
    const int64_t growth = last->of[i] - warm->of[i];
    printf("%s %s: %+" PRId64 ", of %" PRId64 " allowed\n", growth > allowed ? "GREW" : "flat",
           kGauges[i].name, growth, allowed);
    flat &= growth <= allowed;
  }
  return flat;
}
