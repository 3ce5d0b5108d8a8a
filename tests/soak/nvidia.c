// An NVIDIA GPU's memory, from its driver and from NVML. Both give 0 for success.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gauges.h"

enum { kGraphMemoryReserved = 2, kMostProcesses = 256 };

typedef struct {
  unsigned pid;
  unsigned long long bytes;  // All ones where it is not known.
  unsigned gpu_instance, compute_instance;
} NvmlProcess;

static struct {
  int (*get_device)(int* device, int ordinal);
  int (*retain)(void** context, int device);
  int (*set_current)(void* context);
  int (*synchronize)(void);
  int (*memory)(size_t* free, size_t* total);
  int (*graph_memory)(int device, int attribute, void* value);
  int (*trim_graph_memory)(int device);
  int device;
} cuda;

static struct {
  int (*initialize)(void);
  int (*get_device)(unsigned index, void** device);
  int (*processes)(void* device, unsigned* count, NvmlProcess* processes);
  bool is_ready;
} nvml;

static bool find(void* library, void* function, const char* name) {
  void* address = dlsym(library, name);
  memcpy(function, (const void*)&address, sizeof address);
  return address != NULL;
}

static void require(bool holds, const char* action) {
  if (holds) return;
  printf("FAILED to %s\n", action);
  _Exit(EXIT_FAILURE);
}

static void open_libraries(int ordinal) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  require(driver && find(driver, (void*)&cuda.get_device, "cuDeviceGet") &&
              find(driver, (void*)&cuda.retain, "cuDevicePrimaryCtxRetain") &&
              find(driver, (void*)&cuda.set_current, "cuCtxSetCurrent") &&
              find(driver, (void*)&cuda.synchronize, "cuCtxSynchronize") &&
              find(driver, (void*)&cuda.memory, "cuMemGetInfo_v2") &&
              find(driver, (void*)&cuda.graph_memory, "cuDeviceGetGraphMemAttribute") &&
              find(driver, (void*)&cuda.trim_graph_memory, "cuDeviceGraphMemTrim"),
          "find the driver's functions");
  void* context = NULL;
  require(cuda.get_device(&cuda.device, ordinal) == 0 && cuda.retain(&context, cuda.device) == 0 &&
              cuda.set_current(context) == 0,
          "enter the GPU's context");

  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  nvml.is_ready =
      library && find(library, (void*)&nvml.initialize, "nvmlInit_v2") &&
      find(library, (void*)&nvml.get_device, "nvmlDeviceGetHandleByIndex_v2") &&
      find(library, (void*)&nvml.processes, "nvmlDeviceGetComputeRunningProcesses_v3") &&
      nvml.initialize() == 0;
}

// NVML orders GPUs in its own way, and in a container it may know this process by another number.
static int64_t own_kib(void) {
  static NvmlProcess processes[kMostProcesses];
  void* device = NULL;
  for (unsigned index = 0; nvml.is_ready && nvml.get_device(index, &device) == 0; ++index) {
    unsigned count = kMostProcesses;
    if (nvml.processes(device, &count, processes) != 0) continue;
    for (unsigned i = 0; i < count; ++i) {
      const int64_t bytes = (int64_t)processes[i].bytes;
      if (processes[i].pid == (unsigned)getpid() && bytes > 0) return bytes / 1024;
    }
  }
  return kUnknown;
}

void read_nvidia_gauges(int ordinal, Reading* reading) {
  if (!cuda.memory) open_libraries(ordinal);
  require(cuda.synchronize() == 0, "wait for the GPU");
  // The driver keeps the scratch of destroyed graphs for later ones, so that is counted apart.
  uint64_t reserved = 0;
  if (cuda.graph_memory(cuda.device, kGraphMemoryReserved, &reserved) == 0 &&
      cuda.trim_graph_memory(cuda.device) == 0) {
    reading->of[kGpuGraphs] = (int64_t)(reserved / 1024);
  }
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  require(cuda.memory(&free_bytes, &total_bytes) == 0, "read the GPU's free memory");
  reading->of[kGpuInUse] = (int64_t)((total_bytes - free_bytes) / 1024);
  reading->of[kGpuOwn] = own_kib();
}
