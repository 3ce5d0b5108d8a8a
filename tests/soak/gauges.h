// What the process holds, and how much of it a flat run may gain.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
  kHeap,
  kResident,
  kMappings,
  kDescriptors,
  kThreads,
  kGpuOwn,
  kGpuInUse,
  kGpuGraphs,
  kGaugeCount
} Gauge;

enum { kUnknown = -1 };

// A vendor's driver keeps pools of its own, so a run is allowed more growth there.
typedef enum { kCpu, kLaneModel, kDriver } Platform;

typedef struct {
  int64_t of[kGaugeCount];  // Memory is in KiB.
} Reading;

bool is_sanitized(void);

// Each thread that allocates calls this before a reading.
void settle_heap(void);

// While no call is running. `device` is as fp8rt_context_info names it.
Reading read_gauges(const char* device);

void print_heading(const Reading* first);
void print_reading(const char* label, int64_t calls, const Reading* reading);

// Prints the growth of each gauge.
bool is_flat(const Reading* warm, const Reading* last, Platform platform);

// Fills in the GPU's gauges, where NVIDIA's libraries give them.
void read_nvidia_gauges(int ordinal, Reading* reading);
