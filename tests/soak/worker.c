#include "worker.h"

#include <stdio.h>
#include <stdlib.h>

enum { kFailuresShown = 4 };

_Thread_local Worker* self;

static _Noreturn void fail_scene(const char* what, const char* how) {
  if (self->failures++ < kFailuresShown) {
    printf("FAILED in scene %s of thread %d: %s: %s\n", self->scene, self->index, what, how);
  }
  longjmp(self->scene_end, 1);
}

void expect_status(fp8rt_status status, fp8rt_status expected, const char* function) {
  ++self->calls;
  if (status == expected) return;
  fail_scene(function, status == FP8RT_OK ? "it was not refused" : self->error.message);
}

void expect_value(const char* what, double got, double expected) {
  ++self->checks;
  if (got == expected) return;
  char text[80];
  (void)snprintf(text, sizeof text, "got %.9g, expected %.9g", got, expected);
  fail_scene(what, text);
}

void play(const char* name, void (*scene)(void)) {
  self->scene = name;
  if (setjmp(self->scene_end) == 0) scene();
  destroy_down_to(self->lasting_count);
}

void* own(Kind kind, void* handle) {
  if (self->owned_count == COUNT(self->owned)) abort();
  self->owned[self->owned_count++] = (Owned){kind, handle};
  return handle;
}

static void destroy_at(int index) {
  const Owned owned = self->owned[index];
  self->owned[index] = self->owned[--self->owned_count];
  ++self->calls;
  if (owned.kind == kContext) fp8rt_context_destroy(owned.handle);
  if (owned.kind == kTensor) fp8rt_tensor_destroy(owned.handle);
  if (owned.kind == kScaler) fp8rt_scaler_destroy(owned.handle);
  if (owned.kind == kGroup) fp8rt_group_destroy(owned.handle);
  if (owned.kind == kStream) fp8rt_stream_destroy(owned.handle);
  if (owned.kind == kEvent) fp8rt_event_destroy(owned.handle);
  if (owned.kind == kGraph) fp8rt_graph_destroy(owned.handle);
  if (owned.kind == kPlan) fp8rt_plan_destroy(owned.handle);
}

void destroy_now(const void* handle) {
  int index = self->owned_count - 1;
  while (self->owned[index].handle != handle) --index;
  destroy_at(index);
}

void destroy_down_to(int count) {
  while (self->owned_count > count) destroy_at((int)random_between(count, self->owned_count - 1));
}

int64_t random_between(int64_t first, int64_t last) {
  self->random = self->random * 6364136223846793005U + 1442695040888963407U;
  return first + (int64_t)(self->random >> 33) % (last - first + 1);
}

bool one_in(int chances) { return random_between(1, chances) == 1; }
